"""How much longer a stored turn takes when it has to wait for Redis's replicas."""

import asyncio
import time
from random import Random
from statistics import median

from redis.asyncio import Redis

from bench import report
from bench.lab import Lab, Server, open_lab
from bench.workloads import first_turn

TURNS = 400
COUNTS = (0, 1, 2)


async def replicas(runs: int, seed: int) -> None:
    async with open_lab() as lab:
        engine = await lab.engine()
        servers = {count: await _gateway_with(lab, engine, count) for count in COUNTS}
        samples: dict[int, list[float]] = {count: [] for count in COUNTS}
        for _ in range(runs):
            for count, server in servers.items():
                samples[count].append(await _median_latency(server, Random(seed)))
    note = f"The time of a small stored turn, one at a time: the median of {TURNS}, in each of {runs} runs."
    rows = ([str(count), report.quantity(samples[count])] for count in COUNTS)
    report.table("Replicas", note, ["Redis's replicas", "A turn takes"], rows)


async def _gateway_with(lab: Lab, engine: str, count: int) -> Server:
    store = await lab.redis("--repl-diskless-sync-delay", 0)
    for _ in range(count):
        await lab.redis("--replicaof", "127.0.0.1", store.url.rpartition(":")[2])
    async with Redis.from_url(store.url) as primary:
        while str(await primary.info("replication")).count("online") < count:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    return await lab.gateway([engine], store)


async def _median_latency(server: Server, rng: Random) -> float:
    seconds = []
    for _ in range(TURNS):
        started = time.perf_counter()
        await first_turn(server.client.json, rng)
        seconds.append(time.perf_counter() - started)
    return median(seconds)
