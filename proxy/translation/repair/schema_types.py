"""The types that a JSON schema allows at each place in a value, and a quick check of a value against a schema."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from proxy.wire.codec import Json

JSON_TYPES: dict[type, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}

_MOST_BRANCHES = 64
_MOST_STEPS = 5000
_UNIONS = ("anyOf", "oneOf", "allOf")
_CHECKED = {"type", "properties", "required", "additionalProperties", "items", "enum", "anyOf", "$ref"}
_ANNOTATIONS = {
    "description",
    "title",
    "default",
    "examples",
    "format",
    "deprecated",
    "$defs",
    "definitions",
    "$schema",
}
_UNDERSTOOD = _CHECKED | _ANNOTATIONS


def _referenced(root: Json, reference: object) -> Any:
    """The part of `root` that a `$ref` names, or None if it is not a plain local one."""
    start, *path = str(reference).split("/")
    target: Any = root if start == "#" else None
    for name in path:
        target = target.get(name) if isinstance(target, dict) else None
    return target


def _declared_types(schema: Json) -> set[str] | None:
    """The types that a schema names, or that its `enum` implies. None means any."""
    if declared := schema.get("type"):
        names = set(map(str, declared)) if isinstance(declared, list) else {str(declared)}
    elif isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        names = {JSON_TYPES[type(value)] for value in values}
    else:
        return None
    return names | {"integer"} if "number" in names else names


class Place:
    """A place in a value, with every schema that may apply there. When in doubt, it allows any type."""

    def __init__(self, root: Json, schemas: Iterable[Any]) -> None:
        self._root = root
        self._branches: list[Json] = []
        waiting = list(schemas)
        for _ in range(_MOST_BRANCHES):
            if not waiting:
                return
            if not isinstance(schema := waiting.pop(), dict):
                self._branches += [] if schema is False else [{}]
            elif "$ref" in schema:
                waiting.append(_referenced(root, schema["$ref"]))
            elif unions := [schema[name] for name in _UNIONS if isinstance(schema.get(name), list)]:
                waiting += [*unions[0][:_MOST_BRANCHES], *([schema | dict.fromkeys(_UNIONS)] * ("type" in schema))]
            else:
                self._branches.append(schema)
        self._branches = [{}]

    @classmethod
    def top(cls, schema: Json) -> "Place":
        return cls(schema, [schema])

    @cached_property
    def _types(self) -> list[set[str] | None]:
        return [_declared_types(branch) for branch in self._branches]

    def allows(self, kind: str) -> bool:
        return not self._branches or bool(self._allowing(kind))

    def _allowing(self, kind: str) -> list[Json]:
        pairs = zip(self._branches, self._types, strict=True)
        return [branch for branch, types in pairs if types is None or kind in types]

    def member(self, name: str) -> "Place":
        """The place of a member of the object that is here."""
        return Place(self._root, (_member_schema(branch, name) for branch in self._allowing("object")))

    @cached_property
    def element(self) -> "Place":
        """The place of each element of the array that is here."""
        arrays = self._allowing("array")
        return Place(self._root, (True if "prefixItems" in array else array.get("items") for array in arrays))


def _member_schema(schema: Json, name: str) -> Any:
    if isinstance(properties := schema.get("properties"), dict) and name in properties:
        return properties[name]
    return True if "patternProperties" in schema else schema.get("additionalProperties", True)


class QuickCheck:
    """Checks a value against the keywords that nearly all tools use, at a hundredth of a full validator's cost.

    `passed` is false if the value breaks one of them, or if that is too much work to tell. `is_thorough` is whether
    the check met no other keyword, so that a value which passed is valid.
    """

    __slots__ = ("_root", "_steps", "is_thorough", "passed")

    def __init__(self, value: Any, schema: Json) -> None:
        self._root, self._steps = schema, 0
        self.is_thorough = True
        try:
            self.passed = self._fits(value, schema)
        except (RecursionError, TypeError, KeyError):  # The schema refers to itself without end, or is malformed.
            self.passed = False

    def _fits(self, value: Any, schema: Any) -> bool:
        self._steps += 1
        if not isinstance(schema, dict) or self._steps > _MOST_STEPS:
            return schema is True
        if not schema.keys() <= _UNDERSTOOD:
            self.is_thorough = False
        kind = JSON_TYPES[type(value)]
        if schema.get("type") != kind and (types := _declared_types(schema)) is not None and kind not in types:
            return False
        if "enum" in schema and (kind in ("array", "object") or not _is_among(value, list(schema["enum"]))):
            return False
        if "$ref" in schema and not self._fits(value, _referenced(self._root, schema["$ref"])):
            return False
        for union in _UNIONS:
            if union in schema and not any(self._fits(value, branch) for branch in schema[union][:_MOST_BRANCHES]):
                return False
        if kind == "object":
            has_required = all(name in value for name in schema.get("required", ()))
            return has_required and all(self._fits(value[name], _member_schema(schema, name)) for name in value)
        return kind != "array" or "items" not in schema or all(self._fits(each, schema["items"]) for each in value)


def _is_among(value: Any, allowed: list[Any]) -> bool:
    """In Python true equals 1, and in JSON it does not."""
    return value in allowed and type(allowed[allowed.index(value)]) is type(value)
