"""Keeps the catalog and the pools true to the rows, which expire, are renewed and finish without telling anyone."""

import random
from contextlib import suppress

from msgspec.structs import replace

from proxy.bounds.holding import Holding
from proxy.store.backend import Backend, Head, StoreError, now_ms
from proxy.store.catalog import ENTRY_OVERHEAD, UNFINISHED, Catalog, Entry, next_look
from proxy.store.pool import POOLED
from proxy.store.reading import read_row
from proxy.store.records import TurnRecord, inflate_value
from proxy.store.turns import DELETED, DONE, status_of

TICK_SECONDS = 0.5


class Janitor:
    """Looks at the rows that are due. Every worker has one, and any may do any of the work."""

    def __init__(self, backend: Backend, catalog: Catalog) -> None:
        self._backend = backend
        self._catalog = catalog

    async def tick(self) -> None:
        with suppress(StoreError):  # What is due stays so.
            while due := list((await self._catalog.due()).items()):
                random.shuffle(due)  # So that workers seldom do the same work.
                for shard, members in due:
                    await self._catalog.follow_up(shard, members, self._revise)

    async def _revise(self, entries: list[Entry]) -> list[Entry | None]:
        heads = await self._backend.heads([(entry.partition, entry.key) for entry in entries])
        return [
            await self._revised(entry, head) if head and status_of(head) != DELETED else None
            for entry, head in zip(entries, heads, strict=True)
        ]

    async def _revised(self, entry: Entry, head: Head) -> Entry:
        if entry.status in UNFINISHED:
            status = await self._final_status(entry) if status_of(head) == DONE else status_of(head)
            entry = replace(entry, status=status, size=head.size + ENTRY_OVERHEAD)
        elif not entry.status:
            entry = replace(entry, is_pooled=POOLED in head.uses.split())
        # By the store's clock it may have a moment left.
        return replace(entry, due=max(next_look(head.expires, entry.status), now_ms() + int(TICK_SECONDS * 1000)))

    async def _final_status(self, entry: Entry) -> str:
        with Holding() as held:
            row = await read_row(self._backend, entry.partition, entry.key, held, with_input=False)
            if not (row and row.data):
                return entry.status
            return str((await inflate_value(row.data, TurnRecord, held)).response["status"])
