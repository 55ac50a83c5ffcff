"""Unions that are told apart by `type`, declared as tables."""

from collections.abc import Callable, Mapping
from functools import reduce
from operator import or_
from typing import Annotated, Any

from pydantic import Discriminator, Tag

from proxy.wire.codec import Json


def tagged(table: Mapping[str, Any], guess: Callable[[Json], str | None] = lambda _: None) -> Any:
    """A pydantic union of the classes in `table`, by `type`. `guess` names the type of an object that has none."""

    def tag(value: Any) -> str | None:
        if not isinstance(value, dict):
            return None
        return str(value["type"]) if value.get("type") else guess(value)

    members = reduce(or_, (Annotated[kind, Tag(name)] for name, kind in table.items()))
    return Annotated[members, Discriminator(tag)]
