"""All that is stored of a tenant or of one of its users, a record at a time."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing

from msgspec import Raw
from msgspec.structs import asdict

from proxy.admin.item_writes import read_pieces, read_writes
from proxy.admin.listing import id_of
from proxy.admin.subject import Subject
from proxy.bounds.holding import Holding
from proxy.bounds.memory import current_reservation
from proxy.history.listing import as_listed, own_id
from proxy.store.catalog import Entry
from proxy.store.item_rows import RowItems
from proxy.store.reading import read_rows
from proxy.store.records import inflate_value
from proxy.store.store import Store
from proxy.store.turns import Address
from proxy.store.usage import read_usage
from proxy.wire.codec import Json, decode
from proxy.wire.items import fill_type

type Emit = Callable[[Json], Awaitable[None]]

_NAME_SIZE = 160
_COPIES_OF_AN_ITEM = 4


class Export:
    """One export. It holds a page of rows at a time, and the name of each conversation that it has done."""

    def __init__(self, store: Store, subject: Subject, emit: Emit) -> None:
        self._store = store
        self._subject = subject
        self._emit = emit

    async def run(self) -> None:
        catalog, subject = self._store.catalog, self._subject
        async for entries in subject.entries(catalog, "r"):
            await self._responses(entries)
        with Holding() as held:
            done: set[str] = set()
            async for entries in subject.entries(catalog, "c"):
                for entry in entries:
                    if await self._conversation(entry):
                        await held.grow(_NAME_SIZE)
                        done.add(entry.partition)
            async for entries in subject.entries(catalog, "i"):
                for entry in entries:
                    if entry.partition not in done:
                        await self._stray_items(entry)
        async for usage in read_usage(self._store.backend, tenant=subject.tenant, user=subject.user):
            await self._emit({"object": "usage"} | asdict(usage))

    def _record(self, kind: str, record_id: str, user: str | None) -> Json:
        return {"object": kind, "id": record_id, "tenant": self._subject.tenant, "user": self._subject.user or user}

    async def _responses(self, entries: list[Entry]) -> None:
        by_place = {(entry.partition, entry.key): entry for entry in entries}
        async with aclosing(read_rows(self._store.backend, list(by_place))) as rows:
            async for partition, key, row in rows:
                entry = by_place[partition, key]
                user = next(iter(entry.users), None)
                with current_reservation().sibling():  # A turn stays reserved for as long as its reservation lasts.
                    if (turn := await self._store.turns.open(partition, row)) is None:
                        continue
                    content = {"input": Raw(turn.input), "response": turn.response}
                    await self._emit(self._record("response", id_of(entry), user) | content)
                    if turn.response["background"]:
                        await self._events(entry, user)
                    del turn, content

    async def _events(self, entry: Entry, user: str | None) -> None:
        record, start = self._record("response.event", id_of(entry), user), 0
        while chunks := await self._store.jobs.read_log(Address.of_row(entry.partition, entry.key), start):
            with Holding() as held:
                await held.grow(_COPIES_OF_AN_ITEM * sum(len(chunk.frames) for chunk in chunks))
                for chunk in chunks:
                    for event in chunk.starting_at(start).events():
                        await self._emit(record | {"event": event.fields()})
                    start = chunk.end

    async def _conversation(self, entry: Entry) -> bool:
        """Exports a conversation, with the subject's items from the oldest on. Returns whether it found them all."""
        partition, subject = entry.partition, self._subject
        with Holding() as held:
            (head,) = await self._store.backend.read([(partition, entry.key)])
            if head is None:
                return False
            fields = await inflate_value(head.data, Json, held)
            await self._emit(self._record("conversation", id_of(entry), None) | {"conversation": fields})
            writes = await read_writes(self._store, partition, head.state, held)
            if not writes.is_whole:
                return False
            has_all = writes.are_all_of(subject, entry)
            users = {
                (partition, key): write.user
                for write in reversed(writes.all)
                if write.items and (has_all or subject.is_user(write.user or ""))
                for key in reversed(write.pieces)
            }
            async with aclosing(read_rows(self._store.backend, list(users))) as rows:
                async for _, key, row in rows:
                    with Holding() as reading:
                        items = await RowItems.read(row, reading)
                        await self._items(partition, key, items, users[partition, key], id_of(entry))
        return True

    async def _stray_items(self, entry: Entry) -> None:
        """Exports a write that no conversation has led to."""
        async with aclosing(read_pieces(self._store.backend, entry.partition, entry.key)) as pieces:
            async for items in pieces:
                await self._items(entry.partition, entry.key, items, next(iter(entry.users), None), None)

    async def _items(
        self, partition: str, key: str, items: RowItems, user: str | None, conversation_id: str | None
    ) -> None:
        for position, stored in items.present():
            with Holding() as held:
                await held.grow(_COPIES_OF_AN_ITEM * len(stored))
                item = decode(stored)
                item = as_listed(item, own_id(partition, key, position, fill_type(item)))
                content = {"conversation_id": conversation_id, "item": item}
                await self._emit(self._record("conversation.item", item["id"], user) | content)
