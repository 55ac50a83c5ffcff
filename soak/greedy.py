"""A team that fills each shared limit of a replica in turn. While one is full, the quiet team asks for the same."""

import asyncio
import gzip
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache

import aiohttp
from msgspec import json

from soak.client import Client, Setback
from soak.cluster import MIB
from soak.ledger import Json, require
from soak.part import Part
from soak.script import GREEDY, MODEL, question

_SENDERS = 16
_STREAM_SENDERS = 128
"""More, since a stream opens only with its first token."""
_REFUSALS_ENOUGH = 16
_BODIES = 24
_BODY_BYTES = 16 * MIB
_LONG = {"model": MODEL, "input": question(GREEDY, 0, words=20, pause=1).text}
"""It outlasts a flood. It does end, since a turn whose id was lost to a fault cannot be cancelled."""

type Flood = Callable[[Client, list[str]], Awaitable[None]]
"""It adds the path of each background turn that it starts to the list."""


class Greedy:
    def __init__(self, client: Client, places: int, visit: Callable[[Part], Awaitable[None]]) -> None:
        self._client, self._places, self._visit = client, places, visit
        self.floods: tuple[Flood, ...] = (self._turns, self.bodies, self._readers, self._queue)

    async def flood(self, flood: Flood, replica: Part) -> None:
        """It has connections of its own, since it leaves most of them broken."""
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        started: list[str] = []
        try:
            async with aiohttp.ClientSession(connector=connector) as http:
                await flood(replace(self._client, http=http, replicas=[replica]), started)
        finally:
            await asyncio.gather(*(self._cancel(started) for _ in range(_SENDERS)))
        self._client.ledger.deeds["floods"] += 1

    async def _fill(self, client: Client, take: Callable[[], Awaitable[object]], senders: int) -> None:
        """Takes places until it is refused or a fault is in the way, and then lets the quiet team try."""
        tries, failures = iter(range(self._places * 5 // 4)), 0

        async def send() -> None:
            nonlocal failures
            while failures < _REFUSALS_ENOUGH and next(tries, None) is not None:
                try:
                    await take()
                except Setback:
                    failures += 1

        await asyncio.gather(*(send() for _ in range(senders)))
        await self._visit(client.replica())

    async def _turns(self, client: Client, started: list[str]) -> None:
        await self._fill_with_streams(client, "POST", "/responses", _LONG | {"stream": True, "store": False})

    async def _readers(self, client: Client, started: list[str]) -> None:
        with suppress(Setback):
            await _start(client, started)
            await self._fill_with_streams(client, "GET", f"{started[0]}?stream=true")

    async def _queue(self, client: Client, started: list[str]) -> None:
        await self._fill(client, lambda: _start(client, started), _SENDERS)

    async def _fill_with_streams(self, client: Client, method: str, path: str, body: Json | None = None) -> None:
        """It never reads them."""

        async def hold() -> None:
            held.callback((await client.open(method, path, body)).close)

        with ExitStack() as held:
            await self._fill(client, hold, _STREAM_SENDERS)

    async def _cancel(self, started: list[str]) -> None:
        while started:
            path = started.pop()
            require(await self._client.find("POST", f"{path}/cancel"), "an acknowledged turn can be read", path)

    async def bodies(self, client: Client, started: list[str]) -> None:
        """More at once than the replica has memory for. Most are compressed."""

        async def send(compressed: bool) -> None:
            headers = client.headers | ({"content-encoding": "gzip"} if compressed else {})
            url, data = f"{client.replica().url}/v1/responses", _large_body(compressed)
            with suppress(aiohttp.ClientError):  # A refusal may close the connection while the body is on its way.
                async with client.http.post(url, data=aiohttp.BytesPayload(data), headers=headers) as reply:
                    if reply.status not in (200, 413):
                        with suppress(Setback):
                            raise client.failure(reply.status, (await reply.json())["error"])

        await asyncio.gather(*(send(number % 6 > 0) for number in range(_BODIES)), self._visit(client.replica()))


async def _start(client: Client, started: list[str]) -> None:
    response = await client.call("POST", "/responses", _LONG | {"background": True})
    started.append(f"/responses/{response['id']}")


@cache
def _large_body(compressed: bool) -> bytes:
    asked = question(GREEDY, 0, words=3, pause=0.1, padding="x" * _BODY_BYTES)
    body = json.encode({"model": MODEL, "input": asked.text, "store": False})
    return gzip.compress(body) if compressed else body
