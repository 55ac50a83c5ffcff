"""The rules for stored turns: one row each, holding its parent, with what it has in common with others in a pool."""

from contextlib import suppress
from os import urandom
from typing import NamedTuple

from msgspec import Raw, Struct
from msgspec.structs import replace

from proxy.bounds.holding import Holding
from proxy.bounds.memory import reserve
from proxy.settings import DAY, LiveSettings
from proxy.store.backend import (
    ANY,
    ROW_OVERHEAD,
    VERSION,
    Backend,
    Delete,
    Guard,
    Head,
    Increment,
    Publish,
    Put,
    Renew,
    Row,
    Share,
    StoreError,
    Transaction,
    Write,
)
from proxy.store.catalog import Catalog, Entry, Owner, Reminder, adding
from proxy.store.pool import Deposit, PooledPrefix, releasing
from proxy.store.reading import read_row
from proxy.store.records import (
    NO_ITEMS,
    ItemsRecord,
    TurnRecord,
    expiry,
    inflate,
    inflate_value,
    pack_record,
)
from proxy.wire.codec import Json
from proxy.wire.errors import ApiError, invalid, not_found, quoted
from proxy.wire.ids import Locator

DONE, DELETED = "done", "deleted"
_SHARE_FROM = 512
_LOST = "lost"
_RESERVE_FROM = 64 * 1024
CHECKPOINT_KEYS = [f"k{slot:x}" for slot in range(16)]


class Address(Struct, frozen=True):
    """Where the rows of a turn or a conversation are: their partition, and the key of each.

    A partition holds one tree of one tenant, and its name has both. So another tenant's id leads nowhere.
    """

    partition: str
    turn: str

    @classmethod
    def of(cls, tenant: str, locator: Locator) -> "Address":
        return cls(f"{tenant}.{locator.tree}", locator.turn)

    @classmethod
    def of_row(cls, partition: str, key: str) -> "Address":
        return cls(partition, key[1:])

    @classmethod
    def of_lease(cls, name: str) -> "Address":
        return cls(*name.split("/"))

    @property
    def lease(self) -> str:
        """The name of a background turn's lease."""
        return f"{self.partition}/{self.turn}"

    @property
    def conversation(self) -> str:
        """The key of a conversation's head."""
        return f"c{self.turn}"

    @property
    def tenant(self) -> str:
        return self.partition.partition(".")[0]

    @property
    def locator(self) -> Locator:
        return Locator(self.partition.partition(".")[2], self.turn)

    @property
    def response(self) -> str:
        """The key of the turn's own record."""
        return f"r{self.turn}"

    @property
    def items(self) -> str:
        """The key of what the turn added to a conversation."""
        return f"i{self.turn}"

    @property
    def log(self) -> str:
        """The key of a background turn's event log, and the topic that says when that has grown."""
        return f"l{self.turn}"

    @property
    def restart(self) -> str:
        """The key of a background turn's `RestartRecord`."""
        return f"j{self.turn}"

    @property
    def claim_topic(self) -> str:
        """The topic that tells a background turn's replica that the turn is no longer its own."""
        return f"s{self.turn}"


def status_of(row: Row | Head) -> str:
    """The status in a row's state. A token may follow it there, to tell two states with one status apart."""
    return row.state.partition(" ")[0]


def token_of(state: str) -> str:
    return state.partition(" ")[2]


def new_state(status: str) -> str:
    """A state with this status and a token that no other has."""
    return f"{status} {urandom(8).hex()}"


def new_version(expires: int, log: bytes = b"") -> list[Write]:
    """The writes that make every replica drop what it has cached of a partition, and that erase its checkpoints."""
    return [Put(VERSION, new_state("changed"), data=log), Renew(VERSION, expires), *map(Delete, CHECKPOINT_KEYS)]


def previous_not_found(response_id: str) -> ApiError:
    message = f"Previous response with id {quoted(response_id)} not found: it was not stored, was deleted or expired."
    return invalid("previous_response_id", message, "previous_response_not_found")


