"""The rules for stored turns: one row each, holding its parent, with large fields shared within a partition."""

from collections.abc import Sequence
from hashlib import sha256
from os import urandom
from typing import NamedTuple

from msgspec import Raw, Struct

from proxy.settings import DAY, LiveSettings
from proxy.store.backend import (
    ANY,
    VERSION,
    Ancestry,
    Backend,
    Delete,
    Guard,
    Increment,
    Publish,
    Put,
    Renew,
    Row,
    Transaction,
    Write,
)
from proxy.store.records import (
    NO_ITEMS,
    CompressedPrefix,
    ItemsRecord,
    TurnRecord,
    expiry,
    pack,
    pack_value,
    unpack,
    unpack_value,
)
from proxy.wire.codec import Json, encode
from proxy.wire.errors import ApiError, invalid, quoted
from proxy.wire.ids import Locator

DONE, DELETED = "done", "deleted"
_SHARE_FROM = 512
_COPY_FROM = 4096
_LOST = "lost"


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
    def output(self) -> str:
        """The key of a copy of a replay's output, so that a reference to it need not read the whole replay."""
        return f"o{self.turn}"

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


def status_of(row: Row) -> str:
    """The status in a row's state. A token may follow it there, to tell two states with one status apart."""
    return row.state.partition(" ")[0]


def newest_status(walk: Ancestry) -> str | None:
    """The status of the row that a walk started from, or None if that was a stop or is not there."""
    return status_of(walk.rows[0][1]) if walk.rows else None


def token_of(state: str) -> str:
    return state.partition(" ")[2]


def new_state(status: str) -> str:
    """A state with this status and a token that no other has."""
    return f"{status} {urandom(8).hex()}"


def new_version(expires: int) -> list[Write]:
    """The writes that make every replica drop what it has cached of a partition."""
    return [Put(VERSION, new_state("changed")), Renew(VERSION, expires)]


def previous_not_found(response_id: str) -> ApiError:
    message = f"Previous response with id {quoted(response_id)} not found: it was not stored, was deleted or expired."
    return invalid("previous_response_id", message, "previous_response_not_found")


class NewTurn(Struct):
    """A turn that is to be stored. `parent` is the key of the row that it follows."""

    address: Address
    response: Json
    input: bytes
    parent: str = ""
    parent_uses: str = ""
    tokens: int = 0
    compressed_prefix: CompressedPrefix | None = None
    """What is compressed already of the input, with which a record starts."""


class PackedTurn(Struct):
    """A turn that has been encoded for the store. `shared` holds its large fields, by the key of each one's row."""

    writes: list[Write]
    """Writes the turn's own rows, and renews those that they use."""
    uses: str
    size: int
    """The size of the record before it was compressed."""
    shared: dict[str, Raw]


class StoredTurn(NamedTuple):
    """A turn as it was read from the store."""

    row: Row
    response: Json
    input: bytes


async def pack_turn(turn: NewTurn, state: str, expires: int) -> PackedTurn:
    """Encodes a turn, and takes out the large fields that other turns of its partition may share."""
    response, shared, texts = turn.response.copy(), {}, {}
    output = response.pop("output")
    response.pop("input_messages", None)  # A copy of the whole history, which a deletion could not reach.
    for name in ("instructions", "tools", "text"):
        if isinstance(value := response[name], Raw) and len(value) >= _SHARE_FROM:
            shared[name] = key = f"t{sha256(value).hexdigest()[:32]}"
            texts[key], response[name] = value, None
    record = TurnRecord(Raw(turn.input), output if isinstance(output, Raw) else NO_ITEMS, turn.tokens, response, shared)
    address, document = turn.address, encode(record)
    copy: list[Write] = []
    if record.output is not NO_ITEMS and not turn.parent and len(turn.input) > max(_COPY_FROM, len(record.output)):
        copy = [
            Increment(address.output, 1, await pack_value(ItemsRecord(output=record.output))),
            Renew(address.output, expires),
        ]
    uses = " ".join([*texts, address.output] if copy else texts)
    row = Put(address.response, state, turn.parent, uses, await pack(document, turn.compressed_prefix))
    return PackedTurn([row, *copy, Renew(address.response, expires)], uses, len(document), texts)


