"""Checks an answer against a strict schema, since some engines accept one and then ignore it."""

# These take a tenth of a second to load, and most gateways never need them.
__lazy_modules__ = ["jsonschema", "referencing"]

import json
import re
from collections.abc import Iterator
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from pydantic_core import from_json
from referencing import Registry

from proxy.wire.codec import Json

_MOST_REFERENCES = 100_000
_UNBOUNDED = {"patternProperties", "$dynamicRef"}
_INVERTING = {"oneOf", "not", "if", "maxContains"}


def find_violation(text: str, schema: Json) -> str | None:
    """Says how `text` breaks `schema`, or returns None.

    The schema is the caller's, so it may fetch nothing and its cost is bounded.
    """
    try:
        answer = from_json(text, allow_inf_nan=False)
    except ValueError:
        return "it is not JSON"
    budget = iter(range(_MOST_REFERENCES))

    def bounded_reference(*arguments: Any) -> Iterator[Any]:
        if next(budget, None) is None:
            raise RecursionError
        yield from Draft202012Validator.VALIDATORS["$ref"](*arguments)

    def unique_items(_: object, wanted: bool, items: Any, __: object) -> Iterator[ValidationError]:
        """The library compares every object with every other."""
        if wanted and isinstance(items, list) and len(set(map(_hashable, items))) < len(items):
            yield ValidationError("An item is repeated.")

    # A regular expression can take any time, and cannot be interrupted. So `pattern` always passes, and nothing is
    # checked where passing could itself be the fault.
    words = set(re.findall(r'"([$\w]+)":', json.dumps(schema)))
    if words & _UNBOUNDED or ("pattern" in words and words & _INVERTING):
        return None
    keywords: Json = {"$ref": bounded_reference, "pattern": lambda *_: iter(()), "uniqueItems": unique_items}
    bounded = validators.extend(Draft202012Validator, keywords)  # type: ignore[no-untyped-call]
    validator = bounded(_without_dialect(schema), registry=Registry())
    try:
        error = next(validator.iter_errors(answer), None)
    except Exception:  # The schema is invalid or too costly. That is no fault of the answer.
        return None
    return f"{error.json_path[:200]} breaks the schema's '{error.validator}'" if error else None


def _hashable(value: Any) -> object:
    """A value that is equal where JSON Schema has values equal: 1 is 1.0, but is not true."""
    if isinstance(value, dict):
        return frozenset((name, _hashable(member)) for name, member in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value


def _without_dialect(schema: Any) -> Any:
    """The schema without `$schema`, which would switch to a validator that has none of the bounds above."""
    if isinstance(schema, dict):
        kept = (pair for pair in schema.items() if not (pair[0] == "$schema" and isinstance(pair[1], str)))
        return {keyword: _without_dialect(value) for keyword, value in kept}
    return [_without_dialect(member) for member in schema] if isinstance(schema, list) else schema
