"""Message shapes for the models whose chat templates need more than the portable one."""

import base64
import re
from collections import deque
from fnmatch import fnmatchcase
from hashlib import sha256

from proxy.settings import MessageShape, Settings
from proxy.translation.transcript import Reshape
from proxy.wire.codec import Json

_MISTRAL = re.compile(r"(mi|mini|magi|math|dev|code)stral|[mp]ixtral", re.IGNORECASE)
_LLAMA_3 = re.compile(r"llama[-_ ]?3[._-][123](?!\d|b)", re.IGNORECASE)


def reshape_for(model: str, settings: Settings) -> Reshape | None:
    """The function that puts messages into the model's shape, or None if the portable shape suits it."""
    return _RESHAPES.get(_message_shape(model, settings))


def _message_shape(model: str, settings: Settings) -> MessageShape:
    for pattern, shape in settings.message_shape.items():
        if fnmatchcase(model, pattern):
            return shape
    return "mistral" if _MISTRAL.search(model) else "single-call" if _LLAMA_3.search(model) else "portable"


def _nine_characters(call_id: str) -> str:
    if len(call_id) == 9 and call_id.isascii() and call_id.isalnum():
        return call_id
    return base64.b64encode(sha256(call_id.encode()).digest(), b"aZ")[:9].decode()


def _for_mistral(messages: list[Json], opens_history: bool) -> list[Json]:
    """Mistral's shape: user and assistant alternate around tool results, and call ids have nine characters."""
    shaped: list[Json] = []
    previous = "system" if opens_history else "user"
    for message in messages:
        role = message["role"]
        if (previous, role) == ("tool", "user"):
            shaped.append({"role": "assistant", "content": "Noted."})
        elif (previous, role) == ("system", "assistant"):
            shaped.append({"role": "user", "content": "Begin."})
        if role == "tool":
            message = message | {"tool_call_id": _nine_characters(message["tool_call_id"])}
        elif calls := message.get("tool_calls"):
            message = message | {"tool_calls": [call | {"id": _nine_characters(call["id"])} for call in calls]}
        shaped.append(message)
        previous = role
    return shaped


def _one_call_each(messages: list[Json], opens_history: bool) -> list[Json]:
    """Llama 3's shape: one call in each assistant message."""
    shaped: list[Json] = []
    waiting: deque[Json] = deque()
    for message in messages:
        if message["role"] == "tool" and shaped[-1]["role"] == "tool":
            shaped.append({"role": "assistant", "content": "", "tool_calls": [waiting.popleft()]})
        elif calls := message.get("tool_calls"):
            waiting = deque(calls)
            message = message | {"tool_calls": [waiting.popleft()]}
        shaped.append(message)
    return shaped


_RESHAPES: dict[str, Reshape] = {"mistral": _for_mistral, "single-call": _one_call_each}
