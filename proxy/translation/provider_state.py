"""Opaque state that a provider gives with a reply and wants back with it, such as a thought signature.

`wire.chat.Stateful` names the fields. Their values are not understood here, only put together from a stream's pieces.
"""

from typing import Any

from msgspec import Struct

from proxy.wire.chat import STATE_FIELDS, Stateful, state_of
from proxy.wire.codec import Json

_TEXTS = ("text", "summary", "thinking")
"""The fields of a block that stream in fragments."""
_PROOFS = ("signature", "data")
"""The fields of a block that come whole, and end it."""
_IDENTITY = ("type", "index", "id")
_NOT_STATE = frozenset(
    (*STATE_FIELDS, "reasoning", "reasoning_content", "refusal", "citation", "citations", "stop_reason", "token_ids")
)
"""LiteLLM files these under `provider_specific_fields` too. They are copies, or notes for the client."""


class ProviderState(Struct, omit_defaults=True):
    """The state of one reply. A reasoning item seals this, so its fields are a stored format."""

    model: str
    message: Json = {}
    """Fields of the assistant message."""
    calls: dict[str, Json] = {}
    """Fields of the calls, by id and in order. Calls after the last one that has any may be missing."""


class _Blocks:
    """A list of blocks, each of which may arrive in fragments. Texts are joined only when they are asked for."""

    def __init__(self) -> None:
        self._blocks: list[tuple[Any, dict[str, list[str]]]] = []

    def add(self, fragments: list[Any]) -> None:
        for position, fragment in enumerate(fragments):
            # Blocks that come together are whole, as they are in a reply that is not streamed.
            if position or not (self._blocks and _continues(self._blocks[-1][0], fragment)):
                self._blocks.append((fragment, {}))
                continue
            block, texts = self._blocks[-1]
            for name, value in fragment.items():
                if name in _TEXTS and isinstance(value, str) and isinstance(block.get(name), str):
                    pieces = texts.setdefault(name, [block[name]])
                    # Some servers repeat the whole text beside its signature.
                    if not (fragment.get("signature") and value == "".join(pieces)):
                        pieces.append(value)
                elif value or block.get(name) is None:
                    block[name] = value

    def whole(self) -> list[Any]:
        return [
            block | {name: "".join(pieces) for name, pieces in texts.items()} if texts else block
            for block, texts in self._blocks
        ]


def _continues(block: Any, fragment: Any) -> bool:
    if not (isinstance(block, dict) and isinstance(fragment, dict)) or any(map(block.get, _PROOFS)):
        return False
    same = all(None in (block.get(name), fragment.get(name)) or block[name] == fragment[name] for name in _IDENTITY)
    return same and any(name in block for name in _TEXTS)


def _merged(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {name: _merged(earlier.get(name), value) for name, value in later.items()}
    if isinstance(earlier, list) and isinstance(later, list) and later[: len(earlier)] != earlier:
        return earlier + later
    return earlier if later is None else later


class StateFields:
    """The state of one message or one call, gathered from its deltas."""

    def __init__(self) -> None:
        self._values: Json = {}

    def feed(self, delta: Stateful) -> list[str]:
        """Returns the names of the fields that the delta added to."""
        changed = []
        for name, value in zip(STATE_FIELDS, state_of(delta), strict=True):
            if name == "provider_specific_fields" and isinstance(value, dict):
                value = {key: member for key, member in value.items() if member and key not in _NOT_STATE}
            if not value:
                continue
            changed.append(name)
            if not isinstance(value, list):
                self._values[name] = _merged(self._values.get(name), value)
                continue
            if not isinstance(self._values.get(name), _Blocks):
                self._values[name] = _Blocks()
            self._values[name].add(value)
        return changed

    def whole(self) -> Json:
        return {name: value.whole() if isinstance(value, _Blocks) else value for name, value in self._values.items()}
