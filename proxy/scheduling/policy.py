"""Keeps each engine's threads within its cache, and makes the rest take turns.

A thread that holds room on an engine goes straight there. Any other waits for room, the cheapest first. Room comes from
threads that end or stay away, and is *claimed* from a paused thread only for one of the reasons in `_may_claim`, since
each such swap costs a whole prefill. docs/scheduling.md has the reasoning.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from proxy.scheduling.engine_cache import EngineCache
from proxy.scheduling.ledger import Ledger
from proxy.scheduling.lineage import trace
from proxy.scheduling.threads import Stage, Thread

# Shares of an engine's cache.
FILL = 0.85
"""Threads are let in up to this. The rest is for their growth, and for what the engine keeps of those that left."""
BRIM = 0.92
"""A thread that is due, or still cached, is let in up to this. Beyond it, one has to leave."""
UNDERUSED = 0.25
"""While less than this is running, no room is kept for paused threads."""
SHORT = 0.005
"""A request up to this size goes past the queue, and may fill the cache to the top."""
PREFILL = 0.01
"""While more than this is being computed, the queue sends nothing more that is cold: warm turns wait behind it."""

# Shares of the longest wait.
SLICE = 0.1
"""A thread that has been let in may stay for this long."""
PATIENCE, PATIENCE_PER_CACHEFUL = 0.45, 0.6
"""A turn is *due* after the first, or the second for each cacheful in the queue, so swaps come at a bounded rate."""
CHOOSINESS = 0.05
"""For this long, a due turn holds out for the room of a large thread, which is the most that one swap can free."""
LATEST = 0.9
"""Every turn is due by this share of its own limit."""

MOST_SWAPPING = 0.75
"""The share of the engines' time that may go to letting threads in. New ones are refused if the queue needs more."""

GRACE_AFTER_CALL, GRACE_AFTER_ANSWER = 45, 15
"""The seconds for which a paused thread keeps its room. A tool comes back sooner than a person, and more surely."""
CROWD = 8
"""Fewer turns than this batch well, and are no reason to give up a warm cache."""

type Engines = Sequence[str]
type Shares = Callable[[str], float]


class Outcome(Struct, frozen=True, gc=False):
    """How a turn ended. Its counts are the engine's, and are 0 or None where it gave none."""

    prompt: int = 0
    cached: int | None = None
    output: int = 0
    calls_tool: bool = False
    said: int = 0
    """A digest of the answer's start, as the next prompt's fingerprint will have it."""


