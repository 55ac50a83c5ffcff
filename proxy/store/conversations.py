"""The rules for conversations: a chain of rows of items, and a head that names the newest."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from proxy.bounds.holding import Holding
from proxy.bounds.keyed_lock import KeyedLock
from proxy.settings import DAY, LiveSettings
from proxy.store.backend import (
    ANY,
    VERSION,
    Backend,
    Delete,
    Guard,
    Increment,
    Put,
    Renew,
    Row,
    SetState,
    StoreError,
    Transaction,
    Write,
    now_ms,
)
from proxy.store.catalog import Catalog, Entry, Owner, Reminder, adding, entry_in, shard_of
from proxy.store.item_rows import DELETED_ITEM, PIECE_ITEMS, RowItems, piece_key, whole_key
from proxy.store.pool import POOLED, Deposit
from proxy.store.reading import Walk, read_row
from proxy.store.records import ItemsRecord, expiry, pack_record, pack_value, unpack_value
from proxy.store.turns import DELETED, DONE, Address, NewTurn, Turns, new_state, new_version
from proxy.wire.codec import Json, decode, encode
from proxy.wire.errors import ApiError, not_found
from proxy.wire.ids import locate, new_locator

_UNTIL_DELETED = 36500 * DAY
_LOGGED_DELETIONS = 48
_UNKNOWN_SIZE = 2**40
_TOMBSTONE_SIZE = 1024

type _DeletionLog = list[tuple[str, str, int]]
"""The data of a version row: for each of the latest deletions of an item, the version before, its row and position."""

type Measure = Callable[["Conversation"], Awaitable[int]]
"""Gives the size that a conversation will have after a write, or raises if that is too large."""


class Conversation(NamedTuple):
    """A conversation's head row as it was read. `fields` is the object that the API returns."""

    partition: str
    key: str
    newest: str
    """The key of the last row of items, or nothing."""
    fields: Json
    size: int = 0
    """At least the bytes of its items in force, since a compaction or a deletion does not lower it. 0 if not known."""
    entry: Entry | None = None


