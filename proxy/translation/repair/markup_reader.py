"""Reads calls from the markup in which a model wrote them."""

import ast
import re
from typing import Any, NamedTuple

from proxy.translation.dialects import (
    ARGUMENT_OPENER,
    ARGUMENT_TAGS,
    CALL_CLOSERS,
    CALL_HEADS,
    CALL_OPENERS,
    GEMMA_QUOTES,
    Body,
)
from proxy.translation.repair.arguments import ARGUMENT_KEYS
from proxy.translation.repair.json_mender import container_end, mend_container, parse, python_expression
from proxy.translation.repair.tags import Tags
from proxy.wire.codec import DECODE_ERRORS, encode

NAME_KEYS = ("name", "tool", "tool_name", "function")
"""The names under which a call that is written as JSON holds its tool's name."""
LIST_KEYS = ("tool_calls", "tool_call", "function_call", "function")
"""Those under which it holds the call itself."""

_OPENER, _CLOSER = Tags(CALL_OPENERS).pattern.pattern, Tags(CALL_CLOSERS).pattern.pattern
_BEFORE_A_CALL = re.compile(rf"(?:\s|{_OPENER}|{_CLOSER})*+(?P<fence>```(?:json)?\s*(?=[{{\[]))?")
_AFTER_A_CALL = re.compile(rf"(?:\s*(?:{_CLOSER}|[}};]))*+")
_FENCE_END = re.compile(r"\s*```")
_BLANKS = re.compile(r"\s*")
_ENDS_TAGGED_CALL = re.compile(rf"\s*(?:{_CLOSER}|\Z)")
_JSON_NAME = re.compile(rf"""["'](?:{"|".join(NAME_KEYS)})["']\s*:\s*["']([^"']+)["']""")
_JSON_ARGUMENTS = re.compile(rf"""[\[\s]*\{{\s*["'](?:{"|".join(ARGUMENT_KEYS)})["']""")
_PYTHON_NAME = re.compile(r"\[\s*([\w.]+)\(")
_END_OF_TEXT = re.compile(r"<\|(?:call|end)\|>")
_GEMMA_QUOTE = "|".join(map(re.escape, GEMMA_QUOTES))
_GEMMA_TOKEN = re.compile(
    rf"(?:{_GEMMA_QUOTE})(?P<string>.*?)(?:{_GEMMA_QUOTE})|(?P<key>[\w.-]++)(?=:)|[\w.-]+|[^<]", re.DOTALL
)
LONGEST_HEAD = 256
"""A call names its tool within this many characters."""


class WrittenCall(NamedTuple):
    """A call as markup has it. Its arguments are JSON, or nearly."""

    name: str
    arguments: str
    is_untyped: bool = False
    """Its markup writes every value as text."""


class Markup(NamedTuple):
    """The calls with which a text starts, and where their markup ends."""

    calls: list[WrittenCall]
    end: int
    is_broken: bool = False
    """A further call begins at `end`, and is unfinished or cannot be read."""


def skip_wrappers(text: str, at: int = 0) -> int:
    return _end_of(_BEFORE_A_CALL, text, at)


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    return found.end() if (found := pattern.match(text, at)) else at


def first_name(text: str, at: int = 0) -> str | None:
    """The tool that the markup at `at` calls, if that shows yet. It is empty if the name follows the arguments."""
    at = skip_wrappers(text, at)
    if head := _head(text, at):
        return head[0]["name"]
    if found := _PYTHON_NAME.match(text, at):
        return found[1]
    if _JSON_ARGUMENTS.match(text, at):
        return ""
    found = _JSON_NAME.search(text, at, at + LONGEST_HEAD) if text.startswith(("{", "["), at) else None
    return found[1] if found else None


def _head(text: str, at: int) -> tuple[re.Match[str], Body] | None:
    return next(((found, body) for head, body in CALL_HEADS if (found := head.match(text, at))), None)


