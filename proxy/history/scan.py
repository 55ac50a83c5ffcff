"""Reads back from a history's newest row, and finds which of its items are in force.

Those are the items from the newest compaction on, and the lasting items from before it. The rows that the compaction
replaced are read once, a page at a time, and after that its checkpoint stands for them.
"""

import asyncio
from collections.abc import Awaitable, Callable, Container, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import Raw

from proxy.bounds.holding import Holding
from proxy.history.item_reader import BATCH, ItemReader
from proxy.history.lasting import LastingItems, brief
from proxy.history.loaded import may_hold_compaction
from proxy.store.backend import Backend, Row, StoreError
from proxy.store.checkpoints import CHECKPOINTED, Checkpoint, Checkpoints
from proxy.store.item_rows import DELETED_ITEM, RowItems
from proxy.store.reading import Walk
from proxy.store.records import ItemsRecord, inflate_value
from proxy.store.turns import DELETED, DONE, status_of
from proxy.translation.entries import Summary, ends_a_request

_ROW_SIZE = 600


class ScannedRow(NamedTuple):
    """A row whose items are in force. `row` is without its data, and a deleted one has no `record`."""

    key: str
    row: Row
    record: ItemsRecord | None
    memory: int = 0


class Cached(NamedTuple):
    """The rows at which a scan may end, because the caller has what comes up to them."""

    version: str = ""
    keys: Container[str] = ()
    stops: Sequence[str] = ()
    """Those of the keys that the store is asked to stop at."""
    revise: Callable[[str, str], Awaitable[bool]] | None = None
    """Tries to bring what is cached up to a stop to a later version."""


class _Place(NamedTuple):
    """Where a compaction item is: the index of its row in `Scan.rows`, and its own index there."""

    row: int
    item: int


