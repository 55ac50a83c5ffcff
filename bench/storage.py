"""How much of Redis's memory a stored turn takes, for each way of keeping a history."""

from collections.abc import Awaitable, Callable
from random import Random

from redis.asyncio import Redis

from bench import report
from bench.client import Client
from bench.dialogue import Agent, Chain
from bench.lab import open_lab
from bench.workloads import CALL, PARAGRAPH, SHORT, first_turn

TURNS = 200


async def small_turns(client: Client, rng: Random) -> None:
    for _ in range(TURNS):
        await first_turn(client.json, rng)


async def chat(client: Client, rng: Random, *, in_conversation: bool = False) -> None:
    chain = Chain(rng)
    if in_conversation:
        await chain.open_conversation(client, 0, 0)
    for _ in range(TURNS):
        await chain.turn(client.json, 450, PARAGRAPH)


async def agent(client: Client, rng: Random, *, chained: bool = False, **fields: object) -> None:
    working = Agent(rng).begin(store=True, **fields)

    async def send(body: dict[str, object]) -> object:
        reply = await (client.background if "background" in fields else client.json)(body)
        if chained:
            working.fields["previous_response_id"] = reply.response["id"]
        return reply

    for _ in range(TURNS):
        await working.round(send, CALL)
        if chained:
            del working.items[:-1]


async def one_picture(client: Client, rng: Random) -> None:
    (shown := Chain(rng)).show(100_000)
    for _ in range(TURNS):
        await shown.fork().turn(client.json, 100, SHORT)


WORKLOADS: dict[str, Callable[[Client, Random], Awaitable[None]]] = {
    "A question of 100 bytes and a short answer": small_turns,
    "A chat of 1 KB a turn, chained": chat,
    "The same in a conversation": lambda *given: chat(*given, in_conversation=True),
    "An agent with 16 tools and 2.4 KB a round, chained": lambda *given: agent(*given, chained=True),
    "The same, replaying its history": agent,
    "The same, chained in the background, with its events": lambda *given: agent(*given, chained=True, background=True),
    "A question about the same picture of 100 KB": one_picture,
}


async def storage(seed: int) -> None:
    rows = []
    for title, work in WORKLOADS.items():
        async with open_lab() as lab:
            store = await lab.redis()
            await work((await lab.gateway([await lab.engine()], store)).client, Random(seed))
            async with Redis.from_url(store.url) as redis:
                size = sum([await redis.memory_usage(key, samples=0) or 0 async for key in redis.scan_iter(count=1000)])
        rows.append([title, report.quantity([size / TURNS], report.BYTES)])
    note = f"Redis's MEMORY USAGE of every key after {TURNS} turns, divided by their number."
    report.table("Storage", note, ["Work", "A turn takes"], rows)
