"""The narrow interface that every database provides: rows, logs and sorted indexes, changed by atomic transactions.

They are grouped in partitions, and a transaction or a walk stays within one. A backend knows nothing of turns,
conversations or tenants, and never looks inside `data`.
"""

import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace

from proxy.wire.errors import ApiError


class Row(Struct, frozen=True):
    """One stored value, under a key of a partition."""

    state: str = ""
    """A short text that a guard can test."""
    data: bytes = b""
    parent: str = ""
    """The key of the row that a walk goes to next."""
    uses: str = ""
    """The keys, with spaces between them, of rows that have to live as long as this one."""
    number: int = 0
    """A counter, which `Increment` changes. In a shared row it is how many others use that."""


class Head(NamedTuple):
    """A row without its data."""

    state: str
    uses: str
    size: int
    """The length of its data."""
    expires: int


ANY = "*"
NEVER = 1 << 46
"""The expiry of a row that stays until it is removed."""
SHARED_SIZE = "size"
"""The key of the row whose number is the bytes of its partition's shared rows, each with `ROW_OVERHEAD`."""
ROW_OVERHEAD = 256


class Guard(Struct, gc=False, array_like=True):
    """A condition of a transaction: the row at `key` has `state`. None demands no row, and ANY a row in any state."""

    key: str
    state: str | None


class Write(Struct, gc=False, tag=True, array_like=True):
    """One change that a transaction makes. The Lua and the SQL know each kind by the name of its class."""

    key: str


class Put(Write):
    """Writes a row. It leaves the expiry as it is, so a new row needs a `Renew` after it."""

    state: str = ""
    parent: str = ""
    uses: str = ""
    data: bytes = b""


class SetState(Write):
    """Changes the state of a row, if there is one, and nothing else."""

    state: str


class Delete(Write):
    """Removes a row or a log."""


class Increment(Write):
    """Adds to the row's number, and removes the row at zero. `data` is kept only if the row is new."""

    amount: int
    data: bytes = b""


class Renew(Write):
    """Puts off the expiry of a row, its ancestors and the rows they use, up to the first that lives long enough."""

    expires: int
    """In milliseconds since the Unix epoch, as `now_ms` gives."""


class Share(Write):
    """Writes a row that never expires, unless it is there. Then adds to its `uses` any that it lacks of these.

    Each key that is added raises the number of the row that it names, which has to be there.
    """

    parent: str = ""
    uses: str = ""
    data: bytes = b""


class Release(Write):
    """Removes a shared row if its number is 0. That lowers the number of each row that it uses, and releases those."""


class AddMember(Write):
    """Puts the key, which is ASCII, into each of these indexes of the partition. An index never expires."""

    indexes: Sequence[str]


class RemoveMember(Write):
    """Takes the key out of each of these indexes."""

    indexes: Sequence[str]


class Append(Write):
    """Adds an entry to a log, unless the log has one that reaches `end` already."""

    end: int
    expires: int
    data: bytes


class Publish(Write):
    """Wakes the subscribers of a topic, on every replica. The key is the topic."""


def without_data(writes: Sequence[Write], blobs: list[bytes]) -> list[Any]:
    """Binary data cannot go into JSON. It moves to `blobs`, and its position there, from 1, takes its place."""
    bare: list[Any] = list(writes)
    for index, write in enumerate(bare):
        if isinstance(write, _WITH_DATA):
            blobs.append(write.data)
            bare[index] = replace(write, data=len(blobs))
    return bare


_WITH_DATA = (Put, Increment, Share, Append)


class Step(Struct, frozen=True, gc=False):
    """Writes to another partition that a transaction needs to have been made before its own."""

    partition: str
    writes: Sequence[Write] = ()
    guards: Sequence[Guard] = ()
    optional: bool = False
    """If one of its guards fails, it is left out and the rest goes on. Otherwise that ends the transaction."""


class Transaction(Struct, frozen=True, gc=False):
    """Writes to one partition that are all made, in order, if every guard holds. Otherwise none is made.

    The guards are tested against the partition as it was before the first write.
    """

    writes: Sequence[Write] = ()
    guards: Sequence[Guard] = ()
    even_when_full: bool = False
    """A full store takes it all the same. This is for what frees room, or ends work that has begun."""
    first: Sequence[Step] = ()
    """On one server they are part of the transaction, and all guards are tested before any write.

    A Redis Cluster makes each as a transaction of its own, in order. So each has to be harmless alone, and to repeat.
    """
    erases: bool = False
    """Whether it removes content, which must then not linger in a write-ahead log."""

    def __add__(self, other: "Transaction") -> "Transaction":
        """One transaction with the guards and the writes of both."""
        writes, guards = [*self.writes, *other.writes], [*self.guards, *other.guards]
        even_when_full, erases = self.even_when_full or other.even_when_full, self.erases or other.erases
        return Transaction(writes, guards, even_when_full, [*self.first, *other.first], erases)


VERSION = "version"
"""The key of the row whose state changes whenever something in its partition is erased."""


