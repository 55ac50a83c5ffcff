"""One run: traffic under faults, the audit, and the replicas' levels before and after."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from random import Random

import aiohttp

from soak import levels, team_limits
from soak.audit import audit
from soak.client import Client
from soak.cluster import MAX_MEMORY, MIB, Cluster
from soak.faults import Fault, inflict, plan
from soak.greedy import Flood, Greedy
from soak.ledger import Ledger, Violation, require
from soak.part import Part
from soak.script import CAPPED, GREEDY, METERED, QUIET, TENANTS
from soak.stories import Story
from soak.tool_stories import PLOTS, tell_tool_story

_QUIET_USERS = 2
_EXPECTED_LOG = re.compile(r'"level":"warning"|"message":"The store does not answer')


class Run:
    def __init__(self, cluster: Cluster, *, seed: int, turns: int, faults: int, users: int, verbose: bool) -> None:
        self.ledger = Ledger()
        self.inflicted: list[Fault] = []
        self.notes: list[str] = []
        self._cluster, self._seed, self._turns, self._users, self._verbose = cluster, seed, turns, users, verbose
        self._faults = plan(cluster, faults, Random(seed))
        self._started = time.monotonic()

    async def run(self, seconds: float) -> None:
        with self._recording():
            try:
                async with asyncio.timeout(seconds):
                    await self._stages()
            except TimeoutError:
                raise Violation("the run ends in time", f"--seconds is {seconds:g}") from None
        self._cluster.payments.audit(self.ledger)
        for replica in self._cluster.replicas:
            with self._recording():
                levels.check_peak(replica)
            for line in replica.server.log.splitlines():
                with self._recording():
                    require(_EXPECTED_LOG.search(line), "a replica logs no error but a store outage", line[-550:])

    async def _stages(self) -> None:
        cluster = self._cluster
        rest = await asyncio.gather(*(levels.at_rest(replica, cluster.store) for replica in cluster.replicas))
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            client_of = partial(self._client, http, Random(self._seed))
            greedy = Greedy(client_of(GREEDY), cluster.places, Story(client_of(QUIET), lambda: True).visit)
            with self._timed("before the faults"):
                await self._calm(client_of, greedy)
            with self._timed("traffic"):
                warm = await self._traffic(http, greedy)
            with self._timed("audit"):
                await audit(self.ledger, client_of)
        for replica, before in zip(cluster.replicas, rest, strict=True):
            after = await levels.settled(replica, cluster.store, before)
            halfway = f"; halfway, under load, {warm}" if replica is cluster.survivor else ""
            peak = f"peak {replica.peak_memory() / MIB:.0f} of {MAX_MEMORY // MIB} MiB"
            self.notes.append(f"{replica.name}: {peak}; at the start {before}{halfway}; at the end {after}")
            with self._recording():
                require(after.is_back_to(before), "tasks and sockets return to their level", replica.name, after)
                if replica is cluster.survivor:
                    levels.check_memory(replica, after, warm)

    async def _calm(self, client_of: Callable[[str], Client], greedy: Greedy) -> None:
        """The checks that a fault would blunt or excuse. A short run has no other time without one."""
        with self._recording():
            await team_limits.check_turns(client_of(CAPPED))
        with self._recording():
            await team_limits.check_tokens(client_of(METERED))
        for plot in PLOTS:
            with self._recording():
                await tell_tool_story(client_of(TENANTS[0]), self._cluster.payments, plot)
        for flood in greedy.floods:
            await self._flood(greedy, flood, self._cluster.survivor)

    async def _flood(self, greedy: Greedy, flood: Flood, replica: Part) -> None:
        # What an allocator keeps after large bodies varies by more than a leak would add, so the survivor gets none.
        with self._recording():
            await greedy.flood(flood, self._cluster.replicas[1] if flood == greedy.bodies else replica)

    async def _traffic(self, http: aiohttp.ClientSession, greedy: Greedy) -> levels.Level:
        """Returns the survivor's level under load. Long faults can make a run many times the turns asked for."""
        async with asyncio.TaskGroup() as group:
            faults = group.create_task(inflict(self._faults, self.ledger, self._progress, self._announce))

            def is_due() -> bool:
                return self._progress() < 1 or not faults.done()

            floods = group.create_task(self._floods(greedy, is_due))

            def goes_on() -> bool:
                return not floods.done()

            async def user(number: int, tenant: str) -> None:
                client = self._client(http, Random(f"{self._seed}/{number}"), tenant)
                while goes_on():
                    with self._recording():
                        await Story(client, goes_on).tell(self._cluster.payments)

            for number, tenant in enumerate([*islice(cycle(TENANTS), self._users), *[QUIET] * _QUIET_USERS]):
                group.create_task(user(number, tenant))
        return floods.result()

    async def _floods(self, greedy: Greedy, is_due: Callable[[], bool]) -> levels.Level:
        """Floods each replica in turn. Returns the survivor's highest level between floods in the run's first half.

        A flood raises what the allocator keeps, so a level counts only once that process has had a whole round.
        """
        cluster, survivor = self._cluster, self._cluster.survivor
        lives = 1 + sum(fault.kind == "replica kill" and fault.parts[0] is survivor for fault in self._faults)
        readings: list[tuple[float, levels.Level]] = []
        replicas = cycle(cluster.replicas)
        while True:
            replica = next(replicas)
            is_last_life = replica is survivor and survivor.starts == lives
            for flood in greedy.floods:
                if readings and not is_due():
                    early = [level for progress, level in readings if progress <= self._progress() / 2]
                    return max(early or [readings[0][1]])
                await self._flood(greedy, flood, replica)
                await asyncio.sleep(min(self._turns / 10_000, 6))  # So that floods do not dominate a long run.
            if is_last_life:
                readings.append((self._progress(), await levels.level_of(survivor, cluster.store)))

    def _client(self, http: aiohttp.ClientSession, rng: Random, tenant: str) -> Client:
        return Client(http, self._cluster.replicas, self.ledger, rng, tenant)

    def _progress(self) -> float:
        return self.ledger.acknowledged.total() / self._turns

    def _announce(self, fault: Fault) -> None:
        self.inflicted.append(fault)
        if self._verbose:
            when = f"{time.monotonic() - self._started:4.0f} s, {self.ledger.acknowledged.total():6} turns"
            broken = sum(map(len, self.ledger.violations.values()))
            print(f"{when}, {broken} broken: {fault.kind}, {fault.seconds:.1f} s", flush=True)

    @contextmanager
    def _recording(self) -> Iterator[None]:
        try:
            yield
        except Violation as violation:
            self.ledger.record(violation)

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.notes.append(f"{stage}: {time.monotonic() - started:.0f} s")
