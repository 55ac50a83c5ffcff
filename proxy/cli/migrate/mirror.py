"""Makes a target hold just what a source does, a page at a time, whatever an earlier run left there."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

from xxhash import xxh3_64

from proxy.cli.migrate import ledger
from proxy.cli.migrate.ledger import Ledger, Refusal
from proxy.store.backend import (
    FIRST_HOLDER,
    NOBODY,
    AddMember,
    Append,
    Backend,
    Delete,
    Increment,
    Key,
    Put,
    RemoveMember,
    Renew,
    Row,
    Transaction,
    Write,
    holder_name,
    now_ms,
)
from proxy.wire.codec import encode

_SECRETS = "secrets"
HOUSEKEEPING = frozenset((_SECRETS, "admin", "check", "threads1", "workers"))
"""The partitions that a gateway writes to even while nobody uses it. A change to them is no sign of use."""
_PAGE_BYTES = 8 << 20
_MEMBERS, _LOG_ENTRIES = 500, 32
_KEYS_AT_ONCE = 32
_ABOUT_TO_EXPIRE = 5000
"""A row with fewer milliseconds to live may be in one store and gone from the other, with nobody having changed it."""


class _Stored(NamedTuple):
    """A row, with its place and its expiry."""

    at: Key
    row: Row
    expires: int

    @property
    def digest(self) -> int:
        row = self.row
        digest = xxh3_64(encode([self.at, row.state, row.parent, row.uses, row.number, self.expires]))
        digest.update(row.data)
        return int.from_bytes(digest.digest(), signed=True)

    @property
    def writes(self) -> list[Write]:
        key, row = self.at.key, self.row
        # It is renewed before it has a parent and uses, or that would change their expiries too.
        writes: list[Write] = [Delete(key), Increment(key, row.number)] if row.number else [Delete(key)]
        if row.parent or row.uses:
            return [*writes, Put(key), Renew(key, self.expires), Put(key, row.state, row.parent, row.uses, row.data)]
        return [*writes, Put(key, row.state, data=row.data), Renew(key, self.expires)]


@dataclass
class Progress:
    """What one stage of a migration has done so far."""

    stage: str
    read: int = 0
    changes: int = 0
    written: int = 0
    """In bytes."""
    saw_use: bool = False
    """Whether any change was to something that lasts."""


class Mirror:
    """One run of a migration. It changes or removes no row of the target that it did not put there."""

    def __init__(self, source: Backend, target: Backend) -> None:
        self.progress = Progress("Checking the target")
        self._source, self._target = source, target
        self._ledger = Ledger(source, target)

    async def run(self) -> Progress:
        """Returns what copying did, once a second pass has found nothing left to do. Raises Refusal or StoreError."""
        with closing(self._ledger):
            await self._ledger.load()
            await self._check_unused()
            await self._ledger.begin()
            copied = await self._pass("Copying")
            if (await self._pass("Verifying")).saw_use:
                raise Refusal("the source changed while it was copied. Stop its gateways, and run this again.")
            return copied

    async def _check_unused(self) -> None:
        async for keys in _scan(self._target):
            keys = [at for at in keys if at.partition not in HOUSEKEEPING]
            self.progress.read += len(keys)
            if keys and self._ledger.is_new:
                raise Refusal(
                    "the target is not empty, and no migration from this source has filled it in the last week."
                )
            async for page in self._pages([at for at in keys if at.kind == "row"]):
                for stored in await _read(self._target, page):
                    self._check_copied(stored)

    def _check_copied(self, stored: _Stored | None) -> None:
        if stored and stored.at.partition not in HOUSEKEEPING and stored.digest not in self._ledger:
            raise Refusal("a gateway has used the target, and copying again would undo that. Give an empty target.")

    async def _pass(self, stage: str) -> Progress:
        self.progress = Progress(stage)
        async for keys in _scan(self._target):
            # A secret of the target's own may have sealed something that a client still holds.
            if gone := await self._missing_from_source([at for at in keys if at.partition != _SECRETS]):
                await self._ledger.check_source()
                await self._sync(gone)
        async for keys in _scan(self._source):
            await self._sync(keys)
            self.progress.read += len(keys)
        await self._ledger.check_source()
        await self._sync_leases()
        return self.progress

    async def _missing_from_source(self, keys: Sequence[Key]) -> list[Key]:
        rows, logs, indexes = _by_kind(keys)
        found: list[object] = [*await self._source.heads(_places(rows))]
        found += await _all(self._source.log_expiry(at.partition, at.key) for at in logs)
        found += await self._source.read_indexes(_places(indexes), 1)
        return [at for at, is_there in zip([*rows, *logs, *indexes], found, strict=True) if not is_there]

    async def _sync(self, keys: Sequence[Key]) -> None:
        rows, logs, indexes = _by_kind(keys)
        async for page in self._pages(rows):
            await self._sync_rows(page)
        await _all(map(self._sync_log, logs))
        await _all(map(self._sync_index, indexes))

    async def _pages(self, rows: Sequence[Key]) -> AsyncIterator[list[Key]]:
        """The rows, in groups whose data is of a bounded size in either store."""
        sizes = await _all(store.sizes(_places(rows)) for store in (self._source, self._target))
        page: list[Key] = []
        total = 0
        for at, size in zip(rows, map(max, *sizes), strict=True):
            if page and total + size > _PAGE_BYTES:
                yield page
                page, total = [], 0
            page.append(at)
            total += size
        if page:
            yield page

    async def _sync_rows(self, rows: Sequence[Key]) -> None:
        wanted, found = await _all(_read(store, rows) for store in (self._source, self._target))
        writes: dict[str, list[Write]] = {}
        digests, erasing = [], set()
        for at, new, old in zip(rows, wanted, found, strict=True):
            if new == old:
                continue
            self._check_copied(old)
            writes.setdefault(at.partition, []).extend(new.writes if new else [Delete(at.key)])
            if new:
                digests.append(new.digest)
            if old:
                erasing.add(at.partition)
            self._count(at, max(each.expires for each in (new, old) if each), len(new.row.data) if new else 0)
        if digests:
            await self._ledger.add(digests)
        await _all(self._target.apply(name, Transaction(some, erases=name in erasing)) for name, some in writes.items())

    async def _sync_log(self, at: Key) -> None:
        partition, key, _ = at
        expires, after = await self._source.log_expiry(partition, key) or 0, 0
        while True:
            wanted = await self._source.read_log(partition, key, after, _LOG_ENTRIES) if expires else []
            found = await self._target.read_log(partition, key, after, _LOG_ENTRIES)
            if found != wanted[: len(found)]:
                await self._target.apply(partition, Transaction([Delete(key)], even_when_full=True, erases=True))
                self._count(at, expires)
                after = 0
                continue
            if new := wanted[len(found) :]:
                await self._target.apply(partition, Transaction([Append(key, end, expires, data) for end, data in new]))
                self._count(at, expires, sum(len(data) for _, data in new))
            if len(wanted) < _LOG_ENTRIES:
                return
            after = wanted[-1][0]

    async def _sync_index(self, at: Key) -> None:
        above = ""
        while above != "~":
            (wanted,) = await self._source.read_indexes(_places([at]), _MEMBERS, above=above)
            (found,) = await self._target.read_indexes(_places([at]), _MEMBERS, above=above)
            # Only up to the end of a full page is it known what both have.
            above = min((page[-1] for page in (wanted, found) if len(page) == _MEMBERS), default="~")
            writes: list[Write] = [AddMember(member, [at.key]) for member in {*wanted} - {*found} if member <= above]
            writes += [RemoveMember(member, [at.key]) for member in {*found} - {*wanted} if member <= above]
            if writes:
                await self._target.apply(at.partition, Transaction(writes))
                self._count(at)

    async def _sync_leases(self) -> None:
        """There is one for each unfinished background turn, so they are few."""
        wanted, found = await _all(store.read_leases() for store in (self._source, self._target))
        await _all(map(self._target.end_lease, found.keys() - wanted.keys()))
        await _all(
            self._target.set_lease(name, holder_name(number))
            if number >= FIRST_HOLDER
            else self._target.set_lease(name, NOBODY, seconds=max(number - now_ms(), 0) / 1000)
            for name, number in wanted.items()
            if found.get(name) != number
        )

    def _count(self, at: Key, expires: int | None = None, size: int = 0) -> None:
        self.progress.changes += 1
        self.progress.written += size
        if at.partition not in HOUSEKEEPING and (expires is None or expires > now_ms() + _ABOUT_TO_EXPIRE):
            self.progress.saw_use = True


async def _scan(store: Backend) -> AsyncIterator[list[Key]]:
    async for keys in store.scan():
        yield [at for at in dict.fromkeys(keys) if at.partition != ledger.PARTITION]


async def _read(store: Backend, rows: Sequence[Key]) -> list[_Stored | None]:
    found, heads = await store.read(_places(rows)), await store.heads(_places(rows))
    return [
        _Stored(at, row, head.expires) if row and head else None
        for at, row, head in zip(rows, found, heads, strict=True)
    ]


def _by_kind(keys: Sequence[Key]) -> list[list[Key]]:
    return [[at for at in keys if at.kind == kind] for kind in ("row", "log", "index")]


def _places(keys: Sequence[Key]) -> list[tuple[str, str]]:
    return [(at.partition, at.key) for at in keys]


async def _all[T](calls: Iterable[Awaitable[T]]) -> list[T]:
    """Makes the calls, a few at once. None is still running when it raises."""
    results: list[T] = []
    for some in batched(calls, _KEYS_AT_ONCE):
        for result in await asyncio.gather(*some, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results
