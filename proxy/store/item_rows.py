"""The items in a row, by position.

A conversation's large row is cut into pieces when one of its items is deleted, so that each later deletion rewrites one
piece. The last piece keeps the row's key, and the others become its nearest ancestors.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Raw

from proxy.bounds.holding import Holding
from proxy.store.backend import Row
from proxy.store.records import ItemsRecord, inflate_value
from proxy.wire.codec import encode, split_array

PIECE_ITEMS = 32
_LARGE_FROM = 64 * 1024
_RAW_SIZE = 72
DELETED_ITEM = Raw(b"null")


def piece_key(key: str, position: int) -> str:
    """The key of the piece that holds an item, if that comes before the last piece."""
    return f"{key}.{position // PIECE_ITEMS}"


def whole_key(key: str) -> str:
    """The key of the row that this may be a piece of."""
    return key.partition(".")[0]


class RowItems(NamedTuple):
    """The items of a row or a piece, each still encoded."""

    items: list[Raw]
    inputs: int
    """How many of them are a turn's input. The rest are its output."""
    first: int
    tokens: int
    size: int
    """The memory that they take."""

    @classmethod
    def of(cls, record: ItemsRecord) -> "RowItems":
        items = split_array(record.input)
        inputs = len(items)
        items += split_array(record.output)
        return cls(items, inputs, record.first, record.tokens, record.size + _RAW_SIZE * len(items))

    @classmethod
    async def read(cls, row: Row, held: Holding) -> "RowItems":
        """The items in a row. A tombstone has none."""
        record = await inflate_value(row.data, ItemsRecord, held) if row.data else ItemsRecord()
        row_items = cls.of(record)
        await held.grow(row_items.size - record.size)
        return row_items

    @property
    def is_large(self) -> bool:
        return len(self.items) > PIECE_ITEMS and self.size > _LARGE_FROM

    def present(self) -> Iterator[tuple[int, Raw]]:
        """Each item that has not been deleted, after its position."""
        return ((position, item) for position, item in enumerate(self.items, self.first) if item != DELETED_ITEM)

    def record(self, start: int = 0, end: int | None = None) -> ItemsRecord:
        """A record of the items from index `start` to `end`."""
        items, inputs = self.items[start:end], max(self.inputs - start, 0)
        return ItemsRecord(Raw(encode(items[:inputs])), Raw(encode(items[inputs:])), self.tokens, self.first + start)
