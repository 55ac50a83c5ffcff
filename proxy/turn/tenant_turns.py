"""Holds each tenant to its `max_turns`, across all workers and replicas."""

import asyncio
from contextlib import suppress

from proxy.settings import LiveSettings, Settings
from proxy.store import turn_counts
from proxy.store.backend import StoreError
from proxy.store.store import Store
from proxy.store.turn_counts import TurnCounts
from proxy.tasks import TaskPool

STORE_SECONDS = 3
"""How long a turn waits for the store to count it. After that, only the worker's own count holds."""
_RETRY_SECONDS = 0.25


class TurnSemaphore:
    """This worker's end of one tenant's semaphore in the store.

    One task does all its writing, so turns that start or end at the same time share a write.
    """

    def __init__(self, tenant_name: str, store: Store, tasks: TaskPool) -> None:
        self.limit = 0
        self._tenant_name = tenant_name
        self._store = store
        self._tasks = tasks
        self._held = 0
        self._stored: TurnCounts = {}
        """The row as it was last seen."""
        self._lost: set[str] = set()
        self._acquiring: list[asyncio.Future[bool]] = []
        self._written = asyncio.Event()
        """Set when the next write has been made."""
        self._changed = asyncio.Event()
        self._writer: asyncio.Task[None] | None = None
        self._store_is_away = False

    async def acquire(self) -> bool:
        """Takes one of the tenant's places, and returns False if none is free."""
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._acquiring.append(answer)
        self._note_change()
        try:
            if not self._store_is_away:
                await asyncio.wait([answer], timeout=STORE_SECONDS)
        except asyncio.CancelledError:
            if not answer.cancel() and answer.result():
                self._held -= 1
            self._note_change()
            raise
        if not answer.done():
            self._go_on_without_store()
        return answer.result()

    async def release(self) -> None:
        """Frees a place, and returns once the other workers can take it."""
        self._held -= 1
        self._note_change()
        if not self._store_is_away:
            with suppress(TimeoutError):
                async with asyncio.timeout(STORE_SECONDS):
                    await self._written.wait()

    async def is_full(self) -> bool:
        """Whether `acquire` would fail now. A store that does not answer refuses nobody."""
        with suppress(StoreError, TimeoutError):
            if not self._store_is_away:
                async with asyncio.timeout(STORE_SECONDS):
                    return sum((await self._read()).values()) >= self.limit
        return False

    def reconcile(self, stored: TurnCounts, lost: set[str]) -> None:
        """Has the row written again if it counts a lost worker, or is wrong about this one."""
        self._lost = lost
        if not lost.isdisjoint(stored) or stored.get(self._store.presence.worker, 0) != self._held:
            self._note_change()

    def _note_change(self) -> None:
        self._changed.set()
        self._writer = self._writer or self._tasks.spawn(self._keep_writing())

    def _go_on_without_store(self) -> None:
        self._store_is_away = True
        self._answer(self._acquiring, len(self._acquiring))
        self._written.set()
        self._changed.set()

    def _answer(self, acquiring: list[asyncio.Future[bool]], granted: int) -> None:
        """Gives a place to the first `granted` of those who asked, and refuses the rest."""
        for index, answer in enumerate(acquiring):
            if not answer.done():
                answer.set_result(index < granted)
                self._held += index < granted
        self._acquiring = [answer for answer in self._acquiring if not answer.done()]

    async def _keep_writing(self) -> None:
        while self._changed.is_set():
            try:
                async with self._store.presence.shown():
                    while self._held or self._changed.is_set():
                        await self._changed.wait()
                        await self._write()
            except StoreError:
                self._go_on_without_store()
                await asyncio.sleep(_RETRY_SECONDS)
        self._writer = None

    async def _read(self) -> TurnCounts:
        return (await turn_counts.read(self._store.backend, [self._tenant_name]))[0]

    async def _write(self) -> None:
        """Stores this worker's count, with as many of the turns that are asking as there is room for."""
        self._changed.clear()
        written, self._written = self._written, asyncio.Event()
        acquiring, worker, is_fresh = self._acquiring.copy(), self._store.presence.worker, False
        try:
            while True:
                counts = {name: n for name, n in self._stored.items() if name != worker and name not in self._lost}
                acquiring = [answer for answer in acquiring if not answer.done()]
                granted = max(min(len(acquiring), self.limit - sum(counts.values()) - self._held), 0)
                if self._held + granted:
                    counts[worker] = self._held + granted
                if counts == self._stored:
                    if is_fresh:
                        break
                elif await turn_counts.replace(self._store.backend, self._tenant_name, self._stored, counts):
                    break
                self._stored, is_fresh = await self._read(), True
        finally:
            written.set()
        self._stored, self._store_is_away = counts, False
        self._answer(acquiring, granted)


class TenantTurns:
    """The semaphore of each tenant that has a `max_turns`. The others cost nothing."""

    def __init__(self, store: Store, tasks: TaskPool, settings: LiveSettings) -> None:
        self._store = store
        self._tasks = tasks
        self._limited: dict[str, TurnSemaphore] = {}
        self._made: dict[str, TurnSemaphore] = {}
        """With those whose limit has been lifted, since turns may still hold their places when it comes back."""
        settings.subscribe(self._load)

    def _load(self, settings: Settings) -> None:
        self._limited = {}
        for name, policy in settings.tenant.items():
            if policy.max_turns:
                semaphore = self._made.get(name) or TurnSemaphore(name, self._store, self._tasks)
                semaphore.limit = policy.max_turns
                self._limited[name] = self._made[name] = semaphore

    def semaphore(self, tenant_name: str) -> TurnSemaphore | None:
        return self._limited.get(tenant_name)

    async def reconcile(self) -> None:
        """Frees the places of workers that are lost, and writes back any of this worker's that the store has lost."""
        if limited := self._limited:
            with suppress(StoreError):
                rows = await turn_counts.read(self._store.backend, list(limited))
                workers = {worker for counts in rows for worker in counts}
                lost = {worker for worker in workers if await self._store.presence.is_lost(worker)}
                for semaphore, counts in zip(limited.values(), rows, strict=True):
                    semaphore.reconcile(counts, lost)
