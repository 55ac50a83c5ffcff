"""The admin routes on a large store: `python -m bench.admin [redis | sqlite] [RESPONSES]`."""

import asyncio
import sys
import time
from contextlib import aclosing
from itertools import batched
from random import Random

import aiohttp
import uvloop

from bench import report
from bench.lab import open_lab
from proxy.store.backend import Backend, Put, Renew, Step, Transaction, now_ms
from proxy.store.catalog import Entry, Owner, adding
from proxy.store.records import TurnRecord, pack_value
from proxy.store.store import open_backend
from proxy.wire.caller import tenant_digest

ADMIN_KEY = "bench-admin-key"
TEAMS = [f"team{number}" for number in range(4)]
DAYS, TRIES = 30, 21


def queries(start: float) -> dict[str, dict[str, str]]:
    return {
        "none": {},
        "a team with a quarter of them": {"tenant": "team1"},
        "that, and a user with 1 in 1,000 of its own": {"tenant": "team1", "user": "user7"},
        "a model with 1 in 10,000": {"model": "rare"},
        "a status with 1 in 1,000": {"status": "failed"},
        "a user who has none": {"user": "nobody"},
        "a team, until the second day": {"tenant": "team1", "until": str(int(start + 86400))},
        "a team and that model, which it never uses": {"tenant": "team0", "model": "rare"},
        "a team and a model with a quarter each, which never meet": {"tenant": "team1", "model": "own"},
    }


async def fill(backend: Backend, count: int, start: float) -> None:
    """Writes the rows and entries of small responses. The user `heavy` of `team0` has a tenth of them."""
    rng, expires = Random(0), now_ms() + 86_400_000
    data = await pack_value(TurnRecord(response={"status": "completed", "background": False}))
    for numbers in batched(range(count), 500):
        steps = []
        for number in numbers:
            team, key = rng.choice(TEAMS), f"r{rng.randbytes(16).hex()}"
            partition = f"{tenant_digest('name', team, '')}.{rng.randbytes(8).hex()}"
            user = "heavy" if team == "team0" and rng.random() < 0.4 else f"user{rng.randrange(1000)}"
            model = "own" if team == "team0" else "rare" if rng.random() < 1 / 7500 else "common"
            facts = {"model": model, "status": "failed" if rng.random() < 0.001 else "completed"}
            created = start + DAYS * 86400 * number / count
            entry = Entry.new(partition, key, Owner(team, user), len(data), expires, created=created, **facts)
            steps += adding(entry), Step(partition, [Put(key, "done", data=data), Renew(key, expires)])
        await backend.apply("bench", Transaction(first=steps))


async def main(kind: str = "redis", count: str = "1000000") -> None:
    async with open_lab() as lab:
        store = await (lab.redis("--appendonly", "no") if kind == "redis" else lab.sqlite())
        start = time.time() - DAYS * 86400
        async with aclosing(open_backend(store.url)) as backend:
            await fill(backend, int(count), start)
        keys = ",".join(f"{team}:key-of-{team}" for team in TEAMS)
        url = (await lab.gateway([await lab.engine()], store, api_key=keys, admin_key=ADMIN_KEY)).client.url

        async def timed(method: str, route: str, query: dict[str, str]) -> tuple[float, aiohttp.ClientResponse]:
            began, headers = time.perf_counter(), {"Authorization": f"Bearer {ADMIN_KEY}"}
            while True:
                path, timeout = f"{url}/admin/{route}", aiohttp.ClientTimeout()
                async with lab.http.request(method, path, params=query, headers=headers, timeout=timeout) as reply:
                    await reply.read()
                if reply.status != 503:
                    reply.raise_for_status()
                    return time.perf_counter() - began, reply
                await asyncio.sleep(1)

        seconds, _ = await timed("GET", "data", {"tenant": "team0", "user": "nobody"})
        rows = [["a pass that finds nothing old, while an export waits", report.quantity([seconds])]]
        for name, query in queries(start).items():
            samples = [(await timed("GET", "responses", query))[0]]
            samples += [(await timed("GET", "responses", query))[0] for _ in range(TRIES - 1 if samples[0] < 1 else 0)]
            rows.append([f"a page of 20, with the filter: {name}", report.quantity(samples)])
            report.progress(" ".join(rows[-1]))
        seconds, reply = await timed("DELETE", "data", {"tenant": "team0", "user": "heavy"})
        rows.append([f"erasing {(await reply.json())['responses']:,} responses", report.quantity([seconds])])
    report.table("Admin routes", f"{int(count):,} responses on {kind}.", ["Request", "Takes"], rows)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
