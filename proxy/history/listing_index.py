"""Which items a chain or conversation has, and where each is stored. It holds none of their content."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from proxy.history.lasting import brief
from proxy.history.listing import position_in
from proxy.store.item_rows import DELETED_ITEM, RowItems, whole_key
from proxy.wire.ids import locate_item

_ROW_SIZE, _NAME_SIZE, _REPEATS_SIZE = 320, 180, 700


class IndexedRow(NamedTuple):
    """What an index takes from a row, or from a piece of one."""

    key: str
    present: bytes
    """A 1 for each item, and a 0 for each that was deleted."""
    inputs: int
    names: list[tuple[int, str]]
    """The index and the id of each item that came with one."""

    @classmethod
    def of(cls, key: str, row: RowItems) -> "IndexedRow":
        ids = ((position - row.first, brief(item).id) for position, item in row.present())
        names = [(index, name) for index, name in ids if name and isinstance(name, str)]
        return cls(whole_key(key), bytes(item != DELETED_ITEM for item in row.items), row.inputs, names)

    @property
    def size(self) -> int:
        """The memory that it takes in an index."""
        names = sum(_NAME_SIZE + len(name) * (1 if name.isascii() else 4) for _, name in self.names)
        return _ROW_SIZE + len(self.present) + names


class ListingIndex:
    """The items up to some row. Each has a number, counted from the oldest, which no deletion changes."""

    def __init__(self, tree: str, version: str = "") -> None:
        self.version = version
        self.keys: list[str] = []
        self.is_finished = True
        """Whether the last row is as it will stay. A running turn gains its output without a new version."""
        self.size = 0
        self._tree = tree
        self._rows: dict[str, int] = {}
        """The index of each row, by its turn."""
        self._starts = [0]
        self._input_ends: list[int] = []
        self._present = bytearray()
        self._named: dict[str, int] = {}
        """The oldest item that came with each id."""
        self._repeats: dict[str, deque[int]] = {}

    def add(self, row: IndexedRow) -> None:
        start = len(self._present)
        if not self.keys or self.keys[-1] != row.key:
            self._rows[row.key[1:]] = len(self.keys)
            self.keys.append(row.key)
            self._starts.append(start)
            self._input_ends.append(start)
        self._present += row.present
        self._starts[-1] = len(self._present)
        self._input_ends[-1] += row.inputs
        self.size += row.size
        for index, name in row.names:
            if self._named.setdefault(name, start + index) != start + index:
                self.size += 0 if name in self._repeats else _REPEATS_SIZE
                self._repeats.setdefault(name, deque()).append(start + index)

    def has_row(self, key: str) -> bool:
        return key[1:] in self._rows and self.keys[self._rows[key[1:]]] == key

    def end_of(self, key: str, *, with_output: bool) -> int:
        """The number after that of a row's last item."""
        row = self._rows[key[1:]]
        return self._starts[row + 1] if with_output else self._input_ends[row]

    def remove(self, key: str, position: int) -> None:
        if self.has_row(key):
            self._present[self._starts[self._rows[key[1:]]] + position] = 0

    def place_of(self, number: int) -> tuple[str, int]:
        """An item's row, and its position there."""
        row = bisect_right(self._starts, number) - 1
        return self.keys[row], number - self._starts[row]

    def number_of(self, item_id: str) -> int | None:
        """The item that has the first claim to an id: the one whose place it names, or the oldest that came with it."""
        locator, position = locate_item(item_id), position_in(item_id)
        if locator and locator.tree == self._tree and locator.turn in self._rows and position is not None:
            row = self._rows[locator.turn]
            if (number := self._starts[row] + position) < self._starts[row + 1] and self._present[number]:
                return number
        if (oldest := self._named.get(item_id)) is None:
            return None
        while not self._present[oldest] and self._repeats.get(item_id):
            oldest = self._named[item_id] = self._repeats[item_id].popleft()
        return oldest if self._present[oldest] else None

    def numbers(self, start: int, end: int, *, descending: bool) -> Iterator[int]:
        """The items from `start` to before `end` that have not been deleted."""
        find = self._present.rfind if descending else self._present.find
        while (number := find(1, start, end)) >= 0:
            yield number
            start, end = (start, number) if descending else (number + 1, end)