def read_markup(text: str, *, needs_arguments: bool = False) -> Markup:
    """Reads every call up to the first prose. With `needs_arguments`, JSON that has only a name is no call."""
    calls: list[WrittenCall] = []
    end = 0
    while first_name(text, end) is not None:
        at = skip_wrappers(text, end)
        head = _head(text, at)
        read = _read_body(text, *head) if head else _read_headless(text, at, needs_arguments=needs_arguments)
        if read is None:
            return Markup(calls, end, is_broken=True)
        calls += read[0]
        is_fenced = "```" in text[end : head[0].end() if head else at]
        end = _end_of(_AFTER_A_CALL, text, _end_of(_FENCE_END, text, read[1]) if is_fenced else read[1])
    return Markup(calls, end)


type _Read = tuple[list[WrittenCall], int] | None


def _read_body(text: str, head: re.Match[str], body: Body) -> _Read:
    name, at = head["name"], _end_of(_BLANKS, text, head.end())
    if body is Body.GEMMA:
        return _read_gemma(name, text, at)
    if end := container_end(text, at):
        return [WrittenCall(name, text[at:end])], end
    if body is Body.JSON_OR_TAGS:
        return _read_tags(name, text, at)
    end = found.start() if (found := _END_OF_TEXT.search(text, at)) else len(text)
    return None if at == end or text.startswith("{", at) else ([WrittenCall(name, text[at:end])], end)


def _read_tags(name: str, text: str, at: int) -> _Read:
    """Tags do not say what type a value has, so each is a string until the tool's schema converts it."""
    arguments: dict[str, Any] = {}
    while found := next(filter(None, (tags.match(text, at) for tags in ARGUMENT_TAGS)), None):
        if ARGUMENT_OPENER.search(found["value"]):
            return None
        typed = parse(found["value"]) if found.groupdict().get("string") == "false" else ...
        arguments[found["key"].strip()] = found["value"] if typed is ... else typed
        at = found.end()
    is_whole = _ENDS_TAGGED_CALL.match(text, at) and (arguments or at < len(text))
    return ([WrittenCall(name, encode(arguments).decode(), is_untyped=True)], at) if is_whole else None


def _read_gemma(name: str, text: str, at: int) -> _Read:
    pieces, depth = [], 0
    while found := _GEMMA_TOKEN.match(text, at):
        at, depth = found.end(), depth + (found[0] == "{") - (found[0] == "}")
        quoted = found["string"] if found["key"] is None else found["key"]
        pieces.append(found[0] if quoted is None else encode(quoted).decode())
        if not depth:
            return [WrittenCall(name, "".join(pieces))], at
    return None


def _read_headless(text: str, at: int, *, needs_arguments: bool) -> _Read:
    if (end := container_end(text, at)) is None:
        return None
    try:
        if _PYTHON_NAME.match(text, at):
            return _python_calls(text[at:end]), end
        return _json_calls(parse(mend_container(text[at:end]) or ""), needs_arguments=needs_arguments), end
    except (*DECODE_ERRORS, TypeError):
        return None


def _json_calls(value: Any, *, needs_arguments: bool) -> list[WrittenCall]:
    """Raises ValueError unless the value is a call, or a list of them."""
    if isinstance(value, list) and value:
        return [call for member in value for call in _json_calls(member, needs_arguments=needs_arguments)]
    if not isinstance(value, dict):
        raise ValueError
    members = {key: member for key, member in value.items() if key not in ("type", "id")}
    names = [members.pop(key) for key in NAME_KEYS if isinstance(members.get(key), str)]
    match names, list(members.items()):
        case [], [(key, inner)] if key in LIST_KEYS:
            return _json_calls(inner, needs_arguments=needs_arguments)
        case [name], [(key, arguments)] if key in ARGUMENT_KEYS:
            return [WrittenCall(name, arguments if isinstance(arguments, str) else encode(arguments).decode())]
        case [name], [] if not needs_arguments:
            return [WrittenCall(name, "{}")]
    raise ValueError


def _python_calls(text: str) -> list[WrittenCall]:
    """Raises ValueError unless the text is a list of calls whose arguments are named constants."""
    if not isinstance(tree := python_expression(text), ast.List):
        raise ValueError
    calls = []
    for call in tree.elts:
        if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
            raise ValueError
        arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        calls.append(WrittenCall(ast.unparse(call.func), encode(arguments).decode()))
    return calls
