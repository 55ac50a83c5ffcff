"""Passes over the whole store, which find the rows that an older release wrote without an entry in the catalog.

Such a release leaves no other trace, and may write during a rolling upgrade or after a rollback. So no pass is the
last, and an erasure needs a recent one. A short pass is each worker's own affair and writes nothing of itself. A long
one is throttled, and made by one worker for all.
"""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

import msgspec

from proxy.admin.old_rows import OldRows
from proxy.admin.unattributed import PARTITION
from proxy.observe.logs import Fields, log
from proxy.settings import DAY
from proxy.store.backend import Delete, Guard, Put, Renew, StoreError, Transaction, Write, now_ms
from proxy.store.store import Store
from proxy.wire.codec import encode
from proxy.wire.errors import ApiError

SHORT_SECONDS = 1.0
WAIT_SECONDS = 5.0
"""How long a request waits for a pass."""
LEAST_PAUSE_SECONDS = 2.0
_TIMES_ITS_LENGTH = 100
"""How long a long pass that found nothing is trusted, and the least pause after any such pass."""
_LONGEST_TRUST_SECONDS = 3600
_REST, _REST_WHEN_AWAITED = 4, 1
"""How many times as long as it has worked a long pass then rests."""
_CLAIM, _LAST = "claim", "pass"
_CLAIM_SECONDS = 15
_POLL_SECONDS = 1.0
_FAULT_SECONDS = 300


class Pass(NamedTuple):
    """A complete pass. Its times are seconds since the Unix epoch."""

    began: float
    ended: float
    found: int
    """How many rows it indexed."""

    @property
    def seconds(self) -> float:
        return self.ended - self.began

    def covers(self, moment: float) -> bool:
        """Whether it is safe to take all that was stored before `moment` for indexed."""
        trusted_until = self.ended + min(_TIMES_ITS_LENGTH * self.seconds, _LONGEST_TRUST_SECONDS)
        is_too_long_to_wait_for = self.seconds > WAIT_SECONDS / 2
        return self.began >= moment or (is_too_long_to_wait_for and not self.found and moment < trusted_until)


class Indexer:
    """Makes the passes, and tells whether the catalog can be taken for whole."""

    def __init__(self, store: Store) -> None:
        self._backend = store.backend
        self._worker = store.presence.worker
        self._rows = OldRows(store)
        self._started = self._found_at = time.time()
        self._last: Pass | None = None
        """The latest that began after this worker started."""
        self._asked_at = 0.0
        self._claimed_at = 0.0
        self._is_full = False
        self._asked = asyncio.Event()
        self._passed = asyncio.Event()

    @property
    def is_indexing(self) -> bool:
        """Whether a listing may lack old rows."""
        return self._last is None or bool(self._last.found)

    async def catch_up(self) -> None:
        """Returns once all that is stored can be found. Raises a 503 if that takes more than a moment."""
        self._asked_at = asked_at = time.time()
        with suppress(TimeoutError):
            async with asyncio.timeout(WAIT_SECONDS):
                while not (self._last and self._last.covers(asked_at)):
                    self._asked.set()
                    await self._passed.wait()
                return
        await self._backend.heads([(PARTITION, _LAST)])  # If the store is away, that is the better answer.
        message = "The gateway is searching its store for records of an older release. Send the request again."
        if self._is_full:
            message = "The store has records of an older release, and no room to index them. Make room first."
        raise ApiError(503, "store_indexing", message, retry_after=10)

    async def run(self) -> None:
        while True:
            self._asked.clear()
            if not self._is_awaited and (pause := self._next_due() - time.time()) > 0:
                await self._rest(pause)
                continue
            try:
                if made := await self._next_pass():
                    self._accept(made)
                    continue
            except StoreError as error:
                self._is_full = error.code == "store_full"
                if self._is_full:
                    log.warning("Records of an older release are not being indexed: the store has too little room")
                    await self._rest(_FAULT_SECONDS)
            except Exception:
                log.exception("Indexing failed")
                await self._rest(_FAULT_SECONDS)
            await asyncio.sleep(_POLL_SECONDS)

    async def _rest(self, seconds: float) -> None:
        """Sleeps, until a request asks for a pass."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._asked.wait(), seconds)

    @property
    def _is_awaited(self) -> bool:
        return bool(self._asked_at) and not (self._last and self._last.covers(self._asked_at))

    def _next_due(self) -> float:
        """The pauses double for as long as nothing is found."""
        if (last := self._last) is None:
            return 0
        pause = 0 if last.found else max(_TIMES_ITS_LENGTH * last.seconds, last.ended - self._found_at)
        return last.ended + max(pause, LEAST_PAUSE_SECONDS)

    def _accept(self, made: Pass) -> None:
        self._last, self._is_full = made, False
        if made.found:
            self._found_at = made.ended
        self._passed.set()
        self._passed.clear()

    async def _next_pass(self) -> Pass | None:
        """A pass of this worker's or another's, or None while another is making one."""
        claim, last = await self._backend.heads([(PARTITION, _CLAIM), (PARTITION, _LAST)])
        shared = msgspec.json.decode(last.state, type=Pass) if last else None
        # One that seems to be from the future is of a clock that runs ahead, and would cover what it has not seen.
        if shared and (self._last.began if self._last else self._started) < shared.began <= time.time():
            return shared
        return None if claim and claim.state != self._worker else await self._make_pass()

    async def _make_pass(self) -> Pass | None:
        began, found, rested_at, self._claimed_at = time.time(), 0, time.monotonic(), 0
        async for keys in self._backend.scan():
            found += await self._rows.index(keys, is_urgent=self._is_awaited)
            if time.time() - began > SHORT_SECONDS:
                if not await self._claim():
                    return None
                rest = (time.monotonic() - rested_at) * (_REST_WHEN_AWAITED if self._is_awaited else _REST)
                await asyncio.sleep(min(rest, _CLAIM_SECONDS / 3))
            rested_at = time.monotonic()
        made = Pass(began, time.time(), found)
        if self._claimed_at:
            kept_until = now_ms() + 7 * DAY * 1000
            await self._write([Put(_LAST, encode(made).decode()), Renew(_LAST, kept_until), Delete(_CLAIM)])
        if found:
            log.info(Fields("indexed", {"rows": found, "seconds": round(made.seconds, 1)}))
        return made

    async def _claim(self) -> bool:
        """Takes or keeps the right to make a long pass."""
        if time.time() - self._claimed_at < _CLAIM_SECONDS / 5:
            return True
        writes = [Put(_CLAIM, self._worker), Renew(_CLAIM, now_ms() + _CLAIM_SECONDS * 1000)]
        if await self._write(writes, Guard(_CLAIM, self._worker)) or await self._write(writes, Guard(_CLAIM, None)):
            self._claimed_at = time.time()
            return True
        return False

    async def _write(self, writes: list[Write], *guards: Guard) -> bool:
        return await self._backend.apply(PARTITION, Transaction(writes, guards, even_when_full=True))
