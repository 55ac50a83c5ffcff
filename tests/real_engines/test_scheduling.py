"""The scheduler, against the engines' own accounts of their caches."""

import asyncio
from contextlib import ExitStack
from random import Random

import pytest

from tests.real_engines.servers import CACHE_BLOCK, ENGINE_KEY, Vllm
from tests.support.client import Client, after
from tests.support.processes import GatewayServer, until

SMALL_CACHE = 6400
AGENTS, TURNS = 24, 8


async def room_of(client, engine):
    lines = (await client.get("/metrics", headers={"authorization": "Bearer watch"})).text.splitlines()
    return sum(
        float(line.split()[1]) for line in lines if line.startswith(f'rg_engine_cache_tokens{{engine="{engine.url}"')
    )


def gateway_for(engines, folder, *flags):
    upstreams = [word for engine in engines for word in ("--upstream", engine.url)]
    keys = ("--upstream-api-key", ENGINE_KEY, "--metrics-key", "watch")
    return GatewayServer(folder, *upstreams, *keys, "--store", f"sqlite:///{folder}/store.db", *flags)


async def test_the_room_is_read_from_the_engine(real_engine, tmp_path):
    with gateway_for([real_engine], tmp_path) as server:
        async with Client(server.url) as client:
            room = await until(lambda: room_of(client, real_engine))
    assert room == 16384 if real_engine.kind == "sglang" else room > 4096


@pytest.fixture
def small_engines(tmp_path_factory, redis_server):
    blocks = ("--num-gpu-blocks-override", SMALL_CACHE // CACHE_BLOCK)
    with ExitStack() as stack:
        yield [stack.enter_context(Vllm(tmp_path_factory.mktemp("vllm"), redis_server.url, *blocks)) for _ in range(2)]


async def test_agents_that_outgrow_two_caches_get_more_hits_when_they_take_turns(small_engines, tmp_path_factory):
    async def agent(client, rng):
        link, text = {}, " ".join(str(rng.randrange(10**4)) for _ in range(200))
        for _ in range(TURNS):
            saying = small_engines[0].saying("word " * rng.randint(10, 40))
            link, text = after(await client.stream_to_end(input=text, **saying, **link)), "Go on."

    def counters():
        return [sum(e.metric(f"prefix_cache_{name}_total") for e in small_engines) for name in ("hits", "queries")]

    async def hit_share(seed, *flags):
        before = counters()
        with gateway_for(small_engines, tmp_path_factory.mktemp("gateway"), *flags) as server:
            async with Client(server.url) as client:
                for engine in small_engines if not flags else ():
                    assert await until(lambda engine=engine: room_of(client, engine)) == pytest.approx(
                        SMALL_CACHE, 0.01
                    )
                await asyncio.gather(*(agent(client, Random(seed + number)) for number in range(AGENTS)))
        hits, queries = (now - earlier for now, earlier in zip(counters(), before, strict=True))
        print(f"{' '.join(flags) or 'defaults'}: {hits:.0f} hits of {queries:.0f} tokens")
        return hits / queries

    placed, held = await hit_share(0, "--max-wait", "0"), await hit_share(1000)
    assert held > placed + 0.3
