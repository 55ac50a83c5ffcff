"""Checks an answer against a strict schema, since some engines accept one and then ignore it."""

# These take a tenth of a second to load, and most gateways never need them.
__lazy_modules__ = ["jsonschema", "referencing"]

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from time import thread_time
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from pydantic_core import from_json
from referencing import Registry

from proxy.wire.codec import Json

CHECK_SECONDS = 0.5
_SECONDS_PER_CHARACTER = 20e-6
_UNCHECKED = {"pattern", "unevaluatedItems", "unevaluatedProperties"}
"""Keywords whose one step can take any time, and cannot be interrupted. They always pass."""
_INVERTING = {"oneOf", "not", "if", "maxContains"}
"""Keywords under which passing could itself be the fault."""
_UNBOUNDED = {"patternProperties", "$dynamicRef"}
_REBASING = {"$id", "$ref"}
"""Under an inner `$id`, a reference that looks local may not be."""


class _TooCostly(Exception):
    pass


def find_violation(text: str, schema: Json) -> str | None:
    """Says how `text` breaks `schema`, or returns None.

    The schema is the caller's, so it may fetch nothing, and it gets CPU time in proportion to the text.
    """
    try:
        answer = from_json(text, allow_inf_nan=False)
    except ValueError:
        return "it is not JSON"
    schema = {keyword: value for keyword, value in schema.items() if keyword != "$id"}
    words = {found[1] for found in re.finditer(r'"([$\w]+)":', json.dumps(schema))}
    if words & _UNBOUNDED or (words & _UNCHECKED and words & _INVERTING) or words >= _REBASING:
        return None
    bounded = _validator_class(CHECK_SECONDS + len(text) * _SECONDS_PER_CHARACTER)
    try:
        error = next(bounded(_without_dialect(schema), registry=Registry()).iter_errors(answer), None)
    except Exception:  # The schema is invalid or too costly. That is no fault of the answer.
        return None
    return f"{error.json_path[:200]} breaks the schema's '{error.validator}'" if error else None


def _validator_class(seconds: float) -> Any:
    """A validator that raises once this thread has spent `seconds` in it."""

    def in_time[T](steps: Iterable[T]) -> Iterator[T]:
        for step in steps:
            if thread_time() > deadline:
                raise _TooCostly
            yield step

    def keywords_of(schema: Any) -> Iterator[tuple[str, Any]]:
        return in_time(schema.items())

    def matching(enough: int) -> Callable[..., Iterator[ValidationError]]:
        """`anyOf` or `oneOf`. The library's keep every error of every branch, each with a copy of the value."""

        def keyword(validator: Any, branches: list[Any], value: Any, _: object) -> Iterator[ValidationError]:
            passed = (True for branch in in_time(branches) if next(validator.descend(value, branch), None) is None)
            if sum(islice(passed, enough)) != 1:
                yield ValidationError("The wrong number of branches match.")

        return keyword

    keywords: Json = {name: check for name, check in Draft202012Validator.VALIDATORS.items() if name not in _UNCHECKED}
    keywords |= {"$ref": _local_reference, "anyOf": matching(1), "oneOf": matching(2), "uniqueItems": _unique_items}
    bounded = validators.create(Draft202012Validator.META_SCHEMA, keywords, applicable_validators=keywords_of)
    deadline = thread_time() + seconds  # The library is loaded by now, so that does not count.
    return bounded


def _local_reference(validator: Any, target: str, value: Any, schema: Json) -> Iterator[ValidationError]:
    """Any other reference could lead to a metaschema, and so to a validator that has none of these bounds."""
    if not target.startswith("#"):
        raise _TooCostly
    yield from Draft202012Validator.VALIDATORS["$ref"](validator, target, value, schema)


def _unique_items(_: object, wanted: bool, items: Any, __: object) -> Iterator[ValidationError]:
    """The library compares every object with every other."""
    if wanted and isinstance(items, list) and len(set(map(_hashable, items))) < len(items):
        yield ValidationError("An item is repeated.")


def _hashable(value: Any) -> object:
    """A value that is equal where JSON Schema has values equal: 1 is 1.0, but is not true."""
    if isinstance(value, dict):
        return frozenset((name, _hashable(member)) for name, member in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    # As text, since numbers can be chosen that all have one hash.
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _without_dialect(schema: Any) -> Any:
    """The schema without `$schema`, which would switch to a validator that has none of the bounds above."""
    if isinstance(schema, dict):
        kept = (pair for pair in schema.items() if not (pair[0] == "$schema" and isinstance(pair[1], str)))
        return {keyword: _without_dialect(value) for keyword, value in kept}
    return [_without_dialect(member) for member in schema] if isinstance(schema, list) else schema
