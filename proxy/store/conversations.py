"""The rules for conversations: a chain of rows of items, and a head that names the newest."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from msgspec import Raw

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
    Transaction,
    Write,
)
from proxy.store.item_rows import DELETED_ITEM, PIECE_ITEMS, RowItems, piece_key
from proxy.store.reading import Walk, read_row
from proxy.store.records import ItemsRecord, expiry, pack_value, unpack_value
from proxy.store.turns import DELETED, DONE, Address, NewTurn, Turns, new_state, new_version
from proxy.wire.codec import Json, decode, encode
from proxy.wire.errors import not_found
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


class Conversations:
    """Stores, reads and deletes conversations and their items."""

    def __init__(self, backend: Backend, settings: LiveSettings, turns: Turns) -> None:
        self._backend = backend
        self._settings = settings
        self._turns = turns
        self._deleting = KeyedLock()

    def _expiry(self) -> int:
        return expiry(self._settings.current.conversation_retention or _UNTIL_DELETED)

    async def create(self, tenant: str, metadata: Json, items: bytes | None) -> Json:
        locator = new_locator()
        address, expires = Address.of(tenant, locator), self._expiry()
        fields = {
            "id": locator.id("conv"),
            "object": "conversation",
            "created_at": int(time.time()),
            "metadata": metadata,
        }
        key = address.conversation
        writes: list[Write] = [Put(key, address.items if items else "", data=await pack_value(fields))]
        if items:
            writes += [
                Put(address.items, DONE, data=await pack_value(ItemsRecord(Raw(items)))),
                Renew(address.items, expires),
            ]
        writes.append(Renew(key, expires))
        if items:
            writes.append(Increment(key, ItemsRecord(Raw(items)).size))
        await self._backend.apply(address.partition, Transaction(writes, [Guard(key, None)]))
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
            (row,) = await self._backend.read([(partition, key)])
            if row:
                return Conversation(partition, key, row.state, unpack_value(row.data, Json), row.number)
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

    async def append(
        self,
        conversation: Conversation,
        address: Address,
        items: ItemsRecord,
        commit: Callable[[Transaction], Awaitable[bool]],
        measure: Measure | None = None,
    ) -> None:
        """Adds a row of items. `commit` applies the transaction, with any of its own, or returns False to try again.

        With `measure` the row is held to the limit on a history. It is called only when the row may be too much.
        """
        key, expires = address.items, self._expiry()

        async def attempt(head: Conversation) -> bool:
            data = await pack_value(items if head.newest == conversation.newest else _without_compaction(items))
            writes = [Put(key, DONE, head.newest, data=data), SetState(head.key, key)]
            writes += [Renew(name, expires) for name in (key, head.key, VERSION)]
            is_known = bool(head.size or not head.newest)
            if measure and not (is_known and head.size + items.size <= self._settings.current.max_history):
                writes.append(Increment(head.key, await measure(head) - head.size))
            elif is_known:
                writes.append(Increment(head.key, items.size))
            return await commit(Transaction(writes, [Guard(head.key, head.newest), Guard(key, None)]))

        await self._retrying(conversation, attempt)

    async def add_items(
        self, conversation: Conversation, address: Address, items: ItemsRecord, measure: Measure | None = None
    ) -> None:
        async def commit(transaction: Transaction) -> bool:
            applied = await self._backend.apply(address.partition, transaction)
            return applied or await self._backend.sizes([(address.partition, address.items)]) != [0]

        await self.append(conversation, address, items, commit, measure)

    async def add_turn(self, conversation: Conversation, turn: NewTurn) -> None:
        async def commit(transaction: Transaction) -> bool:
            return await self._turns.add(turn, also=transaction) is not None

        await self.append(conversation, turn.address, items_of(turn), commit)

    async def delete_item(self, conversation: Conversation, key: str, position: int) -> None:
        """Deletes one item. A null takes its place, since its neighbours' ids count positions."""

        async def attempt(head: Conversation) -> bool:
            with Holding() as held:
                transaction = await self._item_deletion(head, key, position, held)
                return transaction is None or await self._backend.apply(head.partition, transaction)

        async with self._deleting[conversation.partition]:  # They would only undo one another's attempts.
            await self._retrying(conversation, attempt)

    async def _item_deletion(self, head: Conversation, key: str, position: int, held: Holding) -> Transaction | None:
        """The transaction that deletes an item, or None if that is gone already."""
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
        await held.grow(2 * items.size)
        writes: list[Write] = []
        if b'"compaction"' in bytes(items.items[index]):  # What it replaced counts again.
            writes.append(Increment(head.key, _UNKNOWN_SIZE))
        items.items[index] = DELETED_ITEM
        items = items._replace(tokens=0)  # What the engine counted is no longer so.
        parent, start, expires = row.parent, 0, self._version_expiry()
        while items.is_large and start + PIECE_ITEMS < len(items.items):
            piece, data = piece_key(key, start), await pack_value(items.record(start, start + PIECE_ITEMS))
            writes += [Put(piece, DONE, parent, data=data), Renew(piece, expires)]
            parent, start = piece, start + PIECE_ITEMS
        writes.append(Put(holder, new_state(DONE), parent, data=await pack_value(items.record(start))))
        log = [*_deletion_log(version), (version.state if version else "", key, position)][-_LOGGED_DELETIONS:]
        writes += new_version(expires, await pack_value(log))
        guards = [Guard(head.key, ANY), Guard(holder, row.state), Guard(VERSION, version.state if version else None)]
        return Transaction(writes, guards, even_when_full=True)

    async def deleted_between(self, partition: str, old: str, new: str) -> list[tuple[str, int]] | None:
        """The row and position of each item that was deleted between two versions, or None if that is not known."""
        (version,) = await self._backend.read([(partition, VERSION)])
        log = _deletion_log(version)
        versions = [*(before for before, _, _ in log), version.state if version else ""]
        if old not in versions or new not in versions:
            return None
        return [(key, position) for _, key, position in log[versions.index(old) : versions.index(new)]]

    async def empty_row(self, conversation: Conversation, key: str) -> None:
        """Deletes all the items of one write, if it was made."""
        while row := (await self._backend.read([(conversation.partition, key)]))[0]:
            if row.state == DELETED:
                return
            data = await pack_value(ItemsRecord(Raw(b"[null]")))
            writes = [Put(key, new_state(DONE), row.parent, data=data), *new_version(self._version_expiry())]
            transaction = Transaction(writes, [Guard(key, row.state)], even_when_full=True)
            if await self._backend.apply(conversation.partition, transaction):
                return

    def _version_expiry(self) -> int:
        return max(self._expiry(), self._turns.expiry())

    async def delete(self, conversation: Conversation) -> None:
        """Deletes a conversation. Its responses go on without its items, which leave tombstones for as long."""
        expires = self._turns.expiry()

        async def attempt(head: Conversation) -> bool:
            # The version row was to live as long as the conversation. It is made anew, with the tombstones' expiry.
            writes: list[Write] = [Delete(head.key), Delete(VERSION)]
            guards, parents = [Guard(head.key, head.newest)], []
            with Holding() as held:
                with Walk(self._backend, head.partition, head.newest) as walk:
                    async for key, row in walk:
                        await held.grow(_TOMBSTONE_SIZE)
                        parents.append((key, row.parent))
                for key, parent in reversed(parents):
                    writes += [Delete(key), Put(key, DELETED, parent), Renew(key, expires)]
                writes += new_version(expires)
                if parents:  # The deletion of an item may have cut a row into pieces that the walk did not see.
                    guards.append(Guard(VERSION, walk.version or None))
                applied = await self._backend.apply(head.partition, Transaction(writes, guards, even_when_full=True))
            return applied or await self._backend.read([(head.partition, head.key)]) == [None]

        await self._retrying(conversation, attempt)


def _deletion_log(version: Row | None) -> _DeletionLog:
    return unpack_value(version.data, list[tuple[str, str, int]]) if version and version.data else []


def _without_compaction(items: ItemsRecord) -> ItemsRecord:
    """The items without any summary, for a turn that another overtook: it would replace items it never saw."""
    return ItemsRecord(
        items.input, Raw(encode([item for item in decode(items.output) if item["type"] != "compaction"]))
    )


def items_of(turn: NewTurn) -> ItemsRecord:
    """What a turn adds to its conversation."""
    return turn.joins or ItemsRecord(Raw(turn.input), turn.response["output"], turn.tokens)
