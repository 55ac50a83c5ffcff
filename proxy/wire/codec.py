"""Encodes and decodes JSON, and turns a validation failure into an error that names its place."""

import json
import re
from codecs import BOM_UTF8
from contextlib import suppress
from typing import Any, cast

import msgspec
from msgspec import Raw
from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from proxy.wire.errors import ApiError, invalid, missing, quoted
from proxy.wire.fail_fast import fail_fast_validator

Json = dict[str, Any]

MAX_LENIENT_VALUES = 200_000
MAX_NESTING = 200  # Where `from_json` stops.
DECODE_ERRORS = (msgspec.MsgspecError, ValueError, RecursionError)

_UP_TO_LONE_SURROGATE = re.compile(
    rb"""(?: [^\\]++
           | \\u[dD][89abAB].. \\u[dD][c-fC-F]..    # A pair.
           | \\(?!u[dD][89a-fA-F]) .                # Any other escape.
         )*+ \\u....""",
    re.DOTALL | re.VERBOSE,
)

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(float_hook=float).decode  # With the hook, 1e999 is read as `parse_json` reads it.
split_array = msgspec.json.Decoder(list[Raw]).decode
_split_object = msgspec.json.Decoder(dict[str, Raw]).decode
_skip_object = msgspec.json.Decoder(msgspec.defstruct("Skipped", [])).decode  # It keeps nothing of what it reads.


def replace_lone_surrogates(document: bytes) -> bytes:
    """The same JSON with U+FFFD for each lone surrogate. JavaScript writes those, and fast parsers refuse them."""
    # `re.sub` would hold an object for each escape, which is many times the size of the document.
    mended, end = bytearray(document), 0
    while found := _UP_TO_LONE_SURROGATE.match(document, end):
        end = found.end()
        mended[end - 4 : end] = b"fffd"
    return bytes(mended) if end else document


def to_strict_json(text: str) -> bytes:
    """Rewrites JSON that has raw newlines, NaN or lone surrogates, as a model or a lax encoder may write it."""
    return replace_lone_surrogates(json.dumps(json.loads(text, strict=False, parse_constant=lambda _: None)).encode())


def split_object(body: bytes) -> dict[str, Raw]:
    """Splits a JSON object into its members and leaves each encoded, so that the large ones need not be parsed."""
    with suppress(*DECODE_ERRORS):
        return _split_object(body)
    try:
        return _split_object(replace_lone_surrogates(body.removeprefix(BOM_UTF8)))
    except msgspec.ValidationError:
        raise invalid(None, "The request must be a JSON object.", "invalid_json") from None
    except DECODE_ERRORS as error:
        raise _unreadable(None, error) from None


def parse_member(members: dict[str, Raw], name: str) -> Any:
    """Parses one member of a split object, or returns None if there is none."""
    return parse_json(members[name], name) if name in members else None


def parse_json(document: Raw | bytes, param: str) -> Any:
    """Parses JSON from a request, or raises a 400 that names `param`."""
    try:
        return from_json(bytes(document), cache_strings="keys")
    except ValueError as error:
        raise _unreadable(param, error) from None


def is_object(text: str) -> bool:
    """Whether the text is one whole JSON object."""
    try:
        _skip_object(text)
    except DECODE_ERRORS:
        return False
    return True


def parse_leniently(text: str) -> Any:
    """Parses JSON that a model wrote, forgiving raw newlines and the like. Returns None if it is not JSON.

    Text that comes within a string was not counted when its request reserved memory, so its values are bounded here.
    """
    if len(text) > MAX_LENIENT_VALUES and sum(map(text.count, ",[{")) > MAX_LENIENT_VALUES:
        return None
    try:
        return from_json(to_strict_json(text))
    except DECODE_ERRORS:
        return None


def _unreadable(param: str | None, error: BaseException) -> ApiError:
    if "recursion" in str(error):
        return invalid(param, f"The request is nested more than {MAX_NESTING} levels deep.", "invalid_json")
    return invalid(param, f"The request is not valid JSON: {error}.", "invalid_json")


def validate[T](adapter: TypeAdapter[T], value: Any, param: str = "", first_index: int = 0) -> T:
    """Validates a value from a request, or raises a 400 that names the place of its first fault.

    `param` is where the value stands in the request. If the value is a slice of a list, `first_index` is where it
    starts.
    """
    try:
        return cast(T, fail_fast_validator(adapter).validate_python(value))
    except ValidationError as failure:
        errors = [(_path(value, error["loc"], error["type"]), error) for error in failure.errors(include_url=False)]
    # A union fails once for each member. The one that got furthest is the one that the caller meant.
    path, error = max((pair for pair in errors if pair[0][:1] == errors[0][0][:1]), key=lambda pair: len(pair[0]))
    if path and isinstance(path[0], int):
        path[0] += first_index
    place = (param + "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in path)).lstrip(".")
    match error["type"]:
        case "missing":
            raise missing(place)
        case "union_tag_invalid":
            message = f"'{place}' has type {quoted(error['ctx']['tag'])}, which this gateway cannot deliver there."
            raise invalid(f"{place}.type", message, "unsupported_value")
        case "union_tag_not_found":
            raise invalid(place, f"'{place}' must be an object with a 'type'.")
    raise invalid(place, f"Invalid '{place}': {error['msg'].removeprefix('Value error, ')}.")


def _path(value: Any, location: tuple[int | str, ...], kind: str) -> list[int | str]:
    """Pydantic's location without the names of union members, which are not in the caller's document."""
    path: list[int | str] = []
    tag = None
    for position, step in enumerate(location, 1):
        if step == tag:  # A part of type `text` has a key `text` too.
            tag = None
        elif (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]  # type: ignore[index]
            tag = value.get("type") if isinstance(value, dict) and position + 1 < len(location) else None
        elif position == len(location) and kind == "missing":
            path.append(step)
    return path
