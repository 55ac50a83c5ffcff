"""Message shapes for the models whose chat templates need more than the portable one."""

import base64
import re
from collections import deque
from fnmatch import fnmatchcase
from functools import lru_cache
from hashlib import sha256
from itertools import count

from msgspec.structs import replace

from proxy.engines.chat_request import ChatRequest
from proxy.settings import MessageShape, Settings
from proxy.translation.transcript import Prompt, Reshape
from proxy.wire.codec import Json

_SHAPES_BY_NAME: dict[MessageShape, re.Pattern[str]] = {
    "mistral": re.compile(r"(mi|mini|magi|math|dev|code)stral|[mp]ixtral", re.IGNORECASE),
    "single-call": re.compile(r"llama[-_ ]?3[._-][123](?!\d|b)", re.IGNORECASE),
    "kimi": re.compile(r"kimi", re.IGNORECASE),
}
_LONGEST_NAME = 256
_KIMI_ID = re.compile(rb'("(id|tool_call_id)":"functions\.[^"]*:)\d+"')


def reshape_for(model: str, settings: Settings) -> Reshape | None:
    """The function that puts messages into the model's shape, or None if the portable shape suits it."""
    return _RESHAPES.get(_message_shape(model, settings))


def _message_shape(model: str, settings: Settings) -> MessageShape:
    for pattern, shape in settings.message_shape.items():
        if fnmatchcase(model, pattern):
            return shape
    return _shape_by_name(model[:_LONGEST_NAME])


@lru_cache(maxsize=256)
def _shape_by_name(model: str) -> MessageShape:
    return next((shape for shape, name in _SHAPES_BY_NAME.items() if name.search(model)), "portable")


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


def _for_kimi(messages: list[Json], opens_history: bool) -> list[Json]:
    """Kimi's shape: a call's id is `functions.NAME:N`. Its template prints no other name, and the model copies it."""
    shaped: list[Json] = []
    waiting: deque[str] = deque()
    for message in messages:
        if message["role"] == "tool":
            message = message | {"tool_call_id": waiting.popleft()}
        elif calls := message.get("tool_calls"):
            waiting = deque(f"functions.{call['function']['name']}:{n}" for n, call in enumerate(calls))
            message = message | {"tool_calls": [call | {"id": id_} for call, id_ in zip(calls, waiting, strict=True)]}
        shaped.append(message)
    return shaped


def number_calls(request: ChatRequest, settings: Settings) -> ChatRequest:
    """Numbers Kimi's calls through the whole prompt. A shape cannot, since it sees only some rounds at a time."""
    if _message_shape(request.fields["model"], settings) != "kimi":
        return request
    counters = {b"id": count(), b"tool_call_id": count()}  # Each call has one result, and they are in the same order.

    def numbered(found: re.Match[bytes]) -> bytes:
        return b'%b%d"' % (found[1], next(counters[found[2]]))

    runs = [_KIMI_ID.sub(numbered, run) for run in request.prompt.encoded]
    return replace(request, prompt=Prompt(runs, request.prompt.has_media))


_RESHAPES: dict[str, Reshape] = {"kimi": _for_kimi, "mistral": _for_mistral, "single-call": _one_call_each}