class Policy:
    """One worker's decisions, over a ledger that holds every worker's threads.

    `on_change` is told of each. A waiting turn is to be sent when it is seen running, and refused when it is seen
    released.
    """

    def __init__(self, worker: str, max_wait: float, on_change: Callable[[Thread], None]) -> None:
        self.ledger = Ledger()
        self.caches: dict[str, EngineCache] = {}
        """An engine that has no entry is taken to have room for anything."""
        self.max_wait = max_wait
        self._worker = worker
        self._on_change = on_change
        self._usage = self.ledger.engines
        self._report_hits: set[str] = set()
        self._overran_at: dict[str, float] = {}
        """When a turn last reached its limit, by model."""

    def arrive(self, turn: Thread, engines: Engines, now: float) -> tuple[Thread, str]:
        """Takes a new turn. Returns its thread (running, waiting for `serve`, or refused) and where that last ran."""
        thread, parent = trace(self.ledger, replace(turn, since=now))
        if parent and parent.id != thread.id:
            self._put(replace(parent, stage=Stage.RELEASED, tokens=max(parent.tokens - thread.reused, 0)))
        self.ledger.put(thread)
        return self._admit(thread, parent, engines, now), thread.engine

    def _admit(self, thread: Thread, parent: Thread | None, engines: Engines, now: float) -> Thread:
        engine = self._place(thread, engines)
        if parent and parent.holds_room and engine == parent.engine:
            if self._may_stay(thread, engines, now):
                return self._start(thread, engine, now, is_held=True)
        elif self._may_pass(thread, engine, engines):
            return self._start(thread, engine, now)
        if thread.is_new and self._excess(thread, engine, FILL) > 0 and self._is_overloaded(thread, engines, now):
            return self._release(thread)
        return self._put(replace(thread, is_warm=0 < self._depth(thread) <= self.size(thread.engine)))

    def serve(self, engines_for: Callable[[Thread], Engines], now: float) -> None:
        """Lets in the waiting turns that can go. `engines_for` gives those that could serve a turn now."""
        shares, overdue = cache(self._shares), self._overdue(engines_for, now)

        def rank(thread: Thread) -> tuple[float, ...]:
            if overdue[thread.id] >= 0:
                return (0, thread.since + thread.limit)
            cost = thread.tokens - thread.reused * self._is_warm(thread, now)
            return (1 + thread.flex, shares(tuple(engines_for(thread)))(thread.team), cost)

        blocked: set[tuple[str, ...]] = set()
        promised: set[str] = set()
        for thread in sorted(self.ledger.waiting.values(), key=rank):
            is_ours, engines = thread.worker == self._worker, engines_for(thread)
            if is_ours and now - thread.since >= thread.limit:
                self._end_wait(thread, engines, now)
            elif engines and (thread.team, *engines) not in blocked:
                engine = self._make_room(thread, engines, promised, overdue[thread.id], now)
                if engine is None:
                    blocked.add((thread.team, *engines))
                elif is_ours:
                    self._start(thread, engine, now)
                else:
                    promised.add(engine)  # Its own worker will find that room.

    def first_token(self, thread: Thread, now: float) -> None:
        """Notes that a running turn's prompt has been computed."""
        if thread.is_timed and (known := self.caches.get(thread.engine)):
            known.note_prefill(thread.cold, now - thread.since)
        self._put(replace(thread, stage=Stage.DECODE))

    def finish(self, thread: Thread, outcome: Outcome, now: float) -> int:
        """Ends a turn that was answered. Returns how many of its tokens were computed again, if that is known."""
        grace = GRACE_AFTER_CALL if outcome.calls_tool else GRACE_AFTER_ANSWER if thread.prompt.has_answer else 0
        prompt = outcome.prompt or thread.tokens
        density = prompt / max(thread.prompt.tokens, 1)
        stage = Stage.PAUSED if grace else Stage.RELEASED
        tokens = prompt + outcome.output
        answered = replace(thread, tokens=tokens, reused=tokens, density=density, said=outcome.said)
        self._put(replace(answered, stage=stage, since=now, grace=grace))
        if outcome.cached is not None:  # Some engines leave out only a count of 0.
            self._report_hits.add(thread.engine)
        if thread.engine not in self._report_hits or not outcome.prompt:
            return 0
        again = max(min(thread.reused, prompt) - (outcome.cached or 0), 0)
        if thread.depth and (known := self.caches.get(thread.engine)):
            known.note_lookup(thread.depth, now, hit=2 * again < thread.reused - thread.stem.tokens)
        return again

    def abandon(self, thread: Thread) -> None:
        """Ends a turn that failed, or whose client left."""
        self._release(thread)

    def expire(self, now: float) -> None:
        """Takes back the room of threads that have stayed away. Every worker sees that for itself."""
        for usage in self._usage.values():
            for thread in [thread for thread in usage.paused.values() if now - thread.since > thread.grace]:
                self.ledger.put(replace(thread, stage=Stage.RELEASED))

    def engines_wanted(self, model: str, engines: Engines) -> float:
        """How many engines like these would hold their threads, and all that wait for the model."""
        demand = self.ledger.queued[model] + sum(self._usage[engine].held for engine in engines)
        return len(engines) * demand / (FILL * sum(map(self.size, engines)))

    def size(self, engine: str) -> float:
        return known.tokens if (known := self.caches.get(engine)) else math.inf

    def _place(self, thread: Thread, engines: Engines) -> str:
        """The thread's own engine, unless that is gone or crowded. Otherwise the one with most room."""
        if len(engines) == 1:
            return engines[0]
        usage, home = self._usage, thread.engine
        if home in engines and usage[home].turns < CROWD:
            return home
        is_known = all(engine in self.caches for engine in engines)
        # A shared prefix counts for each thread here. It takes room once, but every thread reads it for every token.
        taken = {engine: usage[engine].teams.total() / (self.size(engine) if is_known else 1) for engine in engines}
        if home in engines and taken[home] <= 2 * min(taken.values()):
            return home
        is_short = self._is_short(thread, engines[0])
        return min(engines, key=lambda e: (is_short and self._backlog(e), taken[e], len(usage[e].recent)))

    def _may_stay(self, thread: Thread, engines: Engines, now: float) -> bool:
        """Whether a thread that holds room keeps it. When its engine has outgrown the cache, one has to leave."""
        engine, usage = thread.engine, self._usage[thread.engine]
        if self._excess(thread, engine, BRIM) <= 0 or not usage.turns:
            return True
        share = self._shares(engines)
        others = [other for other in usage.paused.values() if _standing(other, share) > _standing(thread, share)]
        if others:
            self._release(max(others, key=lambda other: _standing(other, share)))
        is_first_to_go = thread.flex or all(share(team) <= share(thread.team) for team in usage.teams)
        return bool(others) or not is_first_to_go

    def _may_pass(self, thread: Thread, engine: str, engines: Engines) -> bool:
        """Whether a turn that holds no room need not join the queue."""
        if all(
            (known := self.caches.get(each)) and thread.tokens > max(known.nominal, known.tokens) for each in engines
        ):
            return True  # No wait would make room for it, and the engine will probably refuse it.
        if self._is_short(thread, engine) and not thread.flex:
            return self._excess(thread, engine, 1) <= 0 or self._is_owed(thread, engines)
        return self.ledger.queued[thread.model] == thread.own_tokens and self._excess(thread, engine, FILL) <= 0

    def _make_room(
        self, thread: Thread, engines: Engines, promised: set[str], overdue: float, now: float
    ) -> str | None:
        """Claims what room a waiting turn may, on the engine where it comes nearest. Returns that if it is enough."""
        share, offers = self._shares(engines), []
        clear = [engine for engine in engines if not self._backlog(engine)]
        # A short request would wait for seconds behind a cold prefill, so one engine is kept clear of those.
        kept = clear if len(clear) == 1 < len(engines) and overdue < CHOOSINESS * thread.limit else []
        for engine in engines:
            usage, is_warm = self._usage[engine], engine == thread.engine and self._is_warm(thread, now)
            is_short = self._is_short(thread, engine) and not thread.flex
            is_closed = engine not in clear or (engine in kept and usage.turns and not is_short)
            if engine in promised or (is_closed and not is_warm):
                continue
            fill = 1 if is_short else BRIM if is_warm or overdue >= 0 else FILL
            excess, victims = self._excess(thread, engine, fill), []
            is_underused = not usage.turns or usage.running + thread.tokens < UNDERUSED * self.size(engine)
            paused = usage.paused.values() if excess > 0 else ()
            for other in paused if is_underused else sorted(paused, key=lambda o: _standing(o, share), reverse=True):
                if excess > 0 and (is_underused or self._may_claim(thread, other, share, overdue, now)):
                    victims.append(other)
                    excess -= other.own_tokens
            lacking = max(excess, 0) if usage.turns else 0
            offers.append(((lacking, not is_warm, len(victims), usage.held), engine, victims))
        if not offers:
            return None
        (lacking, *_), engine, victims = min(offers, key=lambda offer: offer[0])
        for victim in victims:
            self._release(victim)
        return None if lacking else engine

    def _may_claim(self, thread: Thread, other: Thread, share: Shares, overdue: float, now: float) -> bool:
        """Whether a waiting turn may have a paused thread's room."""
        if other.flex != thread.flex and (other.flex or overdue < 0):
            return other.flex
        theirs, ours = share(other.team), share(thread.team)
        if theirs - other.tokens / other.weight >= ours + thread.tokens / thread.weight:
            return True
        usage = self._usage[other.engine]
        is_large = other.tokens * usage.threads >= usage.held
        has_had_slice = now - other.held_since >= SLICE * self.max_wait
        return theirs >= ours and overdue >= (0 if is_large and has_had_slice else CHOOSINESS * thread.limit)

    def _end_wait(self, thread: Thread, engines: Engines, now: float) -> None:
        """At its limit, a turn that would begin a thread is refused, and any other is sent without room."""
        if not thread.flex:
            self._overran_at[thread.model] = now
        if not engines or (thread.is_new and not thread.flex):
            self._release(thread)
        else:
            self._start(thread, min(engines, key=lambda e: (self._backlog(e), self._excess(thread, e, FILL))), now)

    def _overdue(self, engines_for: Callable[[Thread], Engines], now: float) -> dict[int, float]:
        """The seconds since each waiting turn became due, by its thread. They are negative before that."""
        overdue, next_start = {}, dict[str, float]()
        pace = cache(lambda engines: (sum(map(self.size, engines)) or math.inf, self._swap_rate(engines) or math.inf))
        for thread in sorted(self.ledger.waiting.values(), key=lambda thread: -thread.since - LATEST * thread.limit):
            room, rate = pace(tuple(engines_for(thread)))
            cachefuls = self.ledger.queued[thread.model] / room
            patience = math.inf if thread.flex else self.max_wait * max(PATIENCE, PATIENCE_PER_CACHEFUL * cachefuls)
            # It has to be out of the way by when the next must start, as matters when many arrive together.
            in_the_way_from = next_start.get(thread.model, math.inf) - thread.tokens / rate
            latest = next_start[thread.model] = min(thread.since + LATEST * thread.limit, in_the_way_from)
            overdue[thread.id] = now - min(thread.since + patience, latest)
        return overdue

    def _swap_rate(self, engines: Engines) -> float:
        """The tokens a second that the engines can compute for threads that are let in, and still serve the others."""
        return MOST_SWAPPING * sum(c.prefill_rate if (c := self.caches.get(engine)) else math.inf for engine in engines)

    def _is_overloaded(self, thread: Thread, engines: Engines, now: float) -> bool:
        """Whether the queue cannot be served in time, and this turn's team has no claim to go ahead of it."""
        is_long = self.ledger.queued[thread.model] / self._swap_rate(engines) > thread.limit
        is_late = now - self._overran_at.get(thread.model, -math.inf) < SLICE * self.max_wait
        is_busy = all(self._usage[engine].turns for engine in engines)
        return (is_long or is_late) and is_busy and not self._is_owed(thread, engines)

    def _is_owed(self, thread: Thread, engines: Engines) -> bool:
        """Whether the turn's team would hold, for its weight, less than half of what some other team does."""
        share = self._shares(engines)
        ours = share(thread.team) + thread.tokens / thread.weight
        return any(share(team) > 2 * ours for engine in engines for team in self._usage[engine].teams)

    def _shares(self, engines: Engines) -> Shares:
        """Gives the room that a team holds on these engines, over its weight."""
        usage, weights = self._usage, self.ledger.weights
        return cache(lambda team: sum(usage[engine].teams[team] for engine in engines) / weights.get(team, 1))

    def _excess(self, thread: Thread, engine: str, fill: float) -> float:
        """By how many tokens the thread would take an engine over a share of its cache."""
        usage = self._usage[engine]
        return usage.held + usage.need(thread) - fill * self.size(engine)

    def _backlog(self, engine: str) -> float:
        return max(self._usage[engine].prefill - PREFILL * self.size(engine), 0)

    def _is_short(self, thread: Thread, engine: str) -> bool:
        return self._usage[engine].need(thread) <= SHORT * self.size(engine)

    def _is_warm(self, thread: Thread, now: float) -> bool:
        return thread.is_warm and now - thread.since < GRACE_AFTER_ANSWER

    def _depth(self, thread: Thread, *, is_held: bool = False) -> int:
        """How large its engine's cache has to be to have it still. It is 0 if there is little to be had."""
        if 2 * thread.reused <= thread.tokens + thread.stem.tokens or self._is_short(thread, thread.engine):
            return 0
        usage = self._usage[thread.engine]
        return usage.held + thread.tokens if is_held else usage.depth(thread)

    def _start(self, thread: Thread, engine: str, now: float, *, is_held: bool = False) -> Thread:
        usage = self._usage[engine]
        depth = self._depth(thread, is_held=is_held) if engine == thread.engine else 0
        is_cached = engine == thread.engine and depth <= self.size(engine)
        cold = thread.tokens - thread.reused if is_cached else usage.need(thread)
        return self._put(
            replace(
                thread,
                stage=Stage.PREFILL if thread.streamed else Stage.DECODE,  # Without a stream, its end cannot be seen.
                engine=engine,
                since=now,
                held_since=thread.held_since if is_held else now,
                depth=depth,
                cold=cold,
                is_timed=cold > PREFILL * self.size(engine) and not self._backlog(engine),
            )
        )

    def _release(self, thread: Thread) -> Thread:
        return self._put(replace(thread, stage=Stage.RELEASED))

    def _put(self, thread: Thread) -> Thread:
        self.ledger.put(thread)
        self._on_change(thread)
        return thread


def _standing(thread: Thread, share: Shares) -> tuple[bool, float, int]:
    """Threads leave in this order, the greatest first. A large one frees most room for one swap."""
    return thread.flex, share(thread.team), thread.tokens
