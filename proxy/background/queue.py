"""This worker's queue of background turns."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from time import perf_counter

from proxy.bounds.shared_limit import SharedLimit
from proxy.observe import metrics
from proxy.observe.report import TurnReport
from proxy.settings import LiveSettings
from proxy.wire.caller import Caller
from proxy.wire.errors import LimitExceeded

RETRY_SECONDS = 0.5
"""How often a tenant that its limits hold back asks again. Room can come from another replica, or with time."""


class _Line:
    """One tenant's turns. They start in order, so only the first that is waiting asks for a slot or reads the store."""

    def __init__(self) -> None:
        self.front = asyncio.Lock()
        self.turn_ended = asyncio.Event()


class BackgroundQueue:
    """Bounds the background turns that a worker holds, and shares its `max_background` slots among their tenants."""

    def __init__(self, settings: LiveSettings) -> None:
        self._places = SharedLimit(settings, lambda current: current.max_background + current.max_queued)
        # A slot that is kept idle costs work, and one that is taken only makes another tenant wait its turn.
        self._slots = SharedLimit(settings, lambda current: current.max_background, named_only=True)
        self._lines: dict[str, _Line] = {}
        self._asking: dict[str, asyncio.Event] = {}
        """The tenants that are waiting for a slot, in the order in which they asked."""
        self.slot_freed = asyncio.Event()

    def can_start(self, tenant: str) -> bool:
        """Whether a turn of the tenant's would get a slot now, with none of its others waiting before it."""
        line = self._lines.get(tenant)
        return self._slots.has_room(tenant) and not (line and line.front.locked())

    @property
    def free_slots(self) -> int:
        return self._slots.capacity - self._slots.used

    @contextmanager
    def place(self, caller: Caller) -> Iterator[None]:
        """Holds a place for a turn, waiting or running, or raises a 429."""
        tenant, places = caller.account, self._places
        if not places.has_room(tenant):
            message = "The background queue is full." if places.is_full() else "Your share of the queue is full."
            raise LimitExceeded("max_queued", message, retry_after=5)
        places.add(tenant)
        self._lines.setdefault(tenant, _Line())
        try:
            yield
        finally:
            places.add(tenant, -1)
            if not places.held_by(tenant):
                del self._lines[tenant]

    @asynccontextmanager
    async def slot(self, report: TurnReport, try_to_start: Callable[[], Awaitable[bool]]) -> AsyncIterator[None]:
        """Waits until a turn that has a place has a slot too, and `try_to_start` agrees. Its report gets the wait."""
        tenant, waiting_since = report.caller.account, perf_counter()
        line = self._lines[tenant]
        with metrics.background_turns("queued").track_inprogress():
            async with line.front:
                while not await self._start(tenant, line, try_to_start):
                    with suppress(TimeoutError):
                        async with asyncio.timeout(RETRY_SECONDS):
                            await line.turn_ended.wait()
        try:
            with metrics.background_turns("running").track_inprogress():
                report.queued = perf_counter() - waiting_since
                yield
        finally:
            self._give_back(tenant)
            line.turn_ended.set()
            self.slot_freed.set()

    async def _start(self, tenant: str, line: _Line, try_to_start: Callable[[], Awaitable[bool]]) -> bool:
        """Waits for a slot, and keeps it only if the turn starts."""
        granted = self._asking[tenant] = asyncio.Event()
        started = False
        try:
            self._grant()
            await granted.wait()
            line.turn_ended.clear()
            started = await try_to_start()
        finally:
            if not granted.is_set():
                del self._asking[tenant]
            elif not started:
                self._give_back(tenant)
        return started

    def _give_back(self, tenant: str) -> None:
        self._slots.add(tenant, -1)
        self._grant()

    def _grant(self) -> None:
        """Gives each free slot to the tenant that has fewest, and among equals to the one that asked first."""
        slots = self._slots
        while self._asking and slots.has_room(tenant := min(self._asking, key=slots.held_by)):
            slots.add(tenant)
            self._asking.pop(tenant).set()
