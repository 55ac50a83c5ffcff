"""The rules for stored turns: one row each, holding its parent, with large fields shared within a partition."""

from hashlib import sha256
from os import urandom
from typing import NamedTuple

from msgspec import Raw, Struct
from msgspec.structs import replace

from proxy.bounds.holding import Holding
from proxy.bounds.memory import reserve
from proxy.settings import DAY, LiveSettings
from proxy.store.backend import (
    ANY,
    VERSION,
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
from proxy.store.reading import read_row
from proxy.store.records import (
    NO_ITEMS,
    CompressedPrefix,
    ItemsRecord,
    TurnRecord,
    expiry,
    inflate,
    inflate_value,
    pack,
    pack_value,
)
from proxy.wire.codec import Json, encode
from proxy.wire.errors import ApiError, invalid, not_found, quoted
from proxy.wire.ids import Locator

DONE, DELETED = "done", "deleted"
_SHARE_FROM = 512
_COPY_FROM = 4096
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
    response: Json
    input: bytes
    parent: str = ""
    parent_uses: str = ""
    tokens: int = 0
    compressed_prefix: CompressedPrefix | None = None
    """What is compressed already of the input, with which a record starts."""
    joins: ItemsRecord | None = None
    """What it adds to its conversation, if that is less than its input and its output."""


class PackedTurn(Struct):
    """A turn that has been encoded for the store. `shared` holds its large fields, by the key of each one's row."""

    writes: list[Write]
    """Writes the turn's own rows, and renews those that they use."""
    uses: str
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
    items = output if isinstance(output, Raw) else NO_ITEMS
    record = TurnRecord(Raw(turn.input), items, turn.tokens, response=response, shared=shared)
    address, document = turn.address, encode(record)
    copy: list[Write] = []
    if record.output is not NO_ITEMS and not turn.parent and len(turn.input) > max(_COPY_FROM, len(record.output)):
        copy = [
            Increment(address.output, 1, await pack_value(ItemsRecord(output=record.output))),
            Renew(address.output, expires),
        ]
    uses = " ".join([*texts, address.output] if copy else texts)
    row = Put(address.response, state, turn.parent, uses, await pack(document, turn.compressed_prefix))
    return PackedTurn([row, *copy, Renew(address.response, expires)], uses, texts)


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
                if conversation := turn.response.get("conversation"):
                    raise not_found("conversation", conversation["id"])
                raise previous_not_found(turn.response["previous_response_id"] or "")
            if not present:
                return None
            present = []

    async def get(self, address: Address) -> StoredTurn | None:
        """A turn, in a state that no failover takes back.

        Only a background turn has to wait for that: any other is stored before its caller learns that it has ended.
        """
        partition, key = address.partition, address.response
        while True:
            with Holding() as held:
                row = await read_row(self._backend, partition, key, held)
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
                if (text := await read_row(self._backend, partition, key, held)) is None:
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
        expires, tombstone = self.expiry(), new_state(DELETED)
        while True:
            with Holding() as held:
                row = await read_row(self._backend, partition, key, held)
                row = row and replace(row, data=b"")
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