class NewTurn(Struct):
    """A turn that is to be stored. `parent` is the key of the row that it follows."""

    address: Address
    owner: Owner
    response: Json
    input: bytes
    parent: str = ""
    tokens: int = 0
    pooled_prefix: PooledPrefix | None = None
    """What the pool has already of the input, if that is a replay."""
    joins: ItemsRecord | None = None
    """What it adds to its conversation, if that is less than its input and its output."""
    started: float = 0
    """The time that its `created_at` is rounded down from."""


class StoredTurn(NamedTuple):
    """A turn as it was read from the store."""

    row: Row
    response: Json
    input: bytes
    """Whole only if it was asked for."""


class Turns:
    """Stores, reads and deletes turns."""

    def __init__(self, backend: Backend, settings: LiveSettings, catalog: Catalog) -> None:
        self._backend = backend
        self._settings = settings
        self._catalog = catalog
        self._known: set[str] = set()

    def expiry(self, team: str) -> int:
        """When a turn that a team stores now will expire."""
        return expiry(self._settings.current.for_tenant(team).retention)

    def last_expiry(self) -> int:
        """When a turn that is stored now will have expired, whichever team it is of."""
        return expiry(max(settings.retention for settings in self._settings.current.variants()))

    async def pack(
        self, turn: NewTurn, state: str, *, trusting: bool = True, uses: str = ""
    ) -> tuple[Transaction, Deposit]:
        """The transaction that stores a turn: its entry in the catalog, what it puts into the pool, and its row.

        One that is `trusting` leaves out what the pool should have already, and fails if that has gone.
        """
        address, response, expires = turn.address, turn.response.copy(), self.expiry(turn.owner.team)
        deposit = Deposit(turn.owner.team, address.tenant, self._known if trusting else None)
        output, shared = response.pop("output"), {}
        response.pop("input_messages", None)  # A copy of the whole history, which a deletion could not reach.
        for name in ("instructions", "tools", "text"):
            if isinstance(value := response[name], Raw) and len(value) >= _SHARE_FROM:
                shared[name], response[name] = deposit.add_text(memoryview(value)), None
        if turn.parent or "conversation" in response:
            parts = await deposit.add_items(turn.input)
        else:
            parts = await deposit.add_replay(turn.input, turn.pooled_prefix or PooledPrefix())
        items, pool, key = output if isinstance(output, Raw) else NO_ITEMS, deposit.pool, address.response
        record = TurnRecord(Raw(turn.input), items, turn.tokens, response=response, shared=shared, pool=pool)
        data = await pack_record(record, parts, pool)
        entry = Entry.new(
            address.partition,
            key,
            turn.owner,
            len(data),
            expires,
            created=turn.started or response["created_at"],
            model=response["model"],
            status=response["status"],
        )
        writes = [Put(key, state, turn.parent, uses, data), Renew(key, expires)]
        writes += [Renew(VERSION, expires)] if turn.parent else []
        return Transaction(writes, first=[adding(entry), *await deposit.steps(key)]), deposit

    async def new_bytes(self, turn: NewTurn) -> int:
        """What a turn would add to its team's storage, compressed and less what the pool has."""
        transaction, deposit = await self.pack(replace(turn, pooled_prefix=None), DONE, trusting=False)
        shares = [write for step in transaction.first for write in step.writes if isinstance(write, Share)]
        heads = await self._backend.heads([(deposit.pool, share.key) for share in shares])
        new = [len(share.data) + ROW_OVERHEAD for share, head in zip(shares, heads, strict=True) if not head]
        return sum(new) + sum(len(write.data) for write in transaction.writes if isinstance(write, Put))

    async def add(self, turn: NewTurn, state: str = DONE, also: Transaction | None = None) -> bool:
        """Stores a turn, in one transaction with `also`. Returns False only if a guard of `also` failed.

        A turn that is there already, or was deleted, stays as it is.
        """
        partition, key, trusting = turn.address.partition, turn.address.response, True
        guards = [Guard(key, None), Guard(turn.parent, ANY)] if turn.parent else [Guard(key, None)]
        while True:
            own, deposit = await self.pack(turn, state, trusting=trusting)
            own = replace(own, guards=guards)
            if await self._backend.apply(partition, also + own if also else own):
                deposit.remember(self._known)
                return True
            row, parent = await self._backend.heads([(partition, key), (partition, turn.parent or key)])
            if row:
                if status_of(row) == DELETED:
                    await self.discard_first_steps(turn)
                return True
            if turn.parent and not parent:
                await self._catalog.look_again(partition, [key])
                if conversation := turn.response.get("conversation"):
                    raise not_found("conversation", conversation["id"])
                raise previous_not_found(turn.response["previous_response_id"] or "")
            if not deposit.trusts:
                return False
            trusting = False

    async def discard_first_steps(self, turn: NewTurn) -> None:
        """Erases what a Cluster has made of the first steps for a turn that was deleted before its row was written."""
        partition, key = turn.address.partition, turn.address.response
        await self._catalog.remove(Reminder.of(partition, [key]))
        step = releasing(turn.owner.team, [key])
        await self._backend.apply(step.partition, Transaction(step.writes, even_when_full=True))

    async def get(self, address: Address, *, with_input: bool = False) -> StoredTurn | None:
        """A turn, in a state that no failover takes back.

        Only a background turn has to wait for that: any other is stored before its caller learns that it has ended.
        """
        partition, key = address.partition, address.response
        while True:
            with Holding() as held:
                row = await read_row(self._backend, partition, key, held, with_input=with_input)
                turn = await self.open(partition, row) if row else None
            if not (turn and turn.response["background"]):
                return turn
            if await self._backend.is_settled(partition, key, turn.row.state):
                return turn

    async def open(self, partition: str, row: Row) -> StoredTurn | None:
        """The turn in a row, with its shared fields. Returns None if it was deleted or one of those is lost.

        A large one stays reserved until the request ends.
        """
        if status_of(row) == DELETED:
            return None
        with Holding() as held:
            record = await inflate_value(row.data, TurnRecord, held)
            response = record.response | {"output": record.output}
            if status_of(row) != DONE:
                response["status"] = status_of(row)
            for name, key in record.shared.items():
                if (text := await read_row(self._backend, record.pool or partition, key, held)) is None:
                    return None
                response[name] = Raw(await inflate(text.data, held))
            size = held.size
        if size > _RESERVE_FROM:
            await reserve(2 * size)  # The input is copied here, and the rest when it is sent.
        return StoredTurn(Row(row.state, parent=row.parent, uses=row.uses), response, bytes(record.input))

    async def delete(self, address: Address) -> bool:
        """Erases a turn, and returns whether it was there.

        It leaves a tombstone, which keeps the parent for the turn's descendants and which no late write replaces.
        """
        partition, key = address.partition, address.response
        expires, tombstone = self.last_expiry(), new_state(DELETED)
        reminder = Reminder.of(partition, [key])
        while True:
            with Holding() as held:
                row = await read_row(self._backend, partition, key, held, with_input=False)
                row = row and replace(row, data=b"")
            if row and status_of(row) == DELETED:
                await self._follow_up(reminder)
                return row.state == tombstone and row.parent != _LOST  # True only for our own write, sent twice.
            writes: list[Write] = [Delete(address.log), Delete(address.restart)]
            if row:
                writes.append(Put(key, tombstone, row.parent))
                writes += [Increment(name, -1) for name in row.uses.split()]  # Before format 3, a tree shares its text.
                writes += [Publish(address.claim_topic), Publish(address.log)]
            else:
                # It may still be streaming. Its parent is unknown, so a walk must not take this for a root.
                expires = expiry(min(self._settings.current.retention, DAY))
                writes += [Put(key, tombstone, _LOST), Renew(key, expires)]
            writes += new_version(expires)
            guard = Guard(key, row.state if row else None)
            transaction = Transaction(writes, [guard], even_when_full=True, first=[reminder.step])
            if await self._backend.apply(partition, transaction):
                await self._follow_up(reminder)
                return row is not None

    async def _follow_up(self, reminder: Reminder) -> None:
        with suppress(StoreError):  # The deletion holds, and the janitor does the rest when the reminder is due.
            await self._catalog.remove(reminder)
