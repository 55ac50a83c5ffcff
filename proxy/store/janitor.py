"""Keeps the catalog and the pools true to the rows, which expire, are renewed and finish without telling anyone."""

import random
from contextlib import suppress

from msgspec.structs import replace

from proxy.bounds.holding import Holding
from proxy.settings import LiveSettings
from proxy.store.backend import Backend, Head, StoreError, now_ms
from proxy.store.catalog import ENTRY_OVERHEAD, UNFINISHED, Catalog, Entry, next_look
from proxy.store.jobs import log_expiry
from proxy.store.pool import POOLED
from proxy.store.reading import read_row
from proxy.store.records import TurnRecord, inflate_value
from proxy.store.turns import DELETED, DONE, status_of

TICK_SECONDS = 0.5


class Janitor:
    """Looks at the rows that are due. Every worker has one, and any may do any of the work."""

    def __init__(self, backend: Backend, catalog: Catalog, settings: LiveSettings) -> None:
        self._settings = settings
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
            status = status_of(head)
            entry = await self._finished(entry, head) if status == DONE else replace(entry, status=status)
        elif not entry.status:  # A conversation, or its items.
            entry = replace(entry, is_pooled=POOLED in head.uses.split())
        elif entry.log_size and entry.log_expires <= now_ms():
            entry = replace(entry, size=entry.size - entry.log_size, log_size=0)
        due = next_look(min(head.expires, entry.log_expires) if entry.log_size else head.expires, entry.status)
        soon = now_ms() + int(TICK_SECONDS * 1000)  # By the store's clock the row may have a moment left.
        return replace(entry, due=max(due, soon))

    async def _finished(self, entry: Entry, head: Head) -> Entry:
        """The entry of a background turn that has ended."""
        with Holding() as held:
            row = await read_row(self._backend, entry.partition, entry.key, held, with_input=False)
            if not (row and row.data):
                return entry
            status = (await inflate_value(row.data, TurnRecord, held)).response["status"]
        expires = log_expiry(self._settings.current.for_tenant(entry.team))
        size = head.size + ENTRY_OVERHEAD + row.number
        return replace(entry, status=status, size=size, log_size=row.number, log_expires=expires)
