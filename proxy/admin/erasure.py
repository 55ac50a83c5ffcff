"""Erases all that is stored of a tenant or of one of its users.

Each record goes before the entry that finds it, so an erasure that is cut off can be repeated.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress

from msgspec import DecodeError, Struct
from msgspec.structs import replace
from zstandard import ZstdError

from proxy.admin.item_writes import read_pieces, read_writes
from proxy.admin.listing import id_of
from proxy.admin.subject import Subject
from proxy.bounds.holding import Holding
from proxy.store.backend import StoreError
from proxy.store.catalog import Entry, EntryKind, Reminder
from proxy.store.turns import Address
from proxy.store.usage import erase_usage
from proxy.turn.approvals import erase_results, erase_results_in
from proxy.turn.resources import TurnResources
from proxy.wire.codec import decode
from proxy.wire.errors import ApiError


class Erased(Struct):
    """How much has gone."""

    responses: int = 0
    event_logs: int = 0
    conversations: int = 0
    conversation_items: int = 0
    shared_conversations: int = 0
    """Those that stay for their other users, without the subject's items."""
    usage_rows: int = 0


class Erasure:
    """One erasure. `erased` counts as it goes."""

    def __init__(self, resources: TurnResources, subject: Subject) -> None:
        self.erased = Erased()
        self._resources = resources
        self._store = resources.store
        self._subject = subject

    async def run(self) -> None:
        await self._for_each("r", self._erase_response)  # First, since a running turn would add to its conversation.
        await self._for_each("c", self._erase_conversation)
        await self._for_each("i", self._erase_items)
        if self._subject.user is not None:
            await self._for_each("c", self._leave_conversation)
        self.erased.usage_rows = await erase_usage(self._store.backend, self._subject.tenant, self._subject.user)

    async def _for_each(self, kind: EntryKind, erase: Callable[[Entry], Awaitable[None]]) -> None:
        """Erases a page of entries at once, so that they share the store's round trips and syncs."""
        async for entries in self._subject.entries(self._store.catalog, kind):
            outcomes = await asyncio.gather(*map(erase, entries), return_exceptions=True)
            for entry, failure in zip(entries, outcomes, strict=True):
                if isinstance(failure, ApiError) and not isinstance(failure, StoreError):
                    failure.drop_frames()
                    await erase(entry)  # Alone, it may find the memory that it did not among the others.
                elif failure:
                    raise failure

    async def _erase_response(self, entry: Entry) -> None:
        address = Address.of_row(entry.partition, entry.key)
        with suppress(DecodeError, ZstdError):  # A damaged record can still be deleted.
            await self._erase_results(entry)
        has_events = bool(await self._store.backend.read_log(entry.partition, address.log, 0, 1))
        if await self._store.turns.delete(address):
            self.erased.responses += 1
            self.erased.event_logs += has_events
        # A deletion leaves the entry to the janitor if the store fails, and that has the user's name.
        if await self._store.catalog.get([(entry.partition, entry.key)]) != [None]:
            await self._remove(entry)

    async def _erase_conversation(self, entry: Entry) -> None:
        """Deletes a conversation, unless others have taken part."""
        if await self._store.catalog.present([entry]):
            tenant = Address.of_row(entry.partition, entry.key).tenant
            head = await self._store.conversations.get(tenant, id_of(entry))
            with Holding() as held:
                writes = await read_writes(self._store, entry.partition, head.newest, held)
                if not writes.are_all_of(self._subject, head.entry or entry):
                    return
                await erase_results_in(self._resources, entry.partition, head.newest, ancestors=True)
                await self._store.conversations.delete(head)
                self.erased.conversations += 1
                self.erased.conversation_items += sum(write.items for write in writes.all)
        await self._remove(entry)

    async def _erase_items(self, entry: Entry) -> None:
        count = await self._erase_results(entry)
        await self._store.conversations.empty_row(entry.partition, entry.key)
        self.erased.conversation_items += count

    async def _leave_conversation(self, entry: Entry) -> None:
        def without_user(entry: Entry) -> Entry:
            return replace(entry, users=tuple(name for name in entry.users if not self._subject.is_user(name)))

        if await self._store.catalog.change(entry.partition, entry.key, without_user):
            self.erased.shared_conversations += 1

    async def _erase_results(self, entry: Entry) -> int:
        """Erases the recorded results of the approvals in a turn or a write. Returns how many items that has."""
        tenant, count = Address.of_row(entry.partition, entry.key).tenant, 0
        async with aclosing(read_pieces(self._store.backend, entry.partition, entry.key)) as pieces:
            async for piece in pieces:
                approvals = filter(self._resources.registry.may_hold_approvals, map(bytes, piece.items))
                await erase_results(self._resources, tenant, map(decode, approvals))
                count += sum(1 for _ in piece.present())
        return count

    async def _remove(self, entry: Entry) -> None:
        await self._store.catalog.remove(Reminder.of(entry.partition, [entry.key]))
