"""Finds a function's arguments in what the model wrote, and mends them by the tool's schema."""

import re
from typing import NamedTuple, Protocol

from proxy.translation.repair.json_mender import JsonMender, container_end, mend_container, parse
from proxy.translation.repair.schema_types import Place, QuickCheck
from proxy.translation.repair.slips import NOT_AN_OBJECT, InvalidArguments
from proxy.wire.codec import Json, encode

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
"""The names under which a call that is written as JSON holds its arguments."""

_NO_ARGUMENTS = ("", "null", "None", "[]", '""')
_FIRST_KEY = re.compile(r'\s*\{\s*"([^"\\]*)"\s*:')
_MOST_OBJECTS = 8


class Arguments(NamedTuple):
    """A call's arguments as its item is to show them."""

    text: str
    is_mended: bool = False
    is_valid: bool = False
    """They are known to fit the schema. Otherwise they may or may not."""


class ArgumentReader(Protocol):
    """Turns what a model wrote as one call's arguments into the text that the call's item shows."""

    def can_stream(self, start: str) -> bool:
        """Whether arguments that start so can be shown before they are whole. Those in a wrapper cannot."""

    def feed(self, fragment: str) -> str:
        """Takes a fragment, and returns what `whole` is now certain to add to the text."""

    def cut_off(self, written: str) -> str:
        """The text of arguments that the token limit has cut."""

    def whole(self, written: str) -> Arguments:
        """Raises InvalidArguments unless they have one reading."""


class FunctionArguments:
    """Reads the arguments of one call to a function, as a JSON object. That may still break the schema."""

    def __init__(self, name: str, schema: Json) -> None:
        self._name = name
        self._schema = schema
        self._mender: JsonMender | None = None

    def can_stream(self, start: str) -> bool:
        key = _FIRST_KEY.match(start)
        return key is not None and not self._is_foreign(key[1], (*ARGUMENT_KEYS, "name"))

    def feed(self, fragment: str) -> str:
        self._mender = self._mender or JsonMender(Place.top(self._schema))
        return self._mender.feed(fragment)

    def cut_off(self, written: str) -> str:
        return written

    def whole(self, written: str) -> Arguments:
        if written.strip() in _NO_ARGUMENTS:
            written = "{}"
        value = parse(written)
        if (
            isinstance(value, dict)
            and not self._wrapper_key(value)
            and (check := QuickCheck(value, self._schema)).passed
        ):
            return Arguments(written, is_valid=check.is_thorough)
        text = self._mended(written.strip())
        if text == written.strip():
            return Arguments(written)
        return Arguments(written[: len(written) - len(written.lstrip())] + text, is_mended=True)

    def _mended(self, text: str) -> str:
        value = parse(text)
        if isinstance(value, str):
            return self._mended(value.strip())
        if isinstance(value, list) and len(value) != 1:
            raise InvalidArguments(NOT_AN_OBJECT)
        mended = self._only_object(text)
        if key := self._wrapper_key(members := parse(mended)):
            if not str(members.get("name", self._name)).endswith(self._name):
                raise InvalidArguments("they are a call to another tool")
            return self._mended(encode(members[key]).decode())
        return mended

    def _only_object(self, text: str) -> str:
        """The one object in the text. Prose, a fence, an empty object or a repeat may stand around it."""
        place, start = Place.top(self._schema), text.find("{")
        if start >= 0 and container_end(text, start) is None:
            text = self._closed(text, start)
        objects: list[str] = []
        while start >= 0 and len(objects) < _MOST_OBJECTS:
            end = container_end(text, start) or len(text)
            # A quote or a colon after it shows that a stray bracket ended it early.
            if not (mended := mend_container(text[start:end], place)) or re.match(r'[\s,}\]]*["\':]', text[end:]):
                raise InvalidArguments(NOT_AN_OBJECT)
            objects.append(mended)
            start = text.find("{", end)
        first, *others = [each for each in objects if parse(each)] or objects or [""]
        if not first or start >= 0 or any(parse(other) != parse(first) for other in others):
            raise InvalidArguments(NOT_AN_OBJECT)
        return first

    def _closed(self, text: str, start: int) -> str:
        """The text with its last brace, if only that is missing: the last value has ended, and no member is due."""
        closed = text + "}"
        members = parse(mend_container(closed[start:]) or "")
        required = self._schema.get("required")
        is_complete = isinstance(members, dict) and not (
            isinstance(required, list) and set(map(str, required)) - members.keys()
        )
        return closed if is_complete and text.endswith(('"', "]", "}")) else text

    def _wrapper_key(self, members: Json) -> str | None:
        """The member that holds the arguments, if the model wrote a whole call in their place."""
        if not 0 < len(members) <= 2:
            return None
        key, *others = members.keys() - {"name"} or {"name"}
        if others or not self._is_foreign(key, ARGUMENT_KEYS):
            return None
        inner = parse(members[key]) if isinstance(members[key], str) else members[key]
        return key if isinstance(inner, dict) and inner.keys() <= self._schema["properties"].keys() else None

    def _is_foreign(self, key: str, among: tuple[str, ...]) -> bool:
        """Whether it is one of these keys, and the schema lists its members without it."""
        return key in among and isinstance(known := self._schema.get("properties"), dict) and key not in known


def with_nulls(arguments: str, schema: Json) -> str:
    """Arguments whose markup has no types, with null for each value that spells it where the schema has null."""
    members, top = parse(arguments), Place.top(schema)
    for name, value in members.items():
        # A place that allows an object as well allows anything, and so says nothing about null.
        if value in ("null", "None") and (place := top.member(name)).allows("null") and not place.allows("object"):
            members[name] = None
    return encode(members).decode()