class Conversations:
    """Stores, reads and deletes conversations and their items."""

    def __init__(self, backend: Backend, settings: LiveSettings, turns: Turns, catalog: Catalog) -> None:
        self._catalog = catalog
        self._backend = backend
        self._settings = settings
        self._turns = turns
        self._deleting = KeyedLock()

    def _expiry(self, team: str) -> int:
        return expiry(self._settings.current.for_tenant(team).conversation_retention or _UNTIL_DELETED)

    async def create(self, tenant: str, owner: Owner, metadata: Json, items: bytes | None) -> Json:
        locator = new_locator()
        address, expires = Address.of(tenant, locator), self._expiry(owner.team)
        now = time.time()
        fields = {
            "id": locator.id("conv"),
            "object": "conversation",
            "created_at": int(now),
            "metadata": metadata,
        }
        key, data = address.conversation, await pack_value(fields)
        writes = [Put(key, address.items if items else "", data=data), Renew(key, expires)]
        entry = Entry.new(address.partition, key, owner, len(data), expires, created=now)
        transaction = Transaction(writes, [Guard(key, None)], first=[adding(entry)])
        if items:
            record = ItemsRecord(Raw(items))
            transaction += await _storing(address, owner, record, "", expires) + Transaction(
                [Increment(key, record.size)]
            )
        await self._backend.apply(address.partition, transaction)
        return fields

    async def get(self, tenant: str, conversation_id: str) -> Conversation:
        """A conversation as the primary has it that outlasts any failover now under way."""
        head = await self._read_head(tenant, conversation_id)
        if await self._backend.is_settled(head.partition, head.key, head.newest):
            return head
        # The check has waited for the replicas, so once more is enough. A loop could starve behind busy writers.
        return await self._read_head(tenant, conversation_id)

    async def _read_head(self, tenant: str, conversation_id: str) -> Conversation:
        if locator := locate(conversation_id, "conv"):
            address = Address.of(tenant, locator)
            partition, key = address.partition, address.conversation
            row, listed = await self._backend.read([(partition, key), (shard_of(partition), key)])
            if row:
                return Conversation(
                    partition, key, row.state, unpack_value(row.data, Json), row.number, entry_in(listed)
                )
        raise not_found("conversation", conversation_id)

    async def _retrying(self, conversation: Conversation, attempt: Callable[[Conversation], Awaitable[bool]]) -> None:
        """Repeats `attempt`, on a fresh head each time, until its guard holds. So writers never interleave."""
        pause = 0.0
        while not await attempt(conversation):
            await asyncio.sleep(random.uniform(0, pause))
            pause = min(2 * pause + 0.002, 0.1)
            conversation = await self._read_head(
                Address.of_row(conversation.partition, conversation.key).tenant, conversation.fields["id"]
            )

    async def set_metadata(self, conversation: Conversation, metadata: Json) -> Json:
        fields = conversation.fields | {"metadata": metadata}
        data = await pack_value(fields)

        async def attempt(head: Conversation) -> bool:
            write = Put(head.key, head.newest, data=data)
            return await self._backend.apply(head.partition, Transaction([write], [Guard(head.key, head.newest)]))

        await self._retrying(conversation, attempt)
        return fields

    async def _append(
        self,
        conversation: Conversation,
        address: Address,
        owner: Owner,
        items: ItemsRecord,
        commit: Callable[[Transaction], Awaitable[bool]],
        measure: Measure | None = None,
    ) -> None:
        """Adds a row of items. `commit` applies the transaction, with any of its own, or returns False to try again.

        With `measure` the row is held to the limit on a history. It is called only when the row may be too much.
        """
        key, expires = address.items, self._expiry(owner.team)

        async def attempt(head: Conversation) -> bool:
            record = items if head.newest == conversation.newest else _without_compaction(items)
            row = await _storing(address, owner, record, head.newest, expires)
            writes = [SetState(head.key, key), Renew(head.key, expires), Renew(VERSION, expires)]
            is_known = bool(head.size or not head.newest)
            if measure and not (is_known and head.size + items.size <= self._settings.current.max_history):
                writes.append(Increment(head.key, await measure(head) - head.size))
            elif is_known:
                writes.append(Increment(head.key, items.size))
            return await commit(row + Transaction(writes, [Guard(head.key, head.newest), Guard(key, None)]))

        try:
            await self._retrying(conversation, attempt)
        except ApiError as error:
            if not isinstance(error, StoreError):
                await self._catalog.look_again(address.partition, [key, address.response])
            raise

    async def add_items(
        self,
        conversation: Conversation,
        address: Address,
        owner: Owner,
        items: ItemsRecord,
        measure: Measure | None = None,
    ) -> None:
        async def commit(transaction: Transaction) -> bool:
            applied = await self._backend.apply(address.partition, transaction)
            return applied or await self._backend.sizes([(address.partition, address.items)]) != [0]

        await self._note_participant(conversation, owner)
        await self._append(conversation, address, owner, items, commit, measure)

    async def add_turn(self, conversation: Conversation, turn: NewTurn) -> None:
        async def commit(transaction: Transaction) -> bool:
            return await self._turns.add(turn, also=transaction)

        await self.join(conversation, turn, commit)

    async def join(
        self, conversation: Conversation, turn: NewTurn, commit: Callable[[Transaction], Awaitable[bool]]
    ) -> None:
        """Adds a turn's items. `commit` applies the transaction with the turn's own, or returns False to try again."""
        items = turn.joins or ItemsRecord(Raw(turn.input), turn.response["output"], turn.tokens)
        await self._note_participant(conversation, turn.owner, turn.response["model"])
        await self._append(conversation, turn.address, turn.owner, items, commit)

    async def _note_participant(self, conversation: Conversation, owner: Owner, model: str = "") -> None:
        """Lists a conversation under a user and a model that it has not had before."""
        noted = partial(Entry.with_participant, user=owner.user, model=model)
        partition, key, known = conversation.partition, conversation.key, conversation.entry
        if not (known and noted(known) == known) and not await self._catalog.change(partition, key, noted):
            # It is from before there was a catalog, and has yet to be indexed.
            size, created = len(encode(conversation.fields)), conversation.fields["created_at"]
            step = adding(Entry.new(partition, key, owner, size, now_ms(), created=created, model=model))
            await self._backend.apply(partition, Transaction(guards=[Guard(key, ANY)], first=[step]))

    async def delete_item(self, conversation: Conversation, key: str, position: int) -> None:
        """Deletes one item. A null takes its place, since its neighbours' ids count positions."""

        async def attempt(head: Conversation) -> bool:
            with Holding() as held:
                if (deletion := await self._item_deletion(head, key, position, held)) is None:
                    return True
                transaction, growth = deletion
                if not await self._backend.apply(head.partition, transaction):
                    return False
            # The row was written whole, so it no longer needs what it had in the pool.
            with suppress(StoreError):
                await self._catalog.change(
                    head.partition, key, lambda entry: replace(entry, size=max(entry.size + growth, 1), is_pooled=False)
                )
            return True

        async with self._deleting[conversation.partition]:  # They would only undo one another's attempts.
            await self._retrying(conversation, attempt)

    async def _item_deletion(
        self, head: Conversation, key: str, position: int, held: Holding
    ) -> tuple[Transaction, int] | None:
        """The transaction that deletes an item, and the bytes by which its row grows. None if it is gone already."""
        (version,) = await self._backend.read([(head.partition, VERSION)])
        holder = key
        while True:
            if (row := await read_row(self._backend, head.partition, holder, held)) is None:
                return None
            if position >= (items := await RowItems.read(row, held)).first:
                break
            holder = piece_key(key, position)
        if (index := position - items.first) >= len(items.items) or items.items[index] == DELETED_ITEM:
            return None
        if (stored := (await self._backend.heads([(head.partition, holder)]))[0]) is None:
            return None
        await held.grow(2 * items.size)
        writes: list[Write] = []
        if b'"compaction"' in bytes(items.items[index]):  # What it replaced counts again.
            writes.append(Increment(head.key, _UNKNOWN_SIZE))
        items.items[index] = DELETED_ITEM
        items = items._replace(tokens=0)  # What the engine counted is no longer so.
        parent, start = row.parent, 0
        while items.is_large and start + PIECE_ITEMS < len(items.items):
            piece, data = piece_key(key, start), await pack_value(items.record(start, start + PIECE_ITEMS))
            writes += [Put(piece, DONE, parent, data=data), Renew(piece, stored.expires)]
            parent, start = piece, start + PIECE_ITEMS
        writes.append(Put(holder, new_state(DONE), parent, data=await pack_value(items.record(start))))
        growth = sum(len(write.data) for write in writes if isinstance(write, Put)) - stored.size
        log = [*_deletion_log(version), (version.state if version else "", key, position)][-_LOGGED_DELETIONS:]
        writes += new_version(self._version_expiry(), await pack_value(log))
        guards = [Guard(head.key, ANY), Guard(holder, row.state), Guard(VERSION, version.state if version else None)]
        first = [Reminder.of(head.partition, [key]).step] if POOLED in row.uses.split() else []
        return Transaction(writes, guards, even_when_full=True, first=first), growth

    async def deleted_between(self, partition: str, old: str, new: str) -> list[tuple[str, int]] | None:
        """The row and position of each item that was deleted between two versions, or None if that is not known."""
        (version,) = await self._backend.read([(partition, VERSION)])
        log = _deletion_log(version)
        versions = [*(before for before, _, _ in log), version.state if version else ""]
        if old not in versions or new not in versions:
            return None
        return [(key, position) for _, key, position in log[versions.index(old) : versions.index(new)]]

    async def empty_row(self, partition: str, key: str) -> None:
        """Deletes all the items of one write, if it was made."""
        reminder, data = Reminder.of(partition, [key]), await pack_value(ItemsRecord(Raw(b"[null]")))
        while True:
            rows: list[tuple[str, Row]] = []
            name = key
            while whole_key(name) == key:
                with Holding() as held:
                    if not (row := await read_row(self._backend, partition, name, held, with_input=False)):
                        break
                rows.append((name, replace(row, data=b"")))
                name = row.parent
            if not rows or rows[0][1].state == DELETED:
                break
            writes = [Put(key, new_state(DONE), rows[-1][1].parent, data=data), *(Delete(name) for name, _ in rows[1:])]
            writes += new_version(self._version_expiry())
            guards = [Guard(name, row.state) for name, row in rows]
            transaction = Transaction(writes, guards, even_when_full=True, first=[reminder.step])
            if await self._backend.apply(partition, transaction):
                break
        await self._catalog.remove(reminder)

    def _version_expiry(self) -> int:
        """When all that is in a conversation's tree now will have expired, whichever team it is of."""
        longest = max(
            settings.conversation_retention or _UNTIL_DELETED for settings in self._settings.current.variants()
        )
        return max(expiry(longest), self._turns.last_expiry())

    async def delete(self, conversation: Conversation) -> None:
        """Deletes a conversation. Its responses go on without its items, which leave tombstones for as long."""
        expires = self._turns.last_expiry()

        async def attempt(head: Conversation) -> bool:
            # The version row was to live as long as the conversation. It is made anew, with the tombstones' expiry.
            writes: list[Write] = [Delete(head.key), Delete(VERSION)]
            guards, parents = [Guard(head.key, head.newest)], []
            with Holding() as held:
                with Walk(self._backend, head.partition, head.newest, with_input=False) as walk:
                    async for key, row in walk:
                        await held.grow(_TOMBSTONE_SIZE)
                        parents.append((key, row.parent))
                for key, parent in reversed(parents):
                    writes += [Delete(key), Put(key, DELETED, parent), Renew(key, expires)]
                writes += new_version(expires)
                if parents:  # The deletion of an item may have cut a row into pieces that the walk did not see.
                    guards.append(Guard(VERSION, walk.version or None))
                reminder = Reminder.of(head.partition, {head.key, *(whole_key(key) for key, _ in parents)})
                transaction = Transaction(writes, guards, even_when_full=True, first=[reminder.step])
                applied = await self._backend.apply(head.partition, transaction)
            if not applied and await self._backend.read([(head.partition, head.key)]) != [None]:
                return False
            with suppress(StoreError):  # The janitor does it when the reminder is due.
                await self._catalog.remove(reminder)
            return True

        await self._retrying(conversation, attempt)


def _deletion_log(version: Row | None) -> _DeletionLog:
    return unpack_value(version.data, list[tuple[str, str, int]]) if version and version.data else []


def _without_compaction(items: ItemsRecord) -> ItemsRecord:
    """The items without any summary, for a turn that another overtook: it would replace items it never saw."""
    return ItemsRecord(
        items.input, Raw(encode([item for item in decode(items.output) if item["type"] != "compaction"]))
    )


async def _storing(address: Address, owner: Owner, items: ItemsRecord, parent: str, expires: int) -> Transaction:
    """The transaction that writes a row of items, with its entry in the catalog and its media in the pool."""
    key, deposit = address.items, Deposit(owner.team, address.tenant)
    data = await pack_record(items, await deposit.add_items(bytes(items.input)), pool := deposit.pool)
    entry = Entry.new(address.partition, key, owner, len(data), expires, is_pooled=bool(pool))
    writes = [Put(key, DONE, parent, POOLED if pool else "", data), Renew(key, expires)]
    return Transaction(writes, first=[adding(entry), *await deposit.steps(key)])