class Ancestry(Struct, frozen=True):
    """What a walk from a row towards its root found."""

    version: str
    """The state of the partition's row `VERSION`."""
    rows: list[tuple[str, Row]]
    """Each row with its key, from the start towards the root."""
    stop: str
    """The stop that ended the walk, if one did."""
    rest: str = ""
    """The row at which to go on, if the walk ended because it had read `max_bytes` or a checkpoint."""

    @property
    def is_whole(self) -> bool:
        """Whether the walk reached a stop or the root. If it did not, a row has been lost."""
        return bool(self.stop or (self.rows and not self.rows[-1][1].parent))


type Kind = Literal["row", "log", "index"]


class Key(NamedTuple):
    """One thing that a store holds."""

    partition: str
    key: str
    kind: Kind


class StoreUsage(NamedTuple):
    """How full the store is, in bytes. A capacity of 0 means no limit."""

    used: int
    capacity: int
    is_full: bool = False
    """Whether it refuses what is not `even_when_full`."""


NOBODY = ""
"""The holder of a lease that lapses at a set time."""
FIRST_HOLDER = 1 << 52
"""A lease is stored as one number: the time at which it lapses, or this plus its holder's name of 12 hex digits.

Format 1 had only times. To a replica that still runs it, a held lease is one that never lapses.
"""


def holder_number(holder: str) -> int:
    return FIRST_HOLDER + int(holder, 16)


def holder_name(number: int) -> str:
    return f"{number - FIRST_HOLDER:012x}"


class Backend(Protocol):
    """A database that can hold the store. Every method raises StoreError when it cannot be reached or is full."""

    async def read(self, keys: Sequence[tuple[str, str]]) -> list[Row | None]:
        """The row at each (partition, key)."""

    async def sizes(self, keys: Sequence[tuple[str, str]]) -> list[int]:
        """The length of the data at each (partition, key), which is not read. It is 0 where there is no row."""

    async def heads(self, keys: Sequence[tuple[str, str]]) -> list[Head | None]:
        """The head of the row at each (partition, key)."""

    async def read_indexes(
        self, keys: Sequence[tuple[str, str]], limit: int, *, above: str = "", below: str = "~", reverse: bool = False
    ) -> list[list[str]]:
        """For the index at each (partition, key), its first `limit` members between two bounds, which are left out.

        Members are in the order of their bytes. With `reverse` they run from the last to the first.
        """

    def scan(self) -> AsyncIterator[list[Key]]:
        """Every row, log and index, a few hundred at a time. One that is there all along comes at least once."""

    async def walk(
        self,
        partition: str,
        start: str,
        stops: Sequence[str],
        *,
        max_bytes: int = 0,
        max_row: int = 0,
        checkpoint: str = "",
    ) -> Ancestry:
        """Follows parents to the root, or to a row in `stops`, which is not returned.

        It ends early after a row whose state is `checkpoint`, or whose data brings the total to `max_bytes`. It also
        ends before a row whose data is longer than `max_row`. The rows' numbers may be left out.
        """

    async def apply(self, partition: str, transaction: Transaction) -> bool:
        """Runs the transaction as if alone in its partition. Returns False if a guard failed.

        When it returns, the writes are on every replica of the database. When it raises, they are not made later.
        """

    async def is_settled(self, partition: str, key: str, state: str) -> bool:
        """Whether a state that was just read will outlast a failover. If not, read the row again."""

    async def read_log(self, partition: str, key: str, after: int, limit: int) -> list[tuple[int, bytes]]:
        """Up to `limit` entries of a log whose end is past `after`, each with its end. Every replica has them."""

    async def log_expiry(self, partition: str, key: str) -> int | None:
        """About when a log expires, or None if there is none."""

    def subscribe(self) -> AsyncIterator[str | None]:
        """Yields each topic that is published, on any replica. It first yields None, once listening has begun."""

    async def set_lease(self, name: str, holder: str, *, seconds: float = 0, held_by: str | None = ANY) -> bool:
        """Gives a lease to a worker, or to NOBODY until it lapses in `seconds` by the store's own clock.

        Returns False, and changes nothing, unless it is `held_by` that worker now. NOBODY there demands a lease that
        has lapsed, and None that there be no lease.
        """

    async def end_lease(self, name: str) -> None: ...

    async def count_leases(self) -> dict[str, int]:
        """How many leases each holder has. Those of NOBODY count once they have lapsed."""

    async def list_leases(self, holder: str, limit: int) -> list[str]:
        """The names of up to `limit` of the leases that `count_leases` counts for a holder."""

    async def read_leases(self) -> dict[str, int]:
        """Every lease, as the number that `FIRST_HOLDER` describes."""

    async def usage(self) -> StoreUsage: ...

    async def aclose(self) -> None: ...


class StoreError(ApiError):
    """The store cannot be reached, or is full."""

    def __init__(self, cause: object, *, full: bool = False, in_doubt: bool = False) -> None:
        if full:
            super().__init__(503, "store_full", "The gateway's store is full.", retry_after=30)
        else:
            super().__init__(503, "store_unavailable", "The gateway cannot reach its store.", retry_after=1)
        self.cause = str(cause) or type(cause).__name__
        """For the operator. It may name an address or a path, so callers never see it."""
        self.in_doubt = in_doubt
        """The write may have been made all the same. If it has not been by now, it never will be."""


def now_ms() -> int:
    return int(time.time() * 1000)
