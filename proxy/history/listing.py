"""Stored items as the API lists them: each with a type, an id, and content as parts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from proxy.store.backend import Row
from proxy.store.records import ItemsRecord, unpack_value
from proxy.store.turns import DELETED, DONE, Address, status_of
from proxy.translation.tool_kinds import CLIENT_TOOL_KINDS
from proxy.wire.codec import Json, decode
from proxy.wire.errors import invalid, quoted
from proxy.wire.items import fill_type

_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call_output": "fco", "custom_tool_call_output": "ctco"}
_PREFIXES |= {kind.item_type: kind.id_prefix for kind in CLIENT_TOOL_KINDS.values()}
_LISTED_ROW_OVERHEAD = 2048
_WITH_STATUS = ("message", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output")


class ListedItem(NamedTuple):
    """One item of a listing, with the key of its row and its position there."""

    item: Json
    key: str
    position: int
    is_output: bool
    own_id: str
    """The id that its place gives it. It goes by this one unless it came with another."""


def record_in(row: Row) -> ItemsRecord:
    return ItemsRecord() if status_of(row) == DELETED else unpack_value(row.data, ItemsRecord)


def items_in(partition: str, key: str, record: ItemsRecord) -> Iterator[ListedItem]:
    return listed_items(partition, key, decode(record.input), decode(record.output))


def listed_items(
    partition: str, key: str, inputs: list[Json | None], outputs: list[Json | None]
) -> Iterator[ListedItem]:
    locator = Address.of_row(partition, key).locator
    for position, item in enumerate([*inputs, *outputs]):
        if item is not None:
            own_id = locator.id(_PREFIXES.get(fill_type(item), "item"), f"i{position:x}")
            yield ListedItem(as_listed(item, own_id), key, position, position >= len(inputs), own_id)


def as_listed(item: Json, own_id: str) -> Json:
    """An item with the id, status and parts that the API's lists give it."""
    listed = {name: value for name, value in item.items() if value is not None}
    if not isinstance(listed.get("id"), str) or not listed["id"]:
        listed["id"] = own_id
    if listed["type"] in _WITH_STATUS:
        listed.setdefault("status", "completed")
    if listed["type"] == "reasoning":
        listed.setdefault("summary", [])
    if listed["type"] == "message":
        content = listed.get("content", [])
        parts = [{"text": content}] if isinstance(content, str) else content
        listed["content"] = [_part(part, listed["role"]) for part in parts]
    return listed


def _part(part: Json, role: str) -> Json:
    part = {name: value for name, value in part.items() if value is not None}
    if part.get("type") == "input_image":
        return {"detail": "auto"} | part
    if "text" not in part or part.get("type") == "refusal":
        return part
    if role == "assistant":
        return {"annotations": [], "logprobs": []} | part | {"type": "output_text"}
    return {"type": "input_text", "text": part["text"]}


@dataclass(slots=True)
class Listing:
    """The items of a chain or conversation, oldest first, up to the row `newest`."""

    version: str = ""
    newest: str = ""
    finished: bool = True
    size: int = 0
    entries: list[ListedItem] = field(default_factory=list)
    positions: dict[str, int] = field(default_factory=dict)

    def add(self, partition: str, key: str, row: Row) -> None:
        record = record_in(row)
        self.size += 2 * (len(record.input) + len(record.output)) + _LISTED_ROW_OVERHEAD
        for listed in items_in(partition, key, record):
            if listed.item["id"] in self.positions:  # Paging needs every id to be unique.
                listed.item["id"] = listed.own_id
            self.positions[listed.item["id"]] = len(self.entries)
            self.entries.append(listed)
        self.newest, self.finished = key, status_of(row) in (DONE, DELETED)

    def find(self, item_id: str) -> ListedItem | None:
        return self.entries[self.positions[item_id]] if item_id in self.positions else None

    def page(self, after: str | None, limit: int, order: str, *, skip_last_output: bool = False) -> Json:
        """One page, as the API's list object. `skip_last_output` leaves out the newest turn's output."""
        end = len(self.entries)
        while skip_last_output and end and self.entries[end - 1].is_output and self.entries[end - 1].key == self.newest:
            end -= 1
        positions = range(end) if order == "asc" else range(end - 1, -1, -1)
        if after:
            if self.positions.get(after, end) >= end:
                raise invalid("after", f"'after' is {quoted(after)}, which is not an item of this list.")
            positions = positions[positions.index(self.positions[after]) + 1 :]
        return as_list([self.entries[position].item for position in positions[:limit]], len(positions) > limit)


def as_list(items: list[Json], has_more: bool = False) -> Json:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return {"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": has_more}
