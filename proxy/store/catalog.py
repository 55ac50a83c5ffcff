"""The catalog: an entry for each stored response, conversation and write of items, by which an operator finds it.

An entry is written no later than its row, and outlives it. So whatever is stored can be found, and when a row has
expired its entry still says what is left to erase: its share of the team's pool, and its count in the team's bytes.
"""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from itertools import batched
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from proxy.settings import DAY, LiveSettings
from proxy.store.backend import (
    NEVER,
    SHARED_SIZE,
    AddMember,
    Backend,
    Delete,
    Guard,
    Increment,
    Put,
    RemoveMember,
    Renew,
    Row,
    Step,
    Transaction,
    Write,
    now_ms,
)
from proxy.store.pool import pool_of, releasing
from proxy.store.records import pack_plain, unpack_value
from proxy.wire.caller import short_name, tenant_digest
from proxy.wire.codec import Json, encode

type EntryKind = Literal["r", "c", "i"]
"""The first letter of a row's key: a response, a conversation, or one write of items to a conversation."""

SHARDS = [f"catalog{digit:x}" for digit in range(16)]
"""An entry is in the one that the first digit of its tree names. They spread the catalog over a Cluster."""
UNFINISHED = ("queued", "in_progress")
ENTRY_OVERHEAD = 1280
"""About what an entry, its indexes and the key of its row take in Redis."""
_DUE = "due"
_TIME_DIGITS, _DUE_DIGITS = 14, 12
_AT_ONCE = 100
_MEMBERS_PER_SHARD = 16
_CURSOR_SECONDS = 3600
_UNFINISHED_SECONDS = 60


class Owner(Struct, frozen=True, gc=False):
    """Whose a row is. `team` is the tenant's name, or its digest if it has none."""

    team: str
    user: str = ""


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """What the catalog knows of the row at `partition` and `key`."""

    partition: str
    key: str
    created: int
    """In microseconds since the Unix epoch."""
    team: str
    users: tuple[str, ...]
    """Only a conversation has more than one user, or more than one model."""
    models: tuple[str, ...]
    status: str
    size: int
    """The bytes that count towards the team's storage, without those in its pool."""
    due: int
    """When to look at the row again, in milliseconds."""
    is_pooled: bool = False
    revision: int = 0
    log_size: int = 0
    """The part of `size` that is a background turn's events, until `log_expires`."""
    log_expires: int = 0

    @classmethod
    def new(
        cls,
        partition: str,
        key: str,
        owner: Owner,
        size: int,
        expires: int,
        *,
        created: float = 0,
        model: str = "",
        status: str = "",
        is_pooled: bool = False,
    ) -> "Entry":
        """The entry for a row with `size` bytes of data. `created` is in seconds, and by default now."""
        # A conversation may never expire, but in a Cluster the write of its row may fail after that of its entry.
        due = next_look(expires, status) if status else min(expires, now_ms() + DAY * 1000)
        users, models = _with((), owner.user), _with((), model)
        micros = int((created or time.time()) * 1e6)
        return cls(partition, key, micros, owner.team, users, models, status, size + ENTRY_OVERHEAD, due, is_pooled)

    def with_participant(self, user: str, model: str) -> "Entry":
        """A conversation's entry once this user and this model have taken part. Either may be empty."""
        return replace(self, users=_with(self.users, user), models=_with(self.models, model))

    @property
    def position(self) -> str:
        """Its member in the indexes, which sorts by age."""
        return f"{self.created:0{_TIME_DIGITS}x}{self.key}"


class Filter(NamedTuple):
    """Which entries are wanted. `since` and `until` are seconds since the Unix epoch, and `until` is left out."""

    kind: EntryKind
    team: str | None = None
    user: str | None = None
    model: str | None = None
    status: str | None = None
    since: float | None = None
    until: float | None = None

    def admits(self, entry: Entry) -> bool:
        return (
            self.team in (None, entry.team)
            and (self.user is None or short_name(self.user) in entry.users)
            and (self.model is None or short_name(self.model) in entry.models)
            and self.status in (None, entry.status)
        )


type Revise = Callable[[list[Entry]], Awaitable[Sequence[Entry | None]]]
"""Gives for each entry what it is to become, with the same age and team. None removes it."""


def _with(names: tuple[str, ...], name: str) -> tuple[str, ...]:
    return (*names, short_name(name)) if name and short_name(name) not in names else names


def user_named_in(response: Json) -> str:
    """The user that a stored Response echoes, if any."""
    return response.get("safety_identifier") or response.get("user") or ""


def shard_of(partition: str) -> str:
    """The partition of the catalog that has the entries of a tree."""
    return f"catalog{partition.rpartition('.')[2][0]}"


def next_look(expires: int, status: str) -> int:
    """When a row that expires then is next due."""
    return min(expires, now_ms() + _UNFINISHED_SECONDS * 1000) if status in UNFINISHED else expires


def adding(entry: Entry) -> Step:
    """The step that writes an entry, unless its row has one."""
    return Step(shard_of(entry.partition), _writing(entry), [Guard(entry.key, None)], optional=True)


