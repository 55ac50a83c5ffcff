"""Ids that say where their record is: a prefix, 16 hex digits of tree, 32 of turn, and for an item a suffix."""

import re
from os import urandom

from msgspec import Struct

_ID = re.compile(r"([a-z]+)_([0-9a-f]{16})([0-9a-f]{32})([0-9a-z]*)")


class Locator(Struct, frozen=True):
    """The two parts of an id that find its record.

    A tree is a first turn with all its descendants, or a conversation. `turn` is one row's name within the tree.
    """

    tree: str
    turn: str

    def id(self, prefix: str, suffix: str = "") -> str:
        return f"{prefix}_{self.tree}{self.turn}{suffix}"


def new_locator(tree: str | None = None) -> Locator:
    """A locator for a new turn, in `tree` or as the root of a new one."""
    digits = urandom(24).hex()
    return Locator(tree or digits[32:], digits[:32])


def locate(name: str, prefix: str) -> Locator | None:
    """The locator in a response's or conversation's id, or None if the id is not one of ours with this prefix."""
    match = _ID.fullmatch(name)
    return Locator(match[2], match[3]) if match and match[1] == prefix and not match[4] else None


def locate_item(name: str) -> Locator | None:
    """The locator of the turn that holds an item, or None if the id is not one of ours."""
    match = _ID.fullmatch(name)
    return Locator(match[2], match[3]) if match and match[4] else None


def new_call_id() -> str:
    return f"call_{urandom(12).hex()}"
