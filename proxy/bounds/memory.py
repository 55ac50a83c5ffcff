"""The memory that requests may hold between them, and each one's reservation of it.

Code that is about to hold something large calls `reserve` first. That finds the request's reservation in a context
variable, which the request's tasks inherit. So a task that other requests share, or that must never be refused, is
started in an empty `Context`.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar, Token
from typing import Self

from proxy.bounds.shared_limit import SharedLimit
from proxy.settings import MIB, LiveSettings
from proxy.wire.errors import ApiError, LimitExceeded

WAIT_SECONDS = 3
MAX_WAITING = 128
PER_REQUEST = 64 * 1024
"""What any request holds: its connection, its tasks and its connection to an engine."""
COSTLY = 5 * MIB
"""The most that a request may hold before its key has been checked."""

_STRANGERS = ""
"""The tenant of all requests whose key has not been checked. Anyone can make up keys, so they share one small part."""
_STRANGERS_PART = 8

_current: "ContextVar[Reservation | None]" = ContextVar("reservation", default=None)

type Verify = Callable[[], Awaitable[None]]


class MemoryBudget:
    """A worker's memory for requests. One that finds no room waits briefly, and is then refused."""

    def __init__(self, settings: LiveSettings) -> None:
        self.limit = SharedLimit(settings, lambda current: current.memory_plan().requests)
        self._queue = SharedLimit(settings, lambda _: MAX_WAITING)
        self._waiting: dict[asyncio.Future[None], tuple[Reservation, int]] = {}
        self.overdraft = asyncio.Lock()
        """Held by the one request that may go past the limit, because it is ending other work."""

    def reservation(self, tenant: str, verify: Verify | None = None) -> "Reservation":
        """An empty reservation. `verify` checks a key that has not been yet, and is called before much is reserved."""
        return Reservation(self, tenant, verify)

    async def wait_for_room(self, reservation: "Reservation", size: int, *, patient: bool) -> None:
        """Adds `size` to a reservation as soon as that fits, or raises."""
        tenant, room = reservation.tenant, self.limit.most_for_one - reservation.size
        if size > room:
            message = "The request needs more memory than this gateway gives one request; see --max-memory."
            raise ApiError(413, "request_too_large", message)
        # Requests that each hold much and need more would wait for one another. The newest gives up its part.
        if reservation.size > COSTLY:
            room -= sum(other.size for other, _ in self._waiting.values() if other.tenant == tenant)
        if not patient or size > room or not self._queue.has_room(tenant):
            raise self._refusal(size)
        granted = asyncio.get_running_loop().create_future()
        self._waiting[granted] = reservation, size
        self._queue.add(tenant)
        try:
            await asyncio.wait([granted], timeout=WAIT_SECONDS)
        finally:
            del self._waiting[granted]
            self._queue.add(tenant, -1)
        if not granted.done():
            raise self._refusal(size)

    def _refusal(self, size: int) -> LimitExceeded:
        if self.limit.is_full(size):
            message = "This gateway has no memory free for the request."
            return LimitExceeded("max_memory", message, retry_after=1, status=503, code="server_is_overloaded")
        return LimitExceeded("max_memory", "Your requests hold your share of this gateway's memory.", retry_after=1)

    def give_back(self, tenant: str, size: int) -> None:
        self.limit.add(tenant, -size)
        for granted, (reservation, wanted) in self._waiting.items():
            if not granted.done() and reservation.try_grow(wanted):
                granted.set_result(None)


class Reservation:
    """The bytes that one request holds.

    Within `with`, it is the one that `reserve` adds to. Work that outlives its request calls `retain`, and the bytes
    are given back when every holder has called `release`.
    """

    __slots__ = (
        "_budget",
        "_holders",
        "_is_overdrawn",
        "_owner",
        "_token",
        "_verify",
        "may_overdraw",
        "size",
        "tenant",
    )

    def __init__(self, budget: MemoryBudget, tenant: str, verify: Verify | None) -> None:
        self.tenant = _STRANGERS if verify else tenant
        self.size = 0
        self.may_overdraw = self._is_overdrawn = False
        self._budget = budget
        self._owner = tenant
        self._verify = verify
        self._holders = 1

    def __enter__(self) -> Self:
        self._token: Token[Reservation | None] = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        self.release()

    def sibling(self) -> "Reservation":
        """Another, empty, for the same caller."""
        return Reservation(self._budget, self._owner, self._verify)

    def retain(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.shrink(self.size)
            if self._is_overdrawn:
                self._budget.overdraft.release()

    def try_grow(self, size: int) -> bool:
        """Adds `size` if there is room now."""
        limit = self._budget.limit
        if self._verify and (
            self.size + size > COSTLY or limit.held_by(_STRANGERS) + size > limit.capacity // _STRANGERS_PART
        ):
            return False
        if fits := limit.has_room(self.tenant, size):
            self.count(size)
        return fits

    def count(self, size: int) -> None:
        """Adds bytes that are held already, room or no room. A task that has outlived the reservation adds nothing."""
        if self._holders:
            self._budget.limit.add(self.tenant, size)
            self.size += size

    async def grow(self, size: int, *, patient: bool = True) -> None:
        """Adds `size`, after a short wait if need be. Raises a 429 or 503, or a 413 if it could never fit."""
        if self.try_grow(size):
            return
        await self.verify()
        if self.try_grow(size):
            return
        if self.may_overdraw and self._holders and not self._is_overdrawn:
            with suppress(TimeoutError):
                async with asyncio.timeout(WAIT_SECONDS):
                    self._is_overdrawn = await self._budget.overdraft.acquire()
        if self._is_overdrawn:
            self.count(size)
        else:
            await self._budget.wait_for_room(self, size, patient=patient)

    async def resize(self, size: int) -> None:
        if size > self.size:
            await self.grow(size - self.size)
        else:
            self.shrink(self.size - size)

    async def verify(self) -> None:
        """Has the caller's key checked, unless it has been. The bytes then count as its tenant's."""
        if self._verify:
            await self._verify()
            self.shrink(held := self.size)
            self.tenant, self._verify = self._owner, None
            self.count(held)

    def shrink(self, size: int) -> None:
        size = min(size, self.size)
        self.size -= size
        self._budget.give_back(self.tenant, size)


def current_reservation() -> Reservation:
    """The reservation of the request that is being served."""
    if (reservation := _current.get()) is None:
        raise RuntimeError("no request is being served")
    return reservation


async def reserve(size: int) -> None:
    """Adds `size` bytes to the current request's reservation until it ends. Outside a request it does nothing."""
    if (reservation := _current.get()) and not reservation.try_grow(size):
        await reservation.grow(size)


async def reserve_or_refuse(size: int) -> None:
    """As `reserve`, for bytes that have been taken already. It does not wait, since only a refusal frees them."""
    if reservation := _current.get():
        await reservation.grow(size, patient=False)


def count_without_refusing(size: int) -> None:
    """Counts bytes of work that is not to be refused halfway. They leave less room for new requests."""
    if reservation := _current.get():
        reservation.count(size)


async def verify_key() -> None:
    """Has the current request's key checked, unless it has been. Work that is costly but small calls this first."""
    if reservation := _current.get():
        await reservation.verify()


def unreserve(size: int) -> None:
    """Gives back, before the request ends, bytes that `reserve` took."""
    if reservation := _current.get():
        reservation.shrink(size)
