"""The rules for background turns: one owner at a time, an event log, and a lease that names the worker that has it.

An unfinished turn's state holds its owner's token, and every write is guarded by that state. So whoever takes a turn
over (to cancel it, or because its worker was lost) shuts the previous owner out at once.

A lease is never renewed. It holds for as long as its worker is alive, which `Presence` tells. The lease of a turn that
is waiting for a slot, and that any worker could run, is held by `QUEUE`, from which the first with room takes it.
"""

from contextlib import suppress
from dataclasses import dataclass

from msgspec import Raw, Struct
from msgspec.structs import replace

from proxy.settings import LiveSettings, Settings
from proxy.store.backend import (
    NOBODY,
    Append,
    Backend,
    Delete,
    Guard,
    Increment,
    Publish,
    Put,
    Renew,
    SetState,
    Step,
    StoreError,
    Transaction,
    Write,
)
from proxy.store.catalog import Catalog, Owner, Reminder, user_named_in
from proxy.store.conversations import Conversation, Conversations
from proxy.store.presence import Presence
from proxy.store.records import expiry, pack, pack_value, unpack, unpack_value
from proxy.store.turns import (
    DELETED,
    DONE,
    Address,
    NewTurn,
    StoredTurn,
    Turns,
    new_state,
    status_of,
    token_of,
)
from proxy.wire.events import Event
from proxy.wire.sse import EventChunk

OUTAGE_SECONDS = 60
"""How long a running turn waits for the store to come back."""
ENTRIES_PER_READ = 8
_CATALOG_SECONDS = 0.2
"""How soon after a change of status the catalog is to learn of it."""
QUEUE = "0" * 11 + "1"
"""The holder of the leases that are on offer. To a release that has no such queue, it is a worker that was lost."""


class RestartRecord(Struct):
    """What another replica needs to run a turn again. Only a turn that needs no credentials has one."""

    tenant_name: str
    request: dict[str, Raw]
    """Without `input`, which is in the turn's record."""
    key_hints: list[bytes] = []
    """The first two bytes of the digest of each key that was presented: enough to see that it has been withdrawn."""


class ClaimLost(Exception):
    """The turn has another owner now, or is over."""


@dataclass(slots=True)
class Claim:
    """The right to write to an unfinished turn. `state` is the fencing token that each write is guarded by."""

    address: Address
    state: str
    owner: Owner
    uses: str = ""
    """The text in its own tree that a turn from before format 3 uses, and that its deletion has to erase."""
    logged: int = 0
    """The bytes of events in its log, roughly."""


def _status_reminder(address: Address) -> Step:
    return Reminder.of(address.partition, [address.response], _CATALOG_SECONDS).step


def log_expiry(settings: Settings) -> int:
    return expiry(min(settings.retention, settings.event_retention))


