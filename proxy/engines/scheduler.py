"""Runs the scheduling policy in one worker: gives it the clock and the fleet, and holds turns until it lets them go."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cache

from proxy.engines import ledger_sync
from proxy.engines.auth import UpstreamAuth
from proxy.engines.engine import Engine
from proxy.engines.errors import model_unavailable
from proxy.engines.fleet import Fleet
from proxy.engines.ledger_sync import LedgerSync
from proxy.observe import metrics
from proxy.observe.report import TurnReport
from proxy.scheduling.engine_cache import EngineCache
from proxy.scheduling.fingerprint import Fingerprint
from proxy.scheduling.lineage import has_gap
from proxy.scheduling.policy import Outcome, Policy
from proxy.scheduling.threads import Stage, Thread
from proxy.settings import LiveSettings
from proxy.store.journal import Journal
from proxy.store.store import Store
from proxy.wire.errors import LimitExceeded

TICK_SECONDS = 0.25
LONGEST_UNSTREAMED_WAIT = 300
"""Half of the ten minutes after which the SDKs give up on a request."""
_RETRY_AFTER = 30
_SECONDS_PER_WAITER = 1e-4
"""The pause between passes over the queue, which keeps a long one to a small share of the worker's CPU."""


@dataclass(slots=True, eq=False)
class Booking:
    """One generation's request for room. Its sender describes it, and then tells it how the generation goes."""

    report: TurnReport
    fingerprint: Callable[[], Fingerprint]
    """It is called only when there is something to decide."""
    streamed: bool
    flex: bool = False
    refusable: bool = True
    heartbeat: Callable[[], Awaitable[None]] | None = None
    """Keeps the client's connection alive during a wait, if nothing else does."""

    scheduler: "Scheduler | None" = field(default=None, init=False)
    """Set while it is in the ledger as waiting or running."""
    thread: Thread = field(init=False)
    tried: frozenset[str] = field(default=frozenset(), init=False)
    decided: asyncio.Future[None] | None = field(default=None, init=False)
    shared: asyncio.Task[None] | None = field(default=None, init=False)

    def first_token(self) -> None:
        if self.scheduler and self.thread.stage is Stage.PREFILL:
            self.scheduler.first_token(self)

    async def finish(self, outcome: Outcome) -> None:
        """Call this before the client has the end of its answer, so that its next turn finds this one over."""
        if self.scheduler:
            await self.scheduler.finish(self, outcome)

    def abandon(self) -> None:
        """Gives up the place in the queue or the room, unless it has finished."""
        if self.scheduler:
            self.scheduler.abandon(self)


