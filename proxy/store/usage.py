"""The usage ledger: the turns and tokens of each day, tenant, user and model. Its rows never expire.

A row's key is its day and a digest of each name. Its data has the names, and its state the counts, which change by
compare-and-set. One index holds every key, so a tenant's or a user's rows are one range of it for each day.
"""

from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from datetime import date
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from proxy.store import quota
from proxy.store.backend import (
    NEVER,
    AddMember,
    Backend,
    Delete,
    Guard,
    Increment,
    Put,
    RemoveMember,
    Renew,
    Row,
    SetState,
    Transaction,
    Write,
    now_ms,
)
from proxy.store.records import pack_plain, unpack
from proxy.wire.caller import name_digest, short_name
from proxy.wire.codec import decode, encode

MOST_ROWS_A_DAY = 100_000
"""Once a tenant has so many, its further users of that day go unnamed. Callers can make up a name for each turn."""
_PARTITION = "usage"
_INDEX = "rows"
_PAGE = 200
_NOTE_MILLISECONDS = 7 * 86_400_000
"""How long the rows last that only guide later writes. That is longer than any outage that a worker sits out."""
_DAY = slice(0, 10)
_TENANT, _USER, _MODEL = slice(10, 22), slice(22, 34), slice(34, 46)
_NO_USER = name_digest("")


class UsageRow(Struct):
    """What one user of a tenant used of one model on one day."""

    day: str
    """In UTC, as YYYY-MM-DD."""
    tenant: str
    user: str | None
    model: str
    turns: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


class Count(UsageRow):
    """Usage that a worker has yet to add to the ledger."""

    began: int = 0
    """When the earliest of its turns began, as `now_ms` gives. An erasure since then covers it."""
    uncharged: int = 0
    """Those of its tokens that are not in the tenant's sums for the day and the month yet."""


class Batch(NamedTuple):
    """Counts that are added together, and once however often they are sent. A writer sends one batch at a time."""

    writer: str
    number: int
    counts: Sequence[Count]


async def add_usage(backend: Backend, batch: Batch) -> None:
    receipt, counts = f"w{batch.writer}", batch.counts
    erasures = {_erasure_key(count.tenant, user) for count in counts if count.user for user in (count.user, None)}
    keys = {receipt, *erasures}
    for key in map(_key, counts):
        keys.update((key, _without_user(key), _tally_key(key)))
    while _state((rows := await _read(backend, keys))[receipt]) != str(batch.number):
        kept = [count if _keeps_user(count, rows) else replace(count, user=None) for count in counts]
        turns = [count for count in kept if count.turns]
        notes: list[Write] = [Put(receipt, str(batch.number)), _keep_note(receipt)]
        for key, new_rows in Counter(_tally_key(key) for key in map(_key, turns) if not rows[key]).items():
            notes += Increment(key, new_rows), _keep_note(key)
        charges = [(count.tenant, count.user or "", count.day, count.uncharged) for count in kept if count.uncharged]
        first = quota.late_charges(charges, f"{batch.writer}.{batch.number}")
        transaction = Transaction(notes, _unchanged([receipt, *erasures], rows), even_when_full=True, first=first)
        if await backend.apply(_PARTITION, transaction + _adding(turns, rows)):
            return


async def read_usage(
    backend: Backend,
    *,
    tenant: str | None = None,
    user: str | None = None,
    model: str | None = None,
    since: date | None = None,
    until: date | None = None,
) -> AsyncIterator[UsageRow]:
    """The rows that match, from the oldest day on. `since` and `until` are both included."""
    async for keys in _find(backend, tenant, user, model, since, until):
        for key, row in (await _read(backend, keys)).items():
            if row:
                yield _usage_row(key, row)


async def erase_usage(backend: Backend, tenant: str, user: str | None) -> int:
    """Folds a user's rows, or with None every user's, into the tenant's rows with no user. Returns how many."""
    note, erased = _erasure_key(tenant, user), 0
    await backend.apply(_PARTITION, Transaction([Put(note, str(now_ms())), _keep_note(note)], even_when_full=True))
    async for keys in _find(backend, tenant, user):
        erased += await _fold(backend, [key for key in keys if key[_USER] != _NO_USER])
    return erased


