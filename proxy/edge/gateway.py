"""One running gateway: how its parts are put together, and their life from the start to the drain."""

import asyncio
from contextlib import suppress

from starlette.types import ASGIApp

from proxy.admin.admin import Admin
from proxy.background import recovery
from proxy.background.queue import BackgroundQueue
from proxy.background.runner import BackgroundRunner
from proxy.background.tail import LogTailer
from proxy.bounds.cache import Cache
from proxy.bounds.memory import MemoryBudget
from proxy.edge import reloading
from proxy.edge.auth import Authenticator, TenantOf
from proxy.edge.unstored import UnstoredCache
from proxy.engines import scheduler
from proxy.engines.auth import UpstreamAuth
from proxy.engines.engine import app_engine
from proxy.engines.fleet import Fleet
from proxy.engines.router import Router
from proxy.history.cache import HistoryCache
from proxy.history.documents import DocumentReader
from proxy.history.input import InputReader
from proxy.history.item_reader import ItemReader
from proxy.history.listing_cache import ListingCache
from proxy.history.loader import HistoryLoader
from proxy.history.replays import ReplayCache
from proxy.observe import metrics
from proxy.observe.tracing import open_tracer
from proxy.settings import LiveSettings, Settings
from proxy.store import janitor
from proxy.store.store import Store
from proxy.tasks import TaskPool
from proxy.tools.registry import HOSTED_TOOLS, ToolRegistry
from proxy.turn.admission import Admission
from proxy.turn.limits import Limits
from proxy.turn.plan import Planner
from proxy.turn.resources import TurnResources
from proxy.turn.toolsets import ToolsetCache

_HOUSEKEEPING_SECONDS = 2
_STOP_SECONDS = 4
"""How long turns that a shutdown has stopped get to store themselves and send their terminal event."""


class Gateway:
    """All the long-lived objects of one worker. They are made here, and each is given only the others that it uses."""

    def __init__(
        self,
        settings: Settings,
        *,
        inner_app: ASGIApp | None = None,
        tenant_of: TenantOf | None = None,
        registry: ToolRegistry = HOSTED_TOOLS,
    ) -> None:
        """With an `inner_app` it is middleware, and that app is its one engine."""
        self.settings = live = LiveSettings(settings)
        self.draining = False
        self._tracer = open_tracer(settings)
        self._tasks = TaskPool()
        self.store = store = Store(live)

        self.fleet = Fleet(live, only=None if inner_app is None else app_engine(inner_app, settings.engine_kind))
        self.upstream_auth = UpstreamAuth(self.fleet)
        self.scheduler = scheduler.Scheduler(self.fleet, self.upstream_auth, store, live)
        self.router = Router(self.fleet, self.upstream_auth, self.scheduler)
        self.authenticator = Authenticator(
            live, self.upstream_auth, embedded=inner_app is not None, tenant_of=tenant_of
        )

        self.memory = MemoryBudget(live)
        self.cache = cache = Cache(settings.memory_plan().cache)
        self.unstored: UnstoredCache = cache.section()
        histories, self.replays = HistoryCache(cache), ReplayCache(cache)
        documents, toolsets = DocumentReader(cache), ToolsetCache(registry, cache)
        self.listings = ListingCache(store, cache)
        reader = ItemReader(store, documents, registry)
        self.loader = HistoryLoader(store, reader, histories, live)
        self.inputs = InputReader(reader, self.replays, live)

        self.limits = limits = Limits(live, store, self._tasks)
        self.in_flight = limits.in_flight
        self.admission = Admission(limits, self.router, self._tracer)
        self.planner = Planner(self.loader, self.inputs, toolsets, registry, self.upstream_auth, store, live)
        self.resources = TurnResources(store, self.loader, reader, registry, self._tasks)

        queue = BackgroundQueue(live)
        self.background = BackgroundRunner(self.admission, self.planner, self.resources, queue)
        self._reaper = recovery.LeaseReaper(
            self.admission, self.planner, self.resources, queue, self.background, live, self.memory
        )
        self.admin = Admin(self.resources, live)
        self.tailer = LogTailer(store, live)

    def start(self) -> None:
        """Starts the recurring tasks. It waits for nothing: the gateway is up before its store and engines are."""
        tasks = self._tasks
        self.fleet.start()
        metrics.settings_ok.set(1)
        if path := self.settings.current.config:
            tasks.every(reloading.POLL_SECONDS, reloading.SettingsWatcher(path, self.settings).poll)
        tasks.every(recovery.TICK_SECONDS, lambda: self._reaper.tick(take_orphans=not self.in_flight.closed))
        tasks.every(
            recovery.PULL_SECONDS, lambda: self._reaper.pull_when_free(is_open=lambda: not self.in_flight.closed)
        )
        tasks.every(_HOUSEKEEPING_SECONDS, self.store.report_health)
        tasks.every(_HOUSEKEEPING_SECONDS, self._housekeeping)
        tasks.every(janitor.TICK_SECONDS, self.store.janitor.tick)
        tasks.every(scheduler.TICK_SECONDS, self.scheduler.tick)
        self.limits.start()
        self.admin.start()

    async def _housekeeping(self) -> None:
        self.cache.expire()
        self.scheduler.set_gauges()
        metrics.memory_reserved.set(self.memory.limit.used)
        metrics.tasks.set(len(asyncio.all_tasks()))

    async def warmed_up(self) -> None:
        """Gives the store a moment to share its secret, so that the very first answers are sealed too."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.store.checked.wait(), 0.5)

    async def drain(self, delay: float, timeout: float) -> None:  # noqa: ASYNC109
        """Fails `/ready`, serves on for `delay` while that is noticed, then gives running work `timeout` to finish."""
        self.draining = True
        await asyncio.sleep(delay)
        self.in_flight.closed = True
        if not await self.in_flight.wait_until_empty(timeout):
            self.in_flight.cancel_all()
            await self.in_flight.wait_until_empty(_STOP_SECONDS)

    async def aclose(self) -> None:
        await self.drain(0, 0 if self.draining else self.settings.current.drain_timeout)
        await self.limits.aclose()
        await self._tasks.aclose()
        await self.scheduler.aclose()
        await self.fleet.aclose()
        await self.store.aclose()
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)