class Scan:
    """One reading of a history. `held` has the memory of what it has found."""

    def __init__(
        self, backend: Backend, checkpoints: Checkpoints, reader: ItemReader, tenant: str, partition: str, held: Holding
    ) -> None:
        self.rows: list[ScannedRow] = []
        """The newest first."""
        self.lasting: list[bytes] | None = None
        """What comes before those rows, if the oldest of them starts with a compaction that replaces the rest."""
        self.stop = ""
        """Or else the cached row that comes before them, if they do not reach the root."""
        self.version = ""
        self.size = 0
        """The bytes of the items in force."""
        self._backend = backend
        self._checkpoints = checkpoints
        self._partition = partition
        self._held = held
        self._lasting = LastingItems(reader, tenant, partition, held)
        self._has_compaction = False
        self._candidate: _Place | None = None
        """A compaction that replaces what is before it only if the model has spoken there."""
        self._is_cut = False
        """Whether a compaction has replaced whatever is still to be read."""

    def replace_all(self) -> None:
        """Makes the scan go as if a compaction followed the newest row."""
        self._is_cut = self._has_compaction = True

    async def add_unstored(self, items: bytes) -> None:
        """Makes the scan go as if these items followed the newest row."""
        await self._take("i" + "0" * 32, Row(), ItemsRecord(Raw(items)), may_hold_compaction(items), 0)

    async def run(self, start: str, cached: Cached = Cached()) -> bool:  # noqa: B008
        """Returns False if a row that is needed has been lost."""
        with Walk(self._backend, self._partition, start, cached.stops, CHECKPOINTED) as walk:
            checkpoint = await self._read(walk, cached)
            if walk.stop and not (checkpoint or self.stop):
                if self._may_end(walk, cached) or (
                    cached.revise and not self._has_compaction and await cached.revise(walk.stop, walk.version)
                ):
                    self.stop = walk.stop
                else:
                    walk.pass_stop()
                    checkpoint = await self._read(walk, cached)
        self.version = walk.version
        if not (checkpoint or self.stop or walk.is_whole):
            return False
        if self._is_cut:
            self.lasting = await self._lasting.in_order(checkpoint.lasting if checkpoint else ())
            self.size += sum(map(len, self.lasting))
            await self._save(self.lasting, checkpoint)
        return True

    def free_oldest_row(self) -> None:
        self._held.shrink(self.rows.pop().memory)

    def _may_end(self, walk: Walk, cached: Cached) -> bool:
        return walk.version == cached.version and not self._has_compaction

    async def _read(self, walk: Walk, cached: Cached) -> Checkpoint | None:
        """Reads until the walk ends, or until it meets a cached row or a checkpoint."""
        async for key, row in walk:
            if key in cached.keys and self._may_end(walk, cached):  # It need not be among the stops.
                self.stop = key
                break
            bare = Row(row.state, parent=row.parent, uses=row.uses)
            if status_of(row) == DELETED:
                await self._take(key, bare, None, False, 0)
                continue
            checkpoint = None
            if row.state == CHECKPOINTED:
                checkpoint = await self._checkpoints.get(self._partition, key, walk.version, self._held)
            before = self._held.size
            record = await inflate_value(row.data, ItemsRecord, self._held)
            if checkpoint:
                record = RowItems.of(record).record(checkpoint.position - record.first)
                await self._held.resize(before + record.size)
            found = may_hold_compaction(bytes(record.output)) or may_hold_compaction(bytes(record.input))
            await self._take(key, bare, record, found, self._held.size - before)
            if checkpoint:
                if not self._is_cut:
                    await self._cut(_Place(len(self.rows) - 1, 0))
                return checkpoint
        return None

    async def _take(self, key: str, row: Row, record: ItemsRecord | None, may_compact: bool, memory: int) -> None:
        scanned = ScannedRow(key, row, record, memory)
        if self._is_cut:
            await self._drop(scanned)
            return
        await self._held.grow(_ROW_SIZE)
        self.rows.append(scanned)
        if record:
            self.size += record.size
            if (may_compact or self._candidate) and (place := await self._compaction_in_force(record)):
                await self._cut(place)

    async def _compaction_in_force(self, record: ItemsRecord) -> _Place | None:
        """Goes back through the row that was read last, and returns a compaction once that is known to replace."""
        for count, (index, item) in enumerate(reversed(list(enumerate(RowItems.of(record).items))), 1):
            if not count % BATCH:
                await asyncio.sleep(0)
            if item == DELETED_ITEM:
                continue
            about = brief(item)
            if about.type == "compaction":
                self._has_compaction, self._candidate = True, _Place(len(self.rows) - 1, index)
                entries = await self._lasting.entries_of(item)
                if any(isinstance(entry, Summary) and entry.request for entry in entries):
                    return self._candidate
            elif (
                self._candidate
                and (about.role == "assistant" or not about.is_message)
                and any(map(ends_a_request, await self._lasting.entries_of(item)))
            ):
                return self._candidate
        return None

    async def _cut(self, place: _Place) -> None:
        """Drops what has been read from before a compaction."""
        self._is_cut = True
        cut, *older = self.rows[place.row :]
        del self.rows[place.row :]
        assert cut.record
        self.size -= sum(scanned.record.size for scanned in (cut, *older) if scanned.record)
        if place.item:
            items = RowItems.of(cut.record)
            await self._held.grow(cut.record.size)
            older.insert(0, cut._replace(record=items.record(0, place.item)))
            record = items.record(place.item)
            self._held.shrink(cut.record.size - record.size)
            cut = cut._replace(record=record, memory=record.size)
        self.rows.append(cut)
        self.size += cut.record.size if cut.record else 0
        for scanned in older:
            await self._drop(scanned)

    async def _drop(self, scanned: ScannedRow) -> None:
        if scanned.record:
            for count, (position, item) in enumerate(reversed(list(RowItems.of(scanned.record).present())), 1):
                await self._lasting.consider(item, scanned.key, position)
                if not count % BATCH:
                    await asyncio.sleep(0)
        self._held.shrink(scanned.memory)

    async def _save(self, lasting: list[bytes], found: Checkpoint | None) -> None:
        if not self.rows:
            return
        key, row, record, _ = self.rows[-1]
        if record and row.parent and status_of(row) == DONE and not (found and found.key == key):
            checkpoint = Checkpoint(key, self.version, record.first, list(map(Raw, lasting)))
            with suppress(StoreError):  # Without it the history only loads more slowly.
                await self._checkpoints.put(self._partition, checkpoint, row.state)