class Scheduler:
    """Chooses the engine and the moment for each generation of this worker."""

    def __init__(self, fleet: Fleet, auth: UpstreamAuth, store: Store, settings: LiveSettings) -> None:
        self._fleet = fleet
        self._auth = auth
        self._worker = worker = store.presence.worker
        self.policy = Policy(worker, settings.current.max_wait, self._on_change)
        self._ledger = self.policy.ledger
        self._bookings: dict[int, Booking] = {}
        journal = Journal(store.backend, settings, ledger_sync.PARTITION)
        self._sync = LedgerSync(journal, self._ledger, worker, self._bookings, self._serve_soon)
        self._serving: asyncio.Handle | None = None
        self._served_at = -math.inf
        self._gauged: set[str] = set()

    def has_a_say(self, engines: list[Engine]) -> bool:
        """With one engine whose room is not known, there is nothing to decide."""
        return len(engines) > 1 or self._cache_tokens(engines[0]) is not None

    async def book(self, booking: Booking, model: str, candidates: list[Engine], tried: list[Engine]) -> Engine:
        """Waits until the generation may go, and returns its engine. `model` is empty if no engine lists it."""
        prompt, caller = booking.fingerprint(), booking.report.caller
        if self._sync.is_stale or (len(candidates) > 1 and has_gap(self._ledger, prompt)):
            await self._sync.wait_for(self._sync.soon())
        booking.tried = frozenset(engine.name for engine in tried)
        home = self._arrive(booking, prompt, model, candidates)
        if booking.thread.stage is Stage.WAITING and not caller.authenticated:
            # Any made-up key would be a team of its own, with a claim to others' room.
            self.abandon(booking)
            await self._auth.screen(caller)
            self._arrive(booking, prompt, model, candidates)
        if booking.thread.stage is Stage.WAITING:
            await self._wait(booking)
        name = booking.thread.engine
        engine = next((engine for engine in (*self._fleet.engines, *candidates) if engine.name == name), None)
        if engine is None or not booking.thread.is_running:
            if not self._ready_for(model):
                raise model_unavailable(model)
            message = "The engines have more work than they can serve in time. Send the request again later."
            raise LimitExceeded("max_wait", message, retry_after=_RETRY_AFTER, status=503, code="server_is_overloaded")
        metrics.engine_requests(name, "miss" if home and home != name else "hit").inc()
        if name != home and len(self._fleet.engines) > 1:  # The next turn may reach another replica.
            booking.shared = self._sync.soon()
        return engine

    def _arrive(self, booking: Booking, prompt: Fingerprint, model: str, candidates: list[Engine]) -> str:
        """Puts the booking in the ledger. Returns the engine on which its thread last ran, if any."""
        self._update_caches(candidates)
        report, limit = booking.report, self.policy.max_wait
        if not (booking.streamed or report.transport in ("sse", "websocket", "background")):
            limit = min(limit, LONGEST_UNSTREAMED_WAIT)
        turn = Thread(
            id=random.getrandbits(63),
            worker=self._worker,
            team=report.caller.account,
            weight=report.caller.policy.weight if report.caller.policy else 1,
            model=model,
            prompt=prompt,
            limit=max(limit - report.waited, 0),
            flex=booking.flex,
            refusable=booking.refusable,
            streamed=booking.streamed,
        )
        booking.thread, home = self.policy.arrive(turn, [engine.name for engine in candidates], time.monotonic())
        booking.scheduler, self._bookings[booking.thread.id] = self, booking
        return home

    async def _wait(self, booking: Booking) -> None:
        report, started = booking.report, time.perf_counter()
        booking.decided = decided = asyncio.get_running_loop().create_future()
        self._serve_soon()
        try:
            with metrics.waiting_turns(report.model).track_inprogress():
                interval = self._fleet.settings.heartbeat if booking.heartbeat else None
                while not (await asyncio.wait([decided], timeout=interval))[0] and booking.heartbeat:
                    await booking.heartbeat()
        finally:
            report.note_wait(time.perf_counter() - started)

    def first_token(self, booking: Booking) -> None:
        self.policy.first_token(booking.thread, time.monotonic())
        self._serve_soon()

    async def finish(self, booking: Booking, outcome: Outcome) -> None:
        self._forget(booking)
        booking.report.recomputed_tokens += self.policy.finish(booking.thread, outcome, time.monotonic())
        if booking.thread.prompt.is_only_named and len(self._fleet.engines) > 1:
            booking.shared = self._sync.soon()  # Its next request will not show that this one has ended.
        if booking.shared:
            await self._sync.wait_for(booking.shared)

    def abandon(self, booking: Booking) -> None:
        self._forget(booking)
        self.policy.abandon(booking.thread)

    def _forget(self, booking: Booking) -> None:
        booking.scheduler = None
        if self._bookings.get(booking.thread.id) is booking:
            del self._bookings[booking.thread.id]
        self._serve_soon()

    def _on_change(self, thread: Thread) -> None:
        self._sync.note(thread)
        if booking := self._bookings.get(thread.id):
            booking.thread = thread
            if thread.stage is Stage.RELEASED:  # It was refused. The thread is free for its retry.
                booking.scheduler = None
                del self._bookings[thread.id]
            if booking.decided and not booking.decided.done():
                booking.decided.set_result(None)

    def _serve_soon(self) -> None:
        if self._ledger.waiting and not self._serving:
            pause = self._served_at + _SECONDS_PER_WAITER * len(self._ledger.waiting) - time.monotonic()
            self._serving = asyncio.get_running_loop().call_later(max(pause, 0), self._serve)

    def _serve(self) -> None:
        @cache
        def healthy(model: str, tried: frozenset[str]) -> tuple[str, ...]:
            return tuple(name for name in self._ready_for(model) if name not in tried)

        def engines_for(thread: Thread) -> tuple[str, ...]:
            return healthy(thread.model, booking.tried if (booking := self._bookings.get(thread.id)) else frozenset())

        self._serving = None
        self._update_caches(self._fleet.engines)
        self.policy.serve(engines_for, time.monotonic())
        self._served_at = time.monotonic()

    def _ready_for(self, model: str) -> list[str]:
        return [engine.name for engine in self._fleet.serving(model) if engine.healthy]

    def _cache_tokens(self, engine: Engine) -> int | None:
        return (engine.settings.kv_cache_tokens or engine.cache_tokens) if self._fleet.settings.max_wait else None

    def _update_caches(self, engines: list[Engine]) -> None:
        caches, self.policy.max_wait = self.policy.caches, self._fleet.settings.max_wait
        for engine in engines:
            if (tokens := self._cache_tokens(engine)) is None:
                caches.pop(engine.name, None)
            elif engine.name not in caches or caches[engine.name].nominal != tokens:
                caches[engine.name] = EngineCache(tokens)

    async def tick(self) -> None:
        """Does what only the passing of time brings about."""
        now = time.monotonic()
        self.policy.expire(now)
        self._sync.tick(now)
        self._serve_soon()

    def set_gauges(self) -> None:
        fleet, policy = self._fleet, self.policy
        self._update_caches(fleet.engines)
        for name in policy.caches.keys() - {engine.name for engine in fleet.engines}:
            del policy.caches[name]
        for engine in fleet.engines:
            usage, known = self._ledger.engines[engine.name], policy.caches.get(engine.name)
            metrics.engine_threads(engine.name).set(usage.threads)
            metrics.engine_held_tokens(engine.name).set(usage.held)
            metrics.engine_cache_tokens(engine.name).set(round(known.tokens) if known else 0)
        wanted: dict[str, float] = dict.fromkeys(self._gauged, 0)
        for model in fleet.models():
            if names := [name for name in self._ready_for(model) if name in policy.caches]:
                wanted[model] = policy.engines_wanted(model, names)
        for model, engines in wanted.items():
            metrics.engines_wanted(model).set(engines)
        self._gauged = set(wanted)

    async def aclose(self) -> None:
        await self._sync.aclose()
