"""A team's own limits hold across replicas. They may give way while the store is away, so no fault runs meanwhile."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from soak.client import Client, Setback
from soak.cluster import CAPPED_TURNS, METERED_TOKENS
from soak.ledger import require
from soak.script import MODEL, USAGE, question

_SECONDS = 2


def _on_each_replica(client: Client, times: int) -> list[Client]:
    return [replace(client, replicas=[replica]) for replica in client.replicas] * times


async def check_turns(client: Client) -> None:
    """Each turn takes `_SECONDS` or more, so those that have begun by then all ran at once."""
    asked = question(client.tenant, 0, words=10 * _SECONDS, pause=0.1)
    deadline = time.monotonic() + _SECONDS

    async def begins(client: Client) -> bool:
        with suppress(Setback):
            async with client.request("POST", "/responses", {"model": MODEL, "input": asked.text, "stream": True}) as r:
                in_time = time.monotonic() < deadline
                await r.read()
                return in_time
        return False

    at_once = sum(await asyncio.gather(*map(begins, _on_each_replica(client, 2 * CAPPED_TURNS))))
    require(at_once <= CAPPED_TURNS, "a team's max_turns holds across replicas", at_once, CAPPED_TURNS)


async def check_tokens(client: Client) -> None:
    allowed, served = METERED_TOKENS // sum(USAGE.values()), 0
    for each in _on_each_replica(client, allowed):
        with suppress(Setback):
            await each.call("POST", "/responses", {"model": MODEL, "input": question(client.tenant, 0).text})
            served += 1
    # A turn is charged as it ends, so the next may be admitted before that is counted.
    require(0 < served <= allowed + 2, "a team's tokens_per_minute holds across replicas", served, allowed)