async def _fold(backend: Backend, keys: Sequence[str]) -> int:
    while True:
        rows = await _read(backend, {*keys, *map(_without_user, keys)})
        if not (named := {key: replace(_usage_row(key, row), user=None) for key in keys if (row := rows[key])}):
            return 0
        removals = [write for key in named for write in (Delete(key), RemoveMember(key, [_INDEX]))]
        removing = Transaction(removals, _unchanged(named, rows), even_when_full=True, erases=True)
        if await backend.apply(_PARTITION, removing + _adding(named.values(), rows)):
            return len(named)


async def _find(
    backend: Backend,
    tenant: str | None,
    user: str | None,
    model: str | None = None,
    since: date | None = None,
    until: date | None = None,
) -> AsyncIterator[list[str]]:
    """The keys that match, a page at a time."""
    filters = (_TENANT, tenant), (_USER, user), (_MODEL, model)
    wanted = [(part, name_digest(name)) for part, name in filters if name is not None]
    prefix = "" if tenant is None else name_digest(tenant) + ("" if user is None else name_digest(user))
    above, below = f"{since}{prefix}" if since else "", f"{until or ''}~"
    while above < below:
        (page,) = await backend.read_indexes([(_PARTITION, _INDEX)], _PAGE, above=above, below=below)
        if keys := [key for key in page if all(key[part] == digest for part, digest in wanted)]:
            yield keys
        if len(page) < _PAGE:
            return
        # Skip to the range that is wanted, or to the next day if that range has been passed.
        last, start = page[-1], page[-1][_DAY] + prefix
        above = max(last, start) if last < f"{start}~" else f"{last[_DAY]}~"


def _adding(additions: Iterable[UsageRow], rows: dict[str, Row | None]) -> Transaction:
    """Adds to the rows, provided that they are still as they were read."""
    sums: dict[str, list[int]] = {}
    names: dict[str, bytes] = {}
    for usage in additions:
        key = _key(usage)
        added = usage.turns, usage.input_tokens, usage.cached_tokens, usage.output_tokens
        sums[key] = [a + b for a, b in zip(sums.get(key) or _numbers(rows[key]), added, strict=True)]
        if not rows[key]:
            names[key] = pack_plain(encode([usage.tenant, usage.user and short_name(usage.user), usage.model]))
    writes: list[Write] = []
    for key, numbers in sums.items():
        state = " ".join(map(str, numbers))
        if key in names:
            writes += Put(key, state, data=names[key]), Renew(key, NEVER), AddMember(key, [_INDEX])
        else:
            writes.append(SetState(key, state))
    return Transaction(writes, _unchanged(sums, rows))


def _keeps_user(count: Count, rows: dict[str, Row | None]) -> bool:
    if not count.user:
        return False
    erased_at = max(int(_state(rows[_erasure_key(count.tenant, user)]) or 0) for user in (count.user, None))
    tally = rows[_tally_key(key := _key(count))]
    return count.began > erased_at and bool(rows[key] or not tally or tally.number < MOST_ROWS_A_DAY)


def _key(usage: UsageRow) -> str:
    return usage.day + name_digest(usage.tenant) + name_digest(usage.user or "") + name_digest(usage.model)


def _without_user(key: str) -> str:
    return key[: _USER.start] + _NO_USER + key[_MODEL]


def _tally_key(key: str) -> str:
    """Of the row that counts the rows of this one's day and tenant."""
    return f"n{key[: _TENANT.stop]}"


def _erasure_key(tenant: str, user: str | None) -> str:
    """Of the row whose state is the time at which the user, or the whole tenant, was last erased."""
    return f"e{name_digest(tenant)}{'' if user is None else name_digest(user)}"


def _keep_note(key: str) -> Renew:
    return Renew(key, now_ms() + _NOTE_MILLISECONDS)


async def _read(backend: Backend, keys: Iterable[str]) -> dict[str, Row | None]:
    keys = list(keys)
    return dict(zip(keys, await backend.read([(_PARTITION, key) for key in keys]), strict=True))


def _state(row: Row | None) -> str | None:
    return row.state if row else None


def _unchanged(keys: Iterable[str], rows: dict[str, Row | None]) -> list[Guard]:
    return [Guard(key, _state(rows[key])) for key in keys]


def _numbers(row: Row | None) -> list[int]:
    return [*map(int, row.state.split())] if row else [0, 0, 0, 0]


def _usage_row(key: str, row: Row) -> UsageRow:
    tenant, user, model = decode(unpack(row.data))
    return UsageRow(key[_DAY], tenant, user or None, model, *_numbers(row))
