"""Agents, the policy and the benchmark's model of an engine, on a simulated clock and without HTTP."""

import heapq
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from random import Random

from bench.fleet.model import BLOCK, Engine, Job
from proxy.scheduling.engine_cache import EngineCache
from proxy.scheduling.fingerprint import Fingerprint, Mark
from proxy.scheduling.policy import Outcome, Policy
from proxy.scheduling.threads import Stage, Thread

CACHE = 800_000
MAX_WAIT = 200


@dataclass(eq=False)
class Turn:
    team: str
    job: Job
    sent: float
    agent: object
    id: int = 0
    started: float | None = None
    has_token: bool = False
    is_refused: bool = False
    is_first: bool = False


@dataclass
class Fleet:
    """`nominal` is the size that the engines claim. With None they claim none."""

    seed: int
    engines: int = 2
    cache: int = CACHE
    nominal: int | None = CACHE
    now: float = 0
    turns: list[Turn] = field(default_factory=list)
    output: Counter = field(default_factory=Counter)

    def __post_init__(self):
        self.rng, self._ids, self._events, self._active = Random(self.seed), count(1), [], {}
        self.models = {f"e{number}": Engine(self.cache) for number in range(self.engines)}
        self.up, self._stepping, self._turn_of = list(self.models), set(), {}
        self.policy = Policy("worker", MAX_WAIT, self._on_change)
        self.policy.caches = {name: EngineCache(self.nominal) for name in self.models if self.nominal}
        self.at(0, self._tick)

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._ids), action, arguments))

    def run(self, seconds):
        end = self.now + seconds
        while self._events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        return self

    def add_agents(self, number, team="big", *, turns=40, size=(30_000, 70_000), **terms):
        for _ in range(number):
            self.at(self.now + self.rng.uniform(0, 20), self._advance, self._agent(team, turns, size, terms))
        return self

    def waits(self, team):
        return [(self.now if t.started is None else t.started) - t.sent for t in self.turns if t.team == team]

    @property
    def cached_share(self):
        return sum(model.hit for model in self.models.values()) / sum(m.queried for m in self.models.values())

    def _agent(self, team, turns, size, terms):
        """Yields each pause, and each turn with its thread. A run that is refused is given up."""
        while True:
            blocks, marks, tokens = [], (), self.rng.randint(*size)
            for _ in range(self.rng.randint(1, 2 * turns - 1)):
                blocks = blocks + [next(self._ids) for _ in range(tokens // BLOCK - len(blocks))]
                marks = (Mark(next(self._ids), tokens), *marks[:1])
                prompt = Fingerprint(marks=marks, previous=marks[-1].digest if marks[1:] else 0)
                job = Job(blocks, tokens, self.rng.randint(50, 400))
                turn = yield job, Thread(next(self._ids), "worker", team, "m", prompt, MAX_WAIT, **terms)
                yield 30 if turn.is_refused else self.rng.uniform(0, 5)
                if turn.is_refused:
                    break
                tokens += job.wanted + self.rng.randint(10, 500)

    def _advance(self, agent, turn=None):
        step = agent.send(turn)
        if not isinstance(step, tuple):
            self.at(self.now + step, self._advance, agent)
            return
        job, asked = step
        self.turns.append(turn := Turn(asked.team, job, self.now, agent, is_first=not asked.prompt.has_answer))
        thread, _ = self.policy.arrive(asked, self.up, self.now)
        turn.id, self._active[thread.id], self._turn_of[job] = thread.id, turn, turn
        self._on_change(thread)
        self._serve()

    def _on_change(self, thread):
        if (turn := self._active.get(thread.id)) is None or turn.started is not None or thread.stage is Stage.WAITING:
            return
        turn.started, turn.is_refused = self.now, not thread.is_running
        if turn.is_refused:
            del self._active[thread.id]
            self.at(self.now, self._advance, turn.agent, turn)
            return
        self.models[thread.engine].waiting.append(turn.job)
        if thread.engine not in self._stepping:
            self._stepping.add(thread.engine)
            self.at(self.now, self._step, thread.engine)

    def _step(self, name):
        model, threads = self.models[name], self.policy.ledger.threads
        for job in [job for job in model.running if job.made]:
            if not (turn := self._turn_of[job]).has_token:
                turn.has_token = True
                self.policy.first_token(threads[turn.id], self.now)
            if job.made >= job.wanted:
                model.remove(job)
                del self._active[turn.id]
                self.output[turn.team] += job.made
                self.policy.finish(threads[turn.id], Outcome(job.prompt, job.cached, job.made, True), self.now)
                self._serve()
                self._advance(turn.agent, turn)
        if model.running or model.waiting:
            self.at(self.now + model.step(32), self._step, name)
        else:
            self._stepping.discard(name)

    def _tick(self):
        self.policy.expire(self.now)
        self._serve()
        self.at(self.now + 1, self._tick)

    def _serve(self):
        self.policy.serve(lambda _: self.up, self.now)
        ledger = self.policy.ledger
        assert not ledger.waiting or all(ledger.engines[name].turns for name in self.up), "An engine is idle."
