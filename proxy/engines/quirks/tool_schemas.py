"""Simpler declarations of tools, for an engine that cannot make a grammar of the caller's."""

from collections.abc import Callable
from typing import Any

from proxy.engines.chat_request import ChatRequest
from proxy.wire.codec import Json

_BOUNDS = ("maxLength", "minLength", "maxItems", "minItems")
_LARGEST_BOUND = 1000  # llama.cpp unrolls a bound into as many grammar rules, and refuses 2,000.
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_DATA = ("enum", "const", "default", "examples")


def is_huge_bound(keyword: str, value: Any) -> bool:
    return keyword in _BOUNDS and isinstance(value, int) and value > _LARGEST_BOUND


def is_constraint(keyword: str, value: Any) -> bool:
    return keyword in (*_BOUNDS, "pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


def is_not_basic(keyword: str, value: Any) -> bool:
    return keyword not in ("type", "description", "properties", "required", "items", "enum")


def relaxed_tools(request: ChatRequest, unwanted: Callable[[str, Any], bool]) -> list[Json]:
    def relaxed(schema: Any) -> Any:
        if isinstance(schema, list):
            return [relaxed(member) for member in schema]
        if not isinstance(schema, dict):
            return schema
        kept = {keyword: value for keyword, value in schema.items() if not unwanted(keyword, value)}
        for keyword, value in kept.items():
            if keyword in _SCHEMA_MAPS and isinstance(value, dict):
                kept[keyword] = {name: relaxed({} if member is True else member) for name, member in value.items()}
            elif keyword not in _SCHEMA_DATA:
                kept[keyword] = relaxed({} if value is True and keyword == "items" else value)
        return kept

    functions = (tool["function"] for tool in request.declarations)
    return [{"type": "function", "function": f | {"parameters": relaxed(f["parameters"])}} for f in functions]
