"""Makes the catalog's entries for rows that a release without a catalog has stored."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import aclosing, suppress
from functools import partial
from itertools import batched
from typing import NamedTuple

import msgspec
import zstandard

from proxy.admin.unattributed import noting
from proxy.bounds.holding import Holding
from proxy.store.backend import Guard, Key, Row, StoreError, Transaction
from proxy.store.catalog import Entry, adding, shard_of, user_named_in
from proxy.store.item_rows import RowItems
from proxy.store.pool import POOLED
from proxy.store.reading import read_rows
from proxy.store.records import TurnRecord, inflate_value
from proxy.store.store import Store
from proxy.store.turns import DONE, Address, status_of
from proxy.wire.codec import Json
from proxy.wire.errors import ApiError
from proxy.wire.ids import locate

type Place = tuple[str, str]

_CATALOGUED = re.compile(r"[rci][0-9a-f]{32}")
_AT_ONCE = 50
_FULLEST, _FULLEST_WHEN_URGENT = 0.9, 1.05
"""The share of the store's capacity at which indexing stops."""
_UNREADABLE = (ApiError, msgspec.DecodeError, zstandard.ZstdError)


class _Facts(NamedTuple):
    """What a record says of itself. Only a response names its user and model."""

    created: float = 0
    user: str = ""
    model: str = ""
    status: str = ""
    conversation: str = ""
    """The key of its conversation's head."""


type _Rows = dict[Place, tuple[str, _Facts]]
"""The state and the facts of each."""


class OldRows:
    """Indexes rows that have no entry."""

    def __init__(self, store: Store) -> None:
        self._backend = store.backend
        self._catalog = store.catalog
        self._is_local = store.is_local
        self._overfills = False

    async def index(self, keys: Sequence[Key], *, is_urgent: bool = False) -> int:
        """Gives an entry to each of these that lacks one, and returns how many did.

        Entries take room, and must not be what fills the store. But an erasure, which frees room, has to have them.
        """
        places = [(key.partition, key.key) for key in keys if "." in key.partition and _CATALOGUED.fullmatch(key.key)]
        found = 0
        for some in batched(await self._unlisted(places), _AT_ONCE):
            if rows := await self._read(some):
                await self._check_room(is_urgent)
                found += await self._index(rows)
        return found

    async def _check_room(self, is_urgent: bool) -> None:
        share = 0.0
        with suppress(StoreError):  # Some hosted servers do not tell.
            used, capacity, _ = await self._backend.usage()
            share = used / capacity if capacity else 0
        if share > (_FULLEST_WHEN_URGENT if is_urgent else _FULLEST):
            raise StoreError("too little room for the catalog", full=True)
        # SQLite's reserve is for the deletions themselves.
        self._overfills = is_urgent and bool(share) and not self._is_local

    async def _unlisted(self, places: Sequence[Place]) -> list[Place]:
        sizes = await self._backend.sizes([(shard_of(partition), key) for partition, key in places]) if places else []
        return [place for place, size in zip(places, sizes, strict=True) if not size]

    async def _index(self, rows: _Rows) -> int:
        turns = await self._read([(partition, f"r{key[1:]}") for partition, key in rows if key[0] == "i"])
        # A write of items has the user and the model of the turn that made it, if that is still there.
        for (partition, key), (_, facts) in turns.items():
            rows[partition, f"i{key[1:]}"] = rows[partition, f"i{key[1:]}"][0], facts._replace(status="")
        await self._note_participants([(partition, facts) for (partition, _), (_, facts) in turns.items()])
        added = await asyncio.gather(*(self._add(place, *row) for place, row in rows.items()), return_exceptions=True)
        if failure := next((outcome for outcome in added if isinstance(outcome, BaseException)), None):
            raise failure
        changed = [place for place, is_added in zip(rows, added, strict=True) if not is_added]
        return len(rows) - len(changed) + (await self._index(await self._read(changed)) if changed else 0)

    async def _read(self, places: Sequence[Place]) -> _Rows:
        """Those of the rows that have content."""
        found = {}
        async with aclosing(read_rows(self._backend, places)) as rows:
            async for partition, key, row in rows:
                facts: _Facts | None = _Facts()  # A record that cannot be read is still its tenant's to erase.
                with suppress(*_UNREADABLE), Holding() as held:
                    facts = await _facts(key, row, held)
                if facts is not None:
                    found[partition, key] = row.state, facts
        return found

    async def _note_participants(self, turns: Sequence[tuple[str, _Facts]]) -> None:
        """Lists the conversations of these turns under their users and models."""
        turns = [(partition, facts) for partition, facts in turns if facts.conversation]
        if unlisted := await self._unlisted(list({(partition, facts.conversation) for partition, facts in turns})):
            await self._index(await self._read(unlisted))
        for partition, key, user, model in {
            (partition, facts.conversation, facts.user, facts.model) for partition, facts in turns
        }:
            await self._catalog.change(partition, key, partial(Entry.with_participant, user=user, model=model))

    async def _add(self, place: Place, state: str, facts: _Facts) -> bool:
        """Writes a row's entry. Returns False if the row is no longer in that state."""
        (partition, key), (head,) = place, await self._backend.heads([place])
        if head is None:
            return False
        tenant = Address.of_row(partition, key).tenant
        owner = self._catalog.presumed_owner(tenant, facts.user)
        entry = Entry.new(
            partition,
            key,
            owner,
            head.size,
            head.expires,
            created=facts.created,
            model=facts.model if key[0] == "r" else "",
            status=facts.status,
            is_pooled=POOLED in head.uses.split(),
        )
        first = [*([noting(tenant)] if owner.team == tenant else []), adding(entry)]
        if await self._backend.apply(partition, Transaction((), [Guard(key, state)], self._overfills, first)):
            return True
        # A Cluster has written the entry all the same. The janitor removes it if the row has gone.
        await self._catalog.look_again(partition, [key])
        return False


async def _facts(key: str, row: Row, held: Holding) -> _Facts | None:
    """None stands for a write whose items have all been deleted."""
    if key[0] == "c":
        return _Facts((await inflate_value(row.data, Json, held))["created_at"])
    if key[0] == "i":
        items = await RowItems.read(row, held)
        return _Facts() if items.first or any(items.present()) else None
    response = (await inflate_value(row.data, TurnRecord, held)).response
    conversation = locate((response.get("conversation") or {}).get("id", ""), "conv")
    return _Facts(
        response.get("created_at", 0),
        user_named_in(response),
        response.get("model", ""),
        response.get("status", "") if status_of(row) == DONE else status_of(row),
        f"c{conversation.turn}" if conversation else "",
    )