class Turns:
    """Stores, reads and deletes turns."""

    def __init__(self, backend: Backend, settings: LiveSettings) -> None:
        self._backend = backend
        self._settings = settings

    def expiry(self) -> int:
        """When a turn that is stored now will expire."""
        return expiry(self._settings.current.retention)

    async def add(self, turn: NewTurn, state: str = DONE, also: Transaction | None = None) -> PackedTurn | None:
        """Stores a turn, in one transaction with `also`. Returns None only if a guard of `also` failed.

        A turn that is there already, or was deleted, stays as it is.
        """
        partition, key, expires = turn.address.partition, turn.address.response, self.expiry()
        packed = await pack_turn(turn, state, expires)
        # What the parent uses is in the store already, and need not be sent again.
        present = [name for name in packed.shared if name in turn.parent_uses.split()]
        while True:
            guards = [Guard(key, None), *(Guard(name, ANY) for name in present)]
            writes: list[Write] = [
                Increment(name, 1, b"" if name in present else await pack(bytes(text)))
                for name, text in packed.shared.items()
            ]
            writes += packed.writes
            if turn.parent:
                guards.append(Guard(turn.parent, ANY))
                writes.append(Renew(VERSION, expires))
            own = Transaction(writes, guards)
            if await self._backend.apply(partition, also + own if also else own):
                return packed
            row, parent = await self._backend.read([(partition, key), (partition, turn.parent or key)])
            if row:
                return packed
            if turn.parent and not parent:
                raise previous_not_found(turn.response["previous_response_id"] or "")
            if not present:
                return None
            present = []

    async def ancestry(self, partition: str, start: str, stops: Sequence[str], version: str) -> Ancestry | None:
        """The rows from `start` back to the root, or to one of the `stops` that the caller has cached.

        The stops count only while the partition is at `version`. Returns None if the start was deleted or an ancestor
        is lost.
        """
        found = await self._backend.walk(partition, start, stops)
        if found.stop and found.version != version:
            found = await self._backend.walk(partition, start, ())
        return found if found.is_whole and newest_status(found) != DELETED else None

    async def get(self, address: Address) -> StoredTurn | None:
        (row,) = await self._backend.read([(address.partition, address.response)])
        return await self.open(address.partition, row) if row else None

    async def open(self, partition: str, row: Row) -> StoredTurn | None:
        """The turn in a row, with its shared fields. Returns None if it was deleted or one of those is lost."""
        if status_of(row) == DELETED:
            return None
        record = unpack_value(row.data, TurnRecord)
        response = record.response | {"output": record.output}
        if status_of(row) != DONE:
            response["status"] = status_of(row)
        if record.shared:
            texts = await self._backend.read([(partition, key) for key in record.shared.values()])
            for name, text in zip(record.shared, texts, strict=True):
                if text is None:
                    return None
                response[name] = Raw(unpack(text.data))
        return StoredTurn(row, response, bytes(record.input))

    async def delete(self, address: Address) -> bool:
        """Erases a turn, and returns whether it was there.

        It leaves a tombstone, which keeps the parent for the turn's descendants and which no late write replaces.
        """
        partition, key = address.partition, address.response
        expires, tombstone = self.expiry(), new_state(DELETED)
        while True:
            (row,) = await self._backend.read([(partition, key)])
            if row and status_of(row) == DELETED:
                return row.state == tombstone and row.parent != _LOST  # True only for our own write, sent twice.
            writes: list[Write] = [Delete(address.log), Delete(address.restart)]
            if row:
                writes += [Put(key, tombstone, row.parent), *(Increment(name, -1) for name in row.uses.split())]
                writes += [Publish(address.claim_topic), Publish(address.log)]
            else:
                # It may still be streaming. Its parent is unknown, so a walk must not take this for a root.
                expires = expiry(min(self._settings.current.retention, DAY))
                writes += [Put(key, tombstone, _LOST), Renew(key, expires)]
            writes += new_version(expires)
            guard = Guard(key, row.state if row else None)
            if await self._backend.apply(partition, Transaction(writes, [guard], even_when_full=True)):
                return row is not None