class Reminder(NamedTuple):
    """Makes some rows of a tree due soon. It is written with a change to them, in case nobody lives to follow up."""

    partition: str
    members: list[str]

    @classmethod
    def of(cls, partition: str, keys: Iterable[str], seconds: float = 10) -> "Reminder":
        due = now_ms() + int(seconds * 1000)
        return cls(partition, [_due_member(due, key) for key in keys])

    @property
    def step(self) -> Step:
        return Step(shard_of(self.partition), [AddMember(member, [_DUE]) for member in self.members])


def _due_member(due: int, key: str) -> str:
    return f"{due:0{_DUE_DIGITS}x}{key}"


def _bytes_key(team: str) -> str:
    return f"b{xxh3_128_hexdigest(team.encode())}"


def _indexes(kind: str, team: str | None, users: Iterable[str], models: Iterable[str], status: str | None) -> list[str]:
    """The index of a team's entries, or with None of all, and then those of its entries with each of these values.

    Nearly all are `completed`, so that has no index.
    """
    values = ["", *(f"u{user}" for user in users), *(f"m{model}" for model in models)]
    if status and status != "completed":
        values.append(f"s{status}")
    return [f"x{kind}{xxh3_64_hexdigest(encode([team, value]))}" for value in values]


def _indexes_of(entry: Entry) -> list[str]:
    kind, values = entry.key[0], (entry.users, entry.models, entry.status)
    return _indexes(kind, None, *values) + _indexes(kind, entry.team, *values)


def _writing(entry: Entry) -> list[Write]:
    counter = _bytes_key(entry.team)
    return [
        Put(entry.key, str(entry.revision), data=pack_plain(encode(entry))),
        Renew(entry.key, NEVER),
        AddMember(entry.position, _indexes_of(entry)),
        AddMember(_due_member(entry.due, entry.key), [_DUE]),
        Increment(counter, entry.size),
        Renew(counter, NEVER),
    ]


def _removing(entry: Entry) -> list[Write]:
    return [
        Delete(entry.key),
        RemoveMember(entry.position, _indexes_of(entry)),
        RemoveMember(_due_member(entry.due, entry.key), [_DUE]),
        Increment(_bytes_key(entry.team), -entry.size),
    ]


def _replacing(old: Entry, new: Entry) -> list[Write]:
    before, after = set(_indexes_of(old)), set(_indexes_of(new))
    return [
        Put(new.key, str(old.revision + 1), data=pack_plain(encode(replace(new, revision=old.revision + 1)))),
        RemoveMember(old.position, list(before - after)),
        AddMember(old.position, list(after - before)),
        RemoveMember(_due_member(old.due, old.key), [_DUE]),
        AddMember(_due_member(new.due, new.key), [_DUE]),
        Increment(counter := _bytes_key(old.team), new.size - old.size),
        Renew(counter, NEVER),
    ]


def entry_in(row: Row | None) -> Entry | None:
    """The entry in a row of the catalog. One that was removed lately has no data, and its position for a state."""
    return unpack_value(row.data, Entry) if row and row.data else None


