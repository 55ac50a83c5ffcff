"""The memory that requests may hold between them, and each one's reservation of it.

Code that is about to hold something large calls `reserve` first. That finds the request's reservation in a context
variable, which the request's tasks inherit.
"""

import asyncio
from contextvars import ContextVar, Token
from typing import Self

from proxy.bounds.shared_limit import SharedLimit
from proxy.settings import MIB, LiveSettings
from proxy.wire.errors import ApiError, LimitExceeded

WAIT_SECONDS = 3
MAX_WAITING = 256
_LARGE = MIB

_current: "ContextVar[Reservation | None]" = ContextVar("reservation", default=None)


class MemoryBudget:
    """A worker's memory for requests. One that finds no room waits briefly, and is then refused."""

    def __init__(self, settings: LiveSettings) -> None:
        self.limit = SharedLimit(settings, lambda current: current.memory_plan().requests)
        self._queue = SharedLimit(settings, lambda _: MAX_WAITING)
        self._waiting: dict[asyncio.Future[None], tuple[Reservation, int]] = {}

    def reservation(self, tenant: str) -> "Reservation":
        return Reservation(self, tenant)

    async def wait_for_room(self, reservation: "Reservation", size: int) -> None:
        """Adds `size` to a reservation as soon as that fits, or raises."""
        tenant = reservation.tenant
        if reservation.size + size > self.limit.most_for_one:
            message = "The request needs more memory than this gateway gives one request; see --max-memory."
            raise ApiError(413, "request_too_large", message)
        # Requests that each hold much and wait for more would wait for one another. One waits, and the rest make room.
        blocked = reservation.size > _LARGE and any(
            other.tenant == tenant and other.size > _LARGE for other, _ in self._waiting.values()
        )
        if blocked or not self._queue.has_room(tenant):
            raise self.refusal(size)
        granted = asyncio.get_running_loop().create_future()
        self._waiting[granted] = reservation, size
        self._queue.add(tenant)
        try:
            await asyncio.wait([granted], timeout=WAIT_SECONDS)
        finally:
            del self._waiting[granted]
            self._queue.add(tenant, -1)
        if not granted.done():
            raise self.refusal(size)

    def refusal(self, size: int) -> LimitExceeded:
        """A 503 if the worker has no room for `size` bytes, or a 429 if only the tenant has none."""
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

    __slots__ = ("_budget", "_holders", "_token", "size", "tenant")

    def __init__(self, budget: MemoryBudget, tenant: str) -> None:
        self.tenant = tenant
        self.size = 0
        self._budget = budget
        self._holders = 1

    def __enter__(self) -> Self:
        self._token: Token[Reservation | None] = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        self.release()

    def retain(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.shrink(self.size)

    def try_grow(self, size: int) -> bool:
        """Adds `size` if there is room now. A task that has outlived the reservation is not counted."""
        if self._holders:
            if not self._budget.limit.has_room(self.tenant, size):
                return False
            self._budget.limit.add(self.tenant, size)
            self.size += size
        return True

    async def grow(self, size: int) -> None:
        """Adds `size`, after a short wait if need be. Raises a 429 or 503, or a 413 if it could never fit."""
        if not self.try_grow(size):
            await self._budget.wait_for_room(self, size)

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


def unreserve(size: int) -> None:
    """Gives back, before the request ends, bytes that `reserve` took."""
    if reservation := _current.get():
        reservation.shrink(size)
