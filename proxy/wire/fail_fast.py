"""Makes validation stop at the first fault of each list and mapping.

Pydantic otherwise builds an error of about a kilobyte for every wrong element, and an element takes two bytes to send.
"""

from functools import cache
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator

_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")
_NOT_SCHEMAS = ("default", "metadata")
_ANY_OBJECT = TypeAdapter(dict[str, Any]).core_schema  # No member of a JSON object can break it.


@cache
def fail_fast_validator(adapter: TypeAdapter[Any]) -> SchemaValidator:
    """The adapter's validator, with `fail_fast` set on every collection at any depth."""
    return SchemaValidator(_failing_fast(adapter.core_schema))


def _failing_fast(node: Any) -> Any:
    if type(node) in (list, tuple):
        return type(node)(map(_failing_fast, node))
    if type(node) is not dict or node == _ANY_OBJECT:
        return node
    is_schema = isinstance(node.get("type"), str)
    copy = {key: value if is_schema and key in _NOT_SCHEMAS else _failing_fast(value) for key, value in node.items()}
    if node.get("type") in _COLLECTIONS:
        copy["fail_fast"] = True
    # For a class of pydantic's own, the validator that the class already has is used, whatever the schema says.
    if hasattr(node.get("cls"), "__pydantic_validator__") and copy != node:
        raise TypeError(f"{node['cls'].__name__} holds a collection, so it must be a standard dataclass")
    return copy
