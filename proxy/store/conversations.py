"""The rules for conversations: a chain of rows of items, and a head that names the newest."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from msgspec import Raw

from proxy.settings import DAY, LiveSettings
from proxy.store.backend import (
    VERSION,
    Backend,
    Delete,
    Guard,
    Put,
    Renew,
    SetState,
    Transaction,
    Write,
)
from proxy.store.records import ItemsRecord, expiry, pack_value, unpack_value
from proxy.store.turns import DELETED, DONE, Address, NewTurn, Turns, new_state, new_version, status_of
from proxy.wire.codec import Json, decode, encode, split_array
from proxy.wire.errors import not_found
from proxy.wire.ids import locate, new_locator

_UNTIL_DELETED = 36500 * DAY


class Conversation(NamedTuple):
    """A conversation's head row as it was read. `fields` is the object that the API returns."""

    partition: str
    key: str
    newest: str
    """The key of the last row of items, or nothing."""
    fields: Json


class Conversations:
    """Stores, reads and deletes conversations and their items."""

    def __init__(self, backend: Backend, settings: LiveSettings, turns: Turns) -> None:
        self._backend = backend
        self._settings = settings
        self._turns = turns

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
        await self._backend.apply(address.partition, Transaction([*writes, Renew(key, expires)], [Guard(key, None)]))
        return fields

    async def get(self, tenant: str, conversation_id: str) -> Conversation:
        if locator := locate(conversation_id, "conv"):
            address = Address.of(tenant, locator)
            partition, key = address.partition, address.conversation
            (row,) = await self._backend.read([(partition, key)])
            if row:
                return Conversation(partition, key, row.state, unpack_value(row.data, Json))
        raise not_found("conversation", conversation_id)

    async def _retrying(self, conversation: Conversation, attempt: Callable[[Conversation], Awaitable[bool]]) -> None:
        """Repeats `attempt`, on a fresh head each time, until its guard holds. So writers never interleave."""
        pause = 0.0
        while not await attempt(conversation):
            await asyncio.sleep(random.uniform(0, pause))
            pause = min(2 * pause + 0.002, 0.1)
            conversation = await self.get(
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
    ) -> None:
        """Adds a row of items. `commit` applies the transaction, with any of its own, or returns False to try again."""
        key, expires = address.items, self._expiry()

        async def attempt(head: Conversation) -> bool:
            data = await pack_value(items if head.newest == conversation.newest else _without_compaction(items))
            writes = [Put(key, DONE, head.newest, data=data), SetState(head.key, key)]
            writes += [Renew(name, expires) for name in (key, head.key, VERSION)]
            return await commit(Transaction(writes, [Guard(head.key, head.newest), Guard(key, None)]))

        await self._retrying(conversation, attempt)

    async def add_items(self, conversation: Conversation, address: Address, items: bytes) -> None:
        async def commit(transaction: Transaction) -> bool:
            applied = await self._backend.apply(address.partition, transaction)
            return applied or await self._backend.read([(address.partition, address.items)]) != [None]

        await self.append(conversation, address, ItemsRecord(Raw(items)), commit)

    async def add_turn(self, conversation: Conversation, turn: NewTurn) -> None:
        async def commit(transaction: Transaction) -> bool:
            return await self._turns.add(turn, also=transaction) is not None

        await self.append(conversation, turn.address, items_of(turn), commit)

    async def delete_item(self, conversation: Conversation, key: str, position: int) -> None:
        """Deletes one item. A null takes its place, since its neighbours' ids count positions."""
        while True:
            (row,) = await self._backend.read([(conversation.partition, key)])
            if row is None or status_of(row) == DELETED:
                return
            record = unpack_value(row.data, ItemsRecord)
            items = [*split_array(record.input), *split_array(record.output)]
            items[position] = Raw(b"null")
            data = await pack_value(ItemsRecord(Raw(encode(items))))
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
            for key, row in reversed((await self._backend.walk(head.partition, head.newest, ())).rows):
                writes += [Delete(key), Put(key, DELETED, row.parent), Renew(key, expires)]
            writes += new_version(expires)
            transaction = Transaction(writes, [Guard(head.key, head.newest)], even_when_full=True)
            applied = await self._backend.apply(head.partition, transaction)
            return applied or await self._backend.read([(head.partition, head.key)]) == [None]

        await self._retrying(conversation, attempt)


def _without_compaction(items: ItemsRecord) -> ItemsRecord:
    """The items without any summary, for a turn that another overtook: it would replace items it never saw."""
    return ItemsRecord(
        items.input, Raw(encode([item for item in decode(items.output) if item["type"] != "compaction"]))
    )


def items_of(turn: NewTurn) -> ItemsRecord:
    """What a turn adds to its conversation."""
    return ItemsRecord(Raw(turn.input), turn.response["output"], turn.tokens)
