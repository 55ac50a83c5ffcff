"""Puts each router in front of simulated engines at several loads, and prints what the agents got."""

import asyncio
import itertools
import shutil
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from random import Random

import aiohttp
from aiohttp import web

from bench import report
from bench.fleet.agents import Driver
from bench.fleet.engines import Server
from bench.fleet.model import CAPACITY
from bench.fleet.runs import Run
from bench.lab import GATEWAY, Lab, open_lab
from bench.peers import SMG
from bench.process import Failure, free_port

LOADS = (4, 16, 32, 64)
ENGINES = 4
SECONDS, WARM_UP = 1800, 600
SPEED = 10
LONGEST_PAUSE = 10
MOST_LAG = 10
_FAST_CLOCK = ("faketime", "-m", "-f", f"+0 x{SPEED}")


@dataclass(frozen=True)
class Result:
    """One router at one load. Its times are simulated seconds to a first token."""

    router: str
    agents: int
    tokens_per_second: float
    cached_share: float
    longest_wait: float
    small_chat_p95: float
    small_agent_p95: float
    errors: int
    lag: float
    """How far the simulator fell behind its own clock."""


async def compare(runs: Sequence[Run], loads: Sequence[int], seed: int) -> list[Result]:
    if not shutil.which("faketime"):
        raise Failure("the fleet suite needs the program faketime")
    results = []
    for agents, router in itertools.product(loads, ("gateway", SMG.name)):
        report.progress(f"Fleet: {router} with {agents} agents for each engine, for {SECONDS // SPEED} s")
        results.append(await measure(router, agents, runs, seed))
    return results


async def measure(router: str, agents: int, runs: Sequence[Run], seed: int) -> Result:
    async with AsyncExitStack() as stack:
        servers = [Server(CAPACITY, SPEED) for _ in range(ENGINES)]
        urls = [await _serve(stack, server) for server in servers]
        url = await _start_router(await stack.enter_async_context(open_lab()), router, urls)
        await asyncio.sleep(3)  # Both learn of their engines after they begin to listen.
        connector, started = aiohttp.TCPConnector(limit=0, force_close=True), time.monotonic()
        http = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(), read_bufsize=2**20)
        driver = Driver(
            await stack.enter_async_context(http),
            itertools.repeat(url),
            "responses" if router == "gateway" else "chat",
            lambda: (time.monotonic() - started) * SPEED,
            SPEED,
            LONGEST_PAUSE,
        )
        tokens, hit, queried = await _drive(driver, servers, agents, list(runs), Random(seed))
    return Result(
        router,
        agents,
        tokens / (SECONDS - WARM_UP),
        hit / max(queried, 1),
        _wait(driver, "big agent", 1),
        _wait(driver, "chat", 0.95),
        _wait(driver, "small agent", 0.95),
        driver.errors,
        max(server.lag for server in servers),
    )


async def _serve(stack: AsyncExitStack, server: Server) -> str:
    runner = web.AppRunner(server.app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    stack.callback(asyncio.create_task(server.run()).cancel)
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    return f"http://127.0.0.1:{port}"


async def _start_router(lab: Lab, router: str, engines: list[str]) -> str:
    if router != "gateway":
        return (await lab.peer(SMG, " ".join(engines), _FAST_CLOCK)).client.url
    keys = "big:big-key,small:small-key"
    gateway = await lab.gateway(engines, await lab.sqlite(), (*_FAST_CLOCK, *GATEWAY), api_key=keys, log_level="error")
    return gateway.client.url


async def _drive(driver: Driver, servers: list[Server], agents: int, runs: list[Run], rng: Random) -> list[int]:
    """Returns the output tokens, the cached tokens and the prompt tokens that followed the warm-up."""

    def counts() -> list[int]:
        return [driver.tokens, sum(s.engine.hit for s in servers), sum(s.engine.queried for s in servers)]

    rng.shuffle(runs)
    queue, teams = itertools.cycle(runs), ["big"] * (agents * ENGINES) + ["small"] * ENGINES
    async with asyncio.TaskGroup() as group:
        work = [driver.chats("small", 5), *(driver.agent(team, queue, rng.uniform(0, 60)) for team in teams)]
        tasks = [group.create_task(job) for job in work]
        await asyncio.sleep(WARM_UP / SPEED)
        before = counts()
        await asyncio.sleep((SECONDS - WARM_UP) / SPEED)
        for task in tasks:
            task.cancel()
        return [after - earlier for after, earlier in zip(counts(), before, strict=True)]


def _wait(driver: Driver, kind: str, quantile: float) -> float:
    """A turn that still waits at the end counts with its wait so far."""
    turns = [turn for turn in driver.turns if turn.kind == kind and (turn.first_token or SECONDS) > WARM_UP]
    waits = sorted(max(0, (turn.first_token or SECONDS) - turn.sent) for turn in turns) or [0]
    return waits[min(len(waits) - 1, int(len(waits) * quantile))]


def print_results(results: Sequence[Result]) -> None:
    theirs = {result.agents: result.tokens_per_second for result in results if result.router == SMG.name}
    rows = [
        [
            str(result.agents),
            result.router + (" (**discard: the machine was too busy**)" if result.lag > MOST_LAG else ""),
            f"{result.tokens_per_second:,.0f}",
            f"{result.tokens_per_second / theirs[result.agents]:.2f}",
            f"{result.cached_share:.0%}",
            f"{result.longest_wait:.0f} s",
            f"{result.small_chat_p95:.1f} s, {result.small_agent_p95:.1f} s",
            str(result.errors),
        ]
        for result in results
    ]
    header = ["Agents for each engine", "Router", "Tokens a second", "Of smg's", "Cached", "Longest wait"]
    note = f"{ENGINES} simulated engines, for {SECONDS // 60} simulated minutes. Waits are for a first token."
    report.table("Fleet", note, [*header, "Small team's p95: chat, agent", "Errors"], rows)
