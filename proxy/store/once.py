"""Work that is done once for a tenant, whichever replicas are asked for it.

The first to ask claims a row, does the work and records its outcome there. A repeat waits for that outcome. Only if
the claimant's worker is lost does the outcome stay unknown.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, suppress
from os import urandom
from typing import Any, NamedTuple, Self

from proxy.settings import DAY
from proxy.store.backend import Delete, Guard, Publish, Put, Renew, Row, StoreError, Transaction, Write, now_ms
from proxy.store.doubt import PATIENCE_SECONDS, until_stored
from proxy.store.records import pack_value, unpack_value
from proxy.store.store import Store
from proxy.store.turns import DONE

type Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]

_RUNNING = "running"
_POLL_SECONDS = 0.5


class ClaimRow(NamedTuple):
    """The row of one piece of work. Its key is also the topic that says when a claim on it has ended."""

    partition: str
    key: str


class OtherClaim(NamedTuple):
    """Another's claim as it was read. Its state is a status, the claim's token and the claimant's worker."""

    state: str
    data: bytes

    @property
    def is_done(self) -> bool:
        return self.state.startswith(DONE)

    @property
    def token(self) -> str:
        return self.state.split()[1]

    @property
    def worker(self) -> str:
        return self.state.split()[2]

    def note[T](self, kind: type[T]) -> T:
        """What the claimant has written: its progress, or its outcome."""
        return unpack_value(self.data, kind)


def _finished(state: str) -> str:
    return state.replace(_RUNNING, DONE, 1)


class OwnClaim:
    """The right to do the work. When it ends it records `outcome`, or with none it leaves the work to the next."""

    def __init__(self, store: Store, spawn: Spawn, place: ClaimRow, lifetime: float) -> None:
        self.outcome: object = None
        self.state = f"{_RUNNING} {urandom(8).hex()} {store.presence.worker}"
        self._store = store
        self._spawn = spawn
        self._place = place
        self._lifetime = lifetime
        self._presence = AsyncExitStack()
        self._ends_after: list[asyncio.Future[Any]] = []
        self._ending: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.wait([self.end()], timeout=1)  # A slow store holds up no reply: repeats wait for it.

    async def take(self, note: object, replacing: str | None) -> OtherClaim | None:
        """Writes the claim, if the row is absent or in the state `replacing`. Otherwise returns what is there."""
        await self._presence.enter_async_context(self._store.presence.shown())
        attempt = asyncio.create_task(self._write_first(note, replacing))
        self.end_after(attempt)
        try:
            other = await asyncio.shield(attempt)
        except BaseException as error:
            if isinstance(error, StoreError) and not error.in_doubt:
                await self._presence.aclose()
            else:
                self.end()  # It may have been written, and would then keep every repeat waiting.
            raise
        if other:
            await self._presence.aclose()
        return other

    async def _write_first(self, note: object, replacing: str | None) -> OtherClaim | None:
        partition, key = self._place
        # However short the outcome's life, the claim must not expire under the work.
        writes = [Put(key, self.state, data=await pack_value(note)), _renew(key, max(self._lifetime, DAY))]
        while not await self._store.backend.apply(partition, Transaction(writes, [Guard(key, replacing)])):
            (row,) = await self._store.backend.read([self._place])
            if row:
                return (
                    None if row.state == self.state else OtherClaim(row.state, row.data)
                )  # A write can be sent twice.
            replacing = None
        return None

    async def update(self, note: object) -> bool:
        """Records progress. Returns False if the claim was taken over, because this worker seemed lost."""
        return await self._apply([Put(self._place.key, self.state, data=await pack_value(note))])

    async def holds(self) -> bool:
        (row,) = await self._store.backend.read([self._place])
        return row is not None and row.state == self.state

    def end_after(self, work: asyncio.Future[Any]) -> None:
        """Keeps the claim until `work` is over, even if it is ended sooner."""
        self._ends_after.append(work)

    def end(self) -> asyncio.Task[None]:
        """Ends the claim, in a task that goes on through an outage of the store."""
        self._ending = self._ending or self._spawn(self._end())
        return self._ending

    async def _end(self) -> None:
        key = self._place.key
        async with self._presence:
            await asyncio.gather(*self._ends_after, return_exceptions=True)
            writes: list[Write] = [Delete(key)]
            if self.outcome is not None:
                data = await pack_value(self.outcome)
                writes += [Put(key, _finished(self.state), data=data), _renew(key, self._lifetime)]
            await until_stored(lambda: self._apply([*writes, Publish(key)]))

    async def _apply(self, writes: list[Write]) -> bool:
        transaction = Transaction(writes, [Guard(self._place.key, self.state)], even_when_full=True)
        return await self._store.backend.apply(self._place.partition, transaction)


def _renew(key: str, seconds: float) -> Renew:
    return Renew(key, now_ms() + int(seconds * 1000))


class Once:
    """Claims work, and waits for the work of others."""

    def __init__(self, store: Store, spawn: Spawn) -> None:
        self._store = store
        self._spawn = spawn

    async def claim(
        self, place: ClaimRow, note: object, lifetime: float, replacing: OtherClaim | None = None
    ) -> OwnClaim | OtherClaim:
        """Claims the work, or returns the record of whoever has. `replacing` is a claim whose worker was lost.

        The outcome is kept for `lifetime` seconds.
        """
        claim = OwnClaim(self._store, self._spawn, place, lifetime)
        return await claim.take(note, replacing.state if replacing else None) or claim

    async def read(self, places: Sequence[ClaimRow]) -> list[OtherClaim | None]:
        return [_record(row) for row in await self._store.backend.read(places)]

    async def wait(self, place: ClaimRow, record: OtherClaim) -> OtherClaim | None:
        """Waits for a claim to end. Returns None if it was given up, and a record that is not done if it was lost."""
        if record.is_done:
            return record
        changed, read_at = asyncio.Event(), time.monotonic()
        with self._store.pubsub.watch(place.key, changed.set):
            while True:
                changed.clear()
                try:
                    # In this order, so that all that a lost worker wrote is seen.
                    lost = await self._store.presence.is_lost(record.worker)
                    (found,) = await self.read([place])
                except StoreError:
                    if time.monotonic() - read_at > PATIENCE_SECONDS:
                        raise
                else:
                    if found is None or found.token != record.token:
                        return None
                    if lost or found.is_done:
                        return found
                    read_at = time.monotonic()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await changed.wait()

    async def overwrite(self, places: Sequence[ClaimRow], outcome: object) -> None:
        """Replaces the outcome of whatever work has been claimed at `places`. The work still counts as done."""
        data = await pack_value(outcome)
        for place, found in zip(places, await self.read(places), strict=True):
            record = found
            while record and not (record.is_done and record.data == data):
                writes = [Put(place.key, _finished(record.state), data=data), Publish(place.key)]
                transaction = Transaction(writes, [Guard(place.key, record.state)], even_when_full=True)
                await self._store.backend.apply(place.partition, transaction)
                (record,) = await self.read([place])


def _record(row: Row | None) -> OtherClaim | None:
    return OtherClaim(row.state, row.data) if row else None
