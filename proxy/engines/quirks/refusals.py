"""Reads from an engine's refusal what it would take instead. `adaptations.py` has the table that uses these."""

import re
from functools import cached_property
from typing import Any

from proxy.engines.chat_request import ChatRequest
from proxy.engines.errors import EngineError
from proxy.engines.quirks import tool_schemas
from proxy.engines.quirks.fitting import NEARER_EFFORT
from proxy.wire.codec import Json

_LONGEST_REFUSAL = 20_000
_ECHO = re.compile(r"""['"]input['"]: .*?(?=\{'type': '\w+', 'loc'|$)|input_value=.*?(?=input_type|$)""", re.DOTALL)
"""Pydantic's errors repeat what they refuse, which may be the whole request."""
_NUMBER = re.compile(r"(?<![\w.-])(\d{1,3}(?:,\d{3})+|\d{2,9})(?![\w-]|\.\d)( \(exclusive)?")
_STATUSES = (400, 422, 500)


class Refusal:
    """An engine's error, and the request that got it."""

    def __init__(self, error: EngineError, request: ChatRequest) -> None:
        self.error = error
        self.request = request
        self.limit: int = request.output_limit or 0

    @cached_property
    def words(self) -> str:
        return words_of(self.error)


def words_of(error: EngineError) -> str:
    """All that the engine said, in lower case, without the parts that repeat the request."""
    return " ".join(_ECHO.sub("", str(part)[:_LONGEST_REFUSAL]) for part in error.details.values() if part).lower()


def nearer_effort(refusal: Refusal, steps: Json | None) -> Json | None:
    """Each level that has been refused, with the one to try in its place."""
    effort = refusal.request.fields.get("reasoning_effort")
    return (steps or {}) | {effort: NEARER_EFFORT.get(effort)} if effort else None


def refused_formats(refusal: Refusal, kinds: tuple[str, ...] | None) -> tuple[str, ...] | None:
    form = refusal.request.fields.get("response_format")
    return (*(kinds or ()), form["type"]) if form else None


def cap(refusal: Refusal, _: Any) -> int | None:
    """The most output tokens that the engine allows: the largest number that it names below the refused one."""
    numbers = (int(digits.replace(",", "")) - bool(open_end) for digits, open_end in _NUMBER.findall(refusal.words))
    return max((number for number in numbers if number < refusal.limit and number not in _STATUSES), default=None)


def room(refusal: Refusal, _: Any) -> int | None:
    """The output limit that fits beside the prompt, or 0 for no limit. Some engines refuse two that pass the window."""
    message = refusal.error.message
    window = re.search(r"context length (?:is|of) (?:only )?\(?(\d+)", message)
    prompt = re.search(
        r"\b(\d+) (?:tokens )?(?:in|from) the (?:input )?messages|(?:has|contains|passed) (\d+) input", message
    )
    if "n_ctx" in refusal.error.details or not refusal.limit:
        return None
    if window and prompt:
        left = int(window[1]) - int(prompt[1] or prompt[2]) - 1
        return left if 0 < left < refusal.limit else None
    # With no limit, the engine stops at the end of its window. The prompt did not leave room for the limit anyway.
    return 0


def simpler_tools(refusal: Refusal, _: Any) -> list[Json] | None:
    request = refusal.request
    steps = (tool_schemas.is_huge_bound, tool_schemas.is_constraint, tool_schemas.is_not_basic)
    relaxed = (tool_schemas.relaxed_tools(request, unwanted) for unwanted in steps)
    return next((tools for tools in relaxed if tools != request.declarations), None)