class Catalog:
    """Finds and changes entries."""

    def __init__(self, backend: Backend, settings: LiveSettings) -> None:
        self._backend = backend
        self._settings = settings

    def presumed_owner(self, tenant: str, user: str) -> Owner:
        """The owner of a row that was stored before there was a catalog. Its team is known if the settings have it."""
        teams = {tenant_digest("name", name, ""): name for name in self._settings.current.tenants()}
        return Owner(teams.get(tenant, tenant), user)

    async def get(self, rows: Sequence[tuple[str, str]]) -> list[Entry | None]:
        """The entry of the row at each (partition, key)."""
        found = map(entry_in, await self._backend.read([(shard_of(partition), key) for partition, key in rows]))
        return [entry if entry and entry.partition == at[0] else None for entry, at in zip(found, rows, strict=True)]

    async def position_of(self, tree: str, key: str) -> str | None:
        """Where a row comes in a listing. That is known for a while after its deletion, so that paging can go on."""
        (row,) = await self._backend.read([(shard_of(tree), key)])
        return entry.position if (entry := entry_in(row)) else row.state if row else None

    async def find(self, wanted: Filter, after: str | None = None) -> AsyncGenerator[list[Entry]]:
        """The entries that a filter admits, newest first, from the position `after` on. They come a few at a time.

        Some may be of rows that have just gone, or that are still being written. `present` leaves those out.
        """
        users, models = _with((), wanted.user or ""), _with((), wanted.model or "")
        widest, *indexes = _indexes(wanted.kind, wanted.team, users, models, wanted.status)
        above, below = (
            _bound(wanted.since or 0),
            min(after or "~", "~" if wanted.until is None else _bound(wanted.until)),
        )
        while below:
            # Any of the indexes has all that is wanted. The one that reaches furthest back has the least else.
            below, members = min([await self._page(index, above, below) for index in indexes or [widest]], key=_reach)
            for some in batched(members, _AT_ONCE):
                rows = await self._backend.read([(shard, member[_TIME_DIGITS:]) for member, shard in some])
                yield [entry for entry in map(entry_in, rows) if entry and wanted.admits(entry)]

    async def _page(self, index: str, above: str, below: str) -> tuple[str, list[tuple[str, str]]]:
        """The member at which a page of an index ends, if more may follow, and its members with their shards."""
        keys = [(shard, index) for shard in SHARDS]
        lists = await self._backend.read_indexes(keys, _MEMBERS_PER_SHARD, above=above, below=below, reverse=True)
        end = max((members[-1] for members in lists if len(members) == _MEMBERS_PER_SHARD), default="")
        found = [(member, shard) for shard, some in zip(SHARDS, lists, strict=True) for member in some if member >= end]
        return end, sorted(found, reverse=True)

    async def present(self, entries: Sequence[Entry]) -> list[Entry]:
        """Those of the entries whose rows are there."""
        sizes = await self._backend.sizes([(entry.partition, entry.key) for entry in entries])
        return [entry for entry, size in zip(entries, sizes, strict=True) if size]

    async def bytes_of(self, team: str) -> int:
        """About how many bytes a team has stored."""
        keys = [(pool_of(team), SHARED_SIZE), *((shard, _bytes_key(team)) for shard in SHARDS)]
        return sum(row.number for row in await self._backend.read(keys) if row)

    async def due(self) -> dict[str, list[str]]:
        """For each shard in which rows are due, some of the members that say so."""
        below = _due_member(now_ms(), "~")
        lists = await self._backend.read_indexes([(shard, _DUE) for shard in SHARDS], _AT_ONCE, below=below)
        return {shard: members for shard, members in zip(SHARDS, lists, strict=True) if members}

    async def follow_up(self, shard: str, members: Sequence[str], revise: Revise, *, keep_places: bool = False) -> None:
        """Revises the entries that are named by members of the index of due rows, and takes those members out."""
        for some in batched(members, _AT_ONCE):
            done: list[Write] = [RemoveMember(member, [_DUE]) for member in some]
            await self._revise(shard, {member[_DUE_DIGITS:] for member in some}, revise, done, keep_places=keep_places)

    async def look_again(self, partition: str, keys: Iterable[str]) -> None:
        """Makes rows due now. In a Cluster, one whose write was given up may have an entry and a share of the pool."""
        step = Reminder.of(partition, keys, 0).step
        await self._backend.apply(step.partition, Transaction(step.writes, even_when_full=True))

    async def remove(self, reminder: Reminder) -> None:
        """Removes the entries of rows that have been deleted, and erases from the pool what only they used."""

        async def to_nothing(entries: list[Entry]) -> list[Entry | None]:
            # An entry's key has no tenant, and anybody can ask to delete another's id.
            return [None if entry.partition == reminder.partition else entry for entry in entries]

        await self.follow_up(shard_of(reminder.partition), reminder.members, to_nothing, keep_places=True)

    async def change(self, partition: str, key: str, change: Callable[[Entry], Entry]) -> bool:
        """Changes one entry, and returns whether it was there."""

        async def revise(entries: list[Entry]) -> list[Entry]:
            return [change(entry) if entry.partition == partition else entry for entry in entries]

        return await self._revise(shard_of(partition), [key], revise, [])

    async def _revise(
        self, shard: str, keys: Iterable[str], revise: Revise, also: list[Write], *, keep_places: bool = False
    ) -> bool:
        places = [(shard, key) for key in keys]
        taken_out = {write.key for write in also}
        kept_until = now_ms() + int(1000 * min(_CURSOR_SECONDS, self._settings.current.retention))
        while True:
            entries = [entry for entry in map(entry_in, await self._backend.read(places)) if entry]
            writes, guards, erases = list(also), [], False
            released: dict[str, list[str]] = {}
            for old, new in zip(entries, await revise(entries), strict=True):
                if new == old and _due_member(old.due, old.key) not in taken_out:
                    continue
                guards.append(Guard(old.key, str(old.revision)))
                writes += _replacing(old, new) if new else _removing(old)
                if not new and keep_places and old.key[0] != "i":
                    writes += [Put(old.key, old.position), Renew(old.key, kept_until)]
                if not new or (old.is_pooled and not new.is_pooled):
                    released.setdefault(old.team, []).append(old.key)
                erases = erases or not new or len(new.users) < len(old.users)
            first = [releasing(team, holders) for team, holders in released.items()]
            transaction = Transaction(writes, guards, even_when_full=True, first=first, erases=erases or bool(first))
            if not writes or await self._backend.apply(shard, transaction):
                return bool(entries)


def _bound(seconds: float) -> str:
    return f"{min(max(int(seconds * 1e6), 0), 16**_TIME_DIGITS - 1):0{_TIME_DIGITS}x}"


def _reach(page: tuple[str, list[tuple[str, str]]]) -> tuple[str, int]:
    return page[0], len(page[1])