class Jobs:
    """Stores background turns: their records, event logs, owners and leases."""

    def __init__(
        self,
        backend: Backend,
        settings: LiveSettings,
        turns: Turns,
        conversations: Conversations,
        presence: Presence,
        catalog: Catalog,
    ) -> None:
        self.creating: set[Address] = set()
        """The turns that are being stored. Each may have its lease already."""
        self._backend = backend
        self._presence = presence
        self._settings = settings
        self._turns = turns
        self._catalog = catalog
        self._conversations = conversations

    async def create(self, turn: NewTurn, restart: RestartRecord | None, chunk: EventChunk) -> Claim:
        """Stores a queued turn with its first events."""
        claim, address = Claim(turn.address, new_state("queued"), turn.owner), turn.address
        writes = await self._appending(claim, chunk)
        if restart:
            writes += [
                Put(address.restart, data=await pack_value(restart)),
                Renew(address.restart, self._turns.expiry(turn.owner.team)),
            ]
        self.creating.add(address)
        try:
            async with self._presence.shown():
                # The lease comes first: a turn with none could stay unfinished for ever.
                await self._backend.set_lease(address.lease, self._presence.worker)
                await self._add(turn, claim, Transaction(writes))
        finally:
            self.creating.discard(address)
        return claim

    async def _add(self, turn: NewTurn, claim: Claim, also: Transaction) -> None:
        try:
            await self._turns.add(turn, claim.state, also)
        except StoreError as error:
            if error.code == "store_full" and not error.in_doubt:
                with suppress(StoreError):
                    await self.release(turn.address)
            raise

    async def _appending(self, claim: Claim, chunk: EventChunk) -> list[Write]:
        address, settings = claim.address, self._settings.current.for_tenant(claim.owner.team)
        data = await pack(b"%d\n%b" % (chunk.start, chunk.frames))
        claim.logged += len(data)
        return [Append(address.log, chunk.end, log_expiry(settings), data), Publish(address.log)]

    async def log(self, claim: Claim, chunk: EventChunk, status: str | None) -> None:
        """Adds events to a turn's log, and sets the turn's status if they change it."""
        address = claim.address
        state = f"{status} {token_of(claim.state)}" if status else claim.state
        writes = [SetState(address.response, state), *await self._appending(claim, chunk)]
        writes += [Renew(key, self._turns.expiry(claim.owner.team)) for key in (address.response, address.restart)]
        first = [_status_reminder(address)] if status else []
        # A write that seemed to fail may have landed, and moved the status on.
        for expected in dict.fromkeys((claim.state, state)):
            transaction = Transaction(writes, [Guard(address.response, expected)], first=first)
            if await self._backend.apply(address.partition, transaction):
                claim.state = state
                return
        raise ClaimLost

    async def owns(self, claim: Claim) -> bool:
        """Whether the claim still holds. If it does, the claim is brought up to the stored status."""
        (row,) = await self._backend.read([(claim.address.partition, claim.address.response)])
        if row and token_of(row.state) == token_of(claim.state):
            claim.state = row.state
            return True
        return False

    async def finish(
        self, claim: Claim, turn: NewTurn, chunk: EventChunk, conversation: Conversation | None = None
    ) -> None:
        """Ends a turn. Its record, its terminal event and its conversation's new items are one transaction."""
        address, turn, trusting = claim.address, replace(turn, owner=claim.owner), True
        writes = [Delete(address.restart), *await self._appending(claim, chunk)]
        writes.append(Increment(address.response, claim.logged))  # The janitor counts it towards the team's storage.

        async def commit(also: Transaction) -> bool:
            nonlocal trusting
            stored, _ = await self._turns.pack(turn, DONE, trusting=trusting, uses=claim.uses)
            own = Transaction(
                writes, [Guard(address.response, claim.state)], even_when_full=True, first=[_status_reminder(address)]
            )
            applied, trusting = await self._backend.apply(address.partition, also + stored + own), False
            if not applied and not await self.owns(claim):
                if await self._backend.sizes([(address.partition, address.response)]) == [0]:
                    await self._turns.discard_first_steps(turn)
                raise ClaimLost
            return applied

        async def join(also: Transaction) -> bool:
            if await commit(also):
                return True
            # The owner that a cancel has shut out adds its approved calls itself, and may have come first.
            has_joined = await self._backend.sizes([(address.partition, address.items)]) != [0]
            return has_joined and await commit(Transaction())

        if conversation:
            await self._conversations.join(conversation, turn, join)
        else:
            while not await commit(Transaction()):
                pass  # Still ours, but a write that seemed to fail had moved its status on. `owns` has caught up.

    async def take_over(self, address: Address) -> tuple[Claim, StoredTurn] | None:
        """Takes an unfinished turn from its owner. Returns None if the turn is over."""
        while (turn := await self._turns.get(address, with_input=True)) and status_of(turn.row) != DONE:
            claim = Claim(address, new_state(status_of(turn.row)), await self._owner_of(address, turn), turn.row.uses)
            writes = [SetState(address.response, claim.state), Publish(address.claim_topic)]
            transaction = Transaction(writes, [Guard(address.response, turn.row.state)], even_when_full=True)
            if await self._backend.apply(address.partition, transaction):
                return claim, turn
        return None

    async def _owner_of(self, address: Address, turn: StoredTurn) -> Owner:
        (entry,) = await self._catalog.get([(address.partition, address.response)])
        if entry:
            return Owner(entry.team, *entry.users)
        return self._catalog.presumed_owner(address.tenant, user_named_in(turn.response))

    async def restart_of(self, address: Address) -> RestartRecord | None:
        (row,) = await self._backend.read([(address.partition, address.restart)])
        return unpack_value(row.data, RestartRecord) if row else None

    async def is_running(self, address: Address) -> bool:
        (row,) = await self._backend.read([(address.partition, address.response)])
        return row is not None and status_of(row) not in (DONE, DELETED)

    async def read_log(self, address: Address, start: int) -> list[EventChunk]:
        """Some of the chunks that reach past `start`. After a repeated write, neighbours may overlap."""
        chunks = []
        for end, data in await self._backend.read_log(address.partition, address.log, start, ENTRIES_PER_READ):
            first, _, frames = unpack(data).partition(b"\n")
            chunks.append(EventChunk(int(first), end, frames))
        return chunks

    async def logged_events(self, claim: Claim) -> list[Event]:
        """Every event in the log of a turn that has been taken over, each once. They count towards `claim.logged`."""
        events: list[Event] = []
        start = 0
        while chunks := await self.read_log(claim.address, start):
            for chunk in chunks:
                claim.logged += len(chunk.frames)
                events += chunk.starting_at(start).events()
                start = chunk.end
        return events

    async def count_leases(self) -> dict[str, int]:
        """How many unfinished turns each worker has. Those of NOBODY are free to be taken."""
        return await self._backend.count_leases()

    async def leased_to(self, holder: str, limit: int) -> list[Address]:
        return [Address.of_lease(name) for name in await self._backend.list_leases(holder, limit)]

    async def take_lease(self, address: Address, holder: str | None) -> bool:
        """Takes a turn's lease for this worker, if `holder` still has it. None takes it only if there is none."""
        return await self._backend.set_lease(address.lease, self._presence.worker, held_by=holder)

    async def hand_over(self, claim: Claim, after_seconds: float = 0) -> None:
        """Lets a turn's lease lapse, so that any replica takes it."""
        await self._backend.set_lease(claim.address.lease, NOBODY, seconds=after_seconds, held_by=self._presence.worker)

    async def offer(self, address: Address) -> None:
        """Puts a turn of this worker's in the queue. Its claim holds until another worker has taken it from there."""
        await self._backend.set_lease(address.lease, QUEUE, held_by=self._presence.worker)

    async def withdraw(self, claim: Claim) -> bool:
        """Takes an offered turn's lease back. Returns False if the turn is no longer the claim's."""
        address = claim.address
        if not await self.owns(claim):  # Its new owner may have offered it, and must find the lease where it left it.
            return False
        async with self._presence.shown():
            # The offer, or an earlier try at this, may have been made or lost without our knowing.
            for holder in (QUEUE, self._presence.worker, None):
                if await self.take_lease(address, holder):
                    if await self.owns(claim):
                        return True
                    # Another worker has taken it meanwhile, and has offered it again or ended it.
                    await (self.offer(address) if await self.is_running(address) else self.release(address))
                    break
        return False

    async def release(self, address: Address) -> None:
        """Ends the lease of a turn that is over."""
        await self._backend.end_lease(address.lease)
