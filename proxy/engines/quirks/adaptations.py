"""The table of what a server may refuse or demand among the gateway's choices, and what is then sent instead."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from msgspec.structs import replace

from proxy.engines.chat_request import ChatRequest
from proxy.engines.quirks import refusals
from proxy.engines.quirks.refusals import Refusal
from proxy.translation.transcript import Prompt
from proxy.wire.codec import Json

type Change = Callable[[ChatRequest, Any], ChatRequest]

_DEMANDED_LIMIT = 8192
_NO_TEXT = "(empty)"

_UNKNOWN = (
    r"unsupported|(not|n't) (\w+ ){0,2}(support|permit|allow|accept|recogni[sz]|expect|available|implement)|unavailable"
    r"|unknown|unrecogni[sz]ed|unexpected|extra.(input|field|forbid)|additional propert|disabled|no such"
    r"|invalid (field|param|key|argument|propert)"
)
"""The server has no such field, whatever its value."""
_OF_A_VALUE = (
    r"invalid (json.)?schema|keyword|(unsupported|schema\W+(\w+ )?)features?|\$ref|\b(one|any|all)of\b"
    r"|too long|(invalid|unsupported|illegal|control) char|signature"
)
"""What was refused is something that one caller put in the field."""
_MISSING = r"missing|required|must be (passed|provided|present|set|specified|included)"
_LIMIT = r"max_(completion_|output_|new_)?tokens|maxoutputtokens|max(imum)? (output )?tokens"
_TOO_LARGE = r"too (large|high|big)|exceed|range|between|at most|up to|(less|greater|more) than|maximum|limit|<=| > "
_EMPTY = r"empty|blank|at least 1 char|too.short|min(imum|_)? ?length"
_STRICT_KINDS = ("generic", "tensorrt-llm")


class Scope(Enum):
    """For whom an adaptation is remembered."""

    NOBODY = auto()
    """The refusal was about one request."""
    TENANT = auto()
    """The field carries a caller's values or guards its privacy, so no other caller's request may decide."""
    EVERYONE = auto()


@dataclass(frozen=True)
class Adaptation:
    """One change to a request, and the refusal that calls for it. The patterns are searched in `Refusal.words`."""

    name: str
    """What it does, for the log."""
    subject: str
    """How the refusal names the field."""
    change: Change
    complaint: str = ""
    """What the refusal must say besides."""
    value: Callable[[Refusal, Any], Any] = lambda *_: True
    """Gives `change` its argument, from the refusal and the argument so far. None if there is nothing to try."""
    scope: Scope = Scope.TENANT
    lasts_if: str = ""
    lasts_unless: str = _OF_A_VALUE
    """With `lasts_if`, tells a refusal that is about the server from one that is about this request."""
    kinds: tuple[str, ...] = ()
    """The only kinds of engine that can need it. The others are known to take the field."""
    on_overflow: bool = False

    @property
    def drops(self) -> str | None:
        """The field that it removes, if that is all that it does."""
        return self.change.name if isinstance(self.change, _Without) else None

    def is_called_for(self, words: str, kind: str) -> bool:
        is_possible = not self.kinds or kind in self.kinds
        return is_possible and all(re.search(pattern, words, re.DOTALL) for pattern in (self.subject, self.complaint))


def _word(pattern: str) -> str:
    """A subject that any prompt may hold. It takes in its neighbours, so that only a real quotation looks like one."""
    return rf".{{0,12}}\b({pattern})\b.{{0,12}}"


@dataclass(frozen=True)
class _Without:
    name: str

    def __call__(self, request: ChatRequest, _: Any) -> ChatRequest:
        return request.with_fields(**{self.name: None})


def _each_message(edit: Callable[[Json], Json]) -> Change:
    def change(request: ChatRequest, _: Any) -> ChatRequest:
        before = request.prompt.messages
        if (after := list(map(edit, before))) == before:
            return request
        prompt = Prompt.of(after)
        prompt.messages = after  # The next adaptation need not decode them.
        return replace(request, prompt=prompt)

    return change


def _omit(members: Json, name: str) -> Json:
    return {key: value for key, value in members.items() if key != name} if name in members else members


def _without_in_messages(name: str) -> Change:
    def edit(message: Json) -> Json:
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [_omit(call, name) for call in calls]}
        return _omit(message, name)

    return _each_message(edit)


def _with_reasoning(name: str) -> Change:
    # A space, since servers that demand the field count an empty string as missing.
    return _each_message(lambda message: {name: " "} | message if message["role"] == "assistant" else message)


def _with_content(content: str | None, *, beside_calls: bool) -> Change:
    def edit(message: Json) -> Json:
        is_empty = not (text := message["content"]) or (isinstance(text, str) and text.isspace())
        return message | {"content": content} if is_empty and ("tool_calls" in message) == beside_calls else message

    return _each_message(edit)


def _with_effort(request: ChatRequest, steps: Json) -> ChatRequest:
    effort = request.fields.get("reasoning_effort")
    while effort in steps:
        effort = steps[effort]
    return request.with_fields(reasoning_effort=effort)


def _with_format(request: ChatRequest, refused: tuple[str, ...]) -> ChatRequest:
    if request.fields.get("response_format", {}).get("type") not in refused:
        return request
    return request.with_fields(response_format=None if "json_object" in refused else {"type": "json_object"})


def _without_strict(request: ChatRequest, _: Any) -> ChatRequest:
    if schema := (form := request.fields.get("response_format", {})).get("json_schema"):
        request = request.with_fields(response_format=form | {"json_schema": _omit(schema, "strict")})
    tools = [tool | {"function": _omit(tool["function"], "strict")} for tool in request.declarations]
    return request if tools == request.declarations else replace(request, tools=tools)


def _unstreamed(request: ChatRequest, only_with_tools: bool) -> ChatRequest:
    is_refused = request.fields.get("logprobs") and (request.allowed_tools.tools or not only_with_tools)
    return request.with_fields(stream=False) if is_refused else request


def _unlimited_above(request: ChatRequest, most: int) -> ChatRequest:
    return request.with_fields(max_tokens=None) if (request.output_limit or 0) > most else request


def _limited_to(request: ChatRequest, most: int) -> ChatRequest:
    return request.with_fields(max_tokens=most or None) if (request.output_limit or 0) > most else request


def _with_a_limit(request: ChatRequest, _: Any) -> ChatRequest:
    return request.with_fields(max_tokens=request.output_limit or _DEMANDED_LIMIT)


def _with_newer_name(request: ChatRequest, _: Any) -> ChatRequest:
    return request.with_fields(max_tokens=None, max_completion_tokens=request.output_limit)


ADAPTATIONS = (
    # The output limit
    Adaptation(
        "no output limit above the model's",
        r"supports at most \d+ completion",
        _unlimited_above,
        value=refusals.cap,
        on_overflow=True,
    ),
    Adaptation("an output limit", _LIMIT, _with_a_limit, _MISSING, scope=Scope.EVERYONE),
    Adaptation(
        "a lower output limit",
        _LIMIT,
        _limited_to,
        _TOO_LARGE,
        refusals.cap,
        lasts_unless=r"input.tokens|prompt|messages|remain|available|\bleft\b|budget|afford|min_tokens",
    ),
    Adaptation("an output limit that fits", "", _limited_to, value=refusals.room, scope=Scope.NOBODY, on_overflow=True),
    Adaptation(
        "no output limit", _LIMIT, _Without("max_tokens"), r"too (large|high|big)|exceed|range", scope=Scope.NOBODY
    ),
    Adaptation(
        "max_completion_tokens for max_tokens",
        r"max_(completion_)?tokens",
        _with_newer_name,
        rf"{_UNKNOWN}|deprecated|use .?max_completion_tokens|max_completion_tokens.{{0,30}}({_MISSING})",
        scope=Scope.EVERYONE,
    ),
    # Other fields
    Adaptation(
        "a nearer reasoning_effort",
        _word(r"(reasoning_)?efforts?|(reasoning|think) value|support thinking"),
        _with_effort,
        value=refusals.nearer_effort,
        lasts_unless=r"kwargs|enable_thinking|conflict|with (\w+ )?tools",
    ),
    Adaptation("no stream_options", r"stream_options|include_usage", _Without("stream_options"), scope=Scope.EVERYONE),
    Adaptation(
        "no stream with logprobs",
        _word("(top_)?logprobs"),
        _unstreamed,
        r"stream",
        lambda refusal, _: bool(refusal.request.allowed_tools.tools),
    ),
    # The gateway enforces these by itself.
    Adaptation("no parallel_tool_calls", r"parallel_tool_calls", _Without("parallel_tool_calls")),
    Adaptation("no tool_choice", r"tool_choice", _Without("tool_choice"), lasts_if=_UNKNOWN),
    Adaptation(
        "simpler tool schemas",
        r"grammar|generate parser|schema conversion|repetitions|initialize samplers",
        lambda request, tools: replace(request, tools=tools),
        value=refusals.simpler_tools,
        scope=Scope.NOBODY,
    ),
    Adaptation("no strict", _word("strict"), _without_strict, _UNKNOWN, kinds=_STRICT_KINDS),
    Adaptation(
        "a plainer response_format",
        r"response.format|json_schema|json_object|json mode|structured output",
        _with_format,
        rf"^(?!.*invalid (json.)?schema).*({_UNKNOWN}|(must|should) (be|contain)|only|guided.decoding)",
        refusals.refused_formats,
        lasts_if=rf"{_UNKNOWN}|(must|should) be .{{0,30}}(text|json_object)|only .{{0,30}}(text|json_object)",
        kinds=_STRICT_KINDS,
    ),
    # The history
    Adaptation(
        "reasoning_content in every answer", r"reasoning_content", _with_reasoning("reasoning_content"), _MISSING
    ),
    Adaptation("reasoning in every answer", _word("reasoning"), _with_reasoning("reasoning"), _MISSING),
    *(
        Adaptation(f"no {name} in the history", subject, _without_in_messages(name), lasts_if=_UNKNOWN)
        for name, subject in (
            ("reasoning_content", r"reasoning_content"),
            ("reasoning", _word("reasoning")),
            ("reasoning_details", r"reasoning_details"),
            ("extra_content", r"extra_content"),
        )
    ),
    *(
        Adaptation(name, _word("content|text"), _with_content(content, beside_calls=beside_calls), complaint)
        for name, content, beside_calls, complaint in (
            ("text in empty messages", _NO_TEXT, False, _EMPTY),
            ("null for empty content beside calls", None, True, rf"{_EMPTY}|null"),
            ("text beside calls", _NO_TEXT, True, rf"{_EMPTY}|{_MISSING}|null|string"),
        )
    ),
    # These come last, so that they are given up only when nothing else explains the refusal.
    Adaptation("no priority", _word("priority"), _Without("priority"), _UNKNOWN, kinds=_STRICT_KINDS),
    Adaptation("no priority, which is disabled", r"using priority is disabled", _Without("priority")),
    Adaptation("no cache_salt", r"cache_salt", _Without("cache_salt"), kinds=("generic",)),
)
"""A refusal gets the first row that it calls for and that changes the request. Changes are made in this order too."""
