"""Reads events from SSE and WebSockets, and checks each stream's shape."""

import asyncio

import aiohttp

from soak.client import PATIENCE, Client
from soak.ledger import Json, Violation, require, text_of

TERMINAL = ("response.completed", "response.incomplete", "response.failed")
_ONE_ENDING = "a stream has exactly one terminal event, at its end"


def ending_of(events: list[Json]) -> Json:
    """The Response that a whole stream ends in."""
    kinds = [event["type"] for event in events]
    about = (events[0].get("response", {}).get("id") if events else None, kinds)
    require(kinds and [kind for kind in kinds if kind in TERMINAL] == kinds[-1:], _ONE_ENDING, *about)
    numbers = [event["sequence_number"] for event in events]
    is_in_order = kinds[0] == "response.created" and numbers == list(range(len(events)))
    require(is_in_order, "each event comes once, in order", about[0], numbers)
    response: Json = events[-1]["response"]
    streamed = "".join(event.get("delta", "") for event in events)
    require(streamed == text_of(response), "the deltas add up to the answer", about[0], streamed, text_of(response))
    return response


async def read_sse(client: Client, path: str, body: Json | None, events: list[Json], most: int | None = None) -> bool:
    """Adds to `events` as they come. Returns False if it hung up, which it does once it has `most`."""
    async with client.request("POST" if body else "GET", path, body) as reply:
        pending, dones = b"", 0
        async for data in reply.content.iter_any():
            *frames, pending = (pending + data).split(b"\n\n")
            for frame in frames:
                require(not dones, _ONE_ENDING, "after [DONE]", frame)
                if frame.startswith(b":"):  # A comment, which keeps the connection open.
                    continue
                if frame == b"data: [DONE]":
                    dones += 1
                    continue
                events.append(client.read(frame.partition(b"data: ")[2]))
                if len(events) == most and events[-1]["type"] not in (*TERMINAL, "error"):
                    reply.close()
                    client.ledger.deeds["hang-ups"] += 1
                    return False
    require(dones and not pending and events and events[-1]["type"] in TERMINAL, _ONE_ENDING, path, events[-1:])
    return True


class Socket:
    """A WebSocket that opens when it is first used, and again after it is lost."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._socket: aiohttp.ClientWebSocketResponse | None = None

    async def _opened(self) -> aiohttp.ClientWebSocketResponse:
        if self._socket is None:
            client = self._client
            self._replica = client.replica()
            self._starts = self._replica.starts
            self._socket = await client.http.ws_connect(f"{self._replica.url}/v1/responses", headers=client.headers)
        return self._socket

    async def read(self, body: Json, events: list[Json], most: int | None = None) -> bool:
        """As `read_sse`."""
        try:
            async with asyncio.timeout(PATIENCE):
                socket = await self._opened()
                await socket.send_json({"type": "response.create", **body})
                while (message := await socket.receive()).type is aiohttp.WSMsgType.TEXT:
                    event = self._client.read(message.data.encode())
                    if event["type"] == "error":
                        require(not events, _ONE_ENDING, "an error frame within a turn", event)
                        raise self._client.failure(event["status"], event["error"])
                    events.append(event)
                    if event["type"] in TERMINAL:
                        return True
                    if len(events) == most:
                        await self.close()
                        self._client.ledger.deeds["hang-ups"] += 1
                        return False
        except TimeoutError:
            raise Violation("no request hangs", ("WebSocket", events[-1:])) from None
        except (aiohttp.ClientError, ConnectionError) as error:
            cause: object = error
        else:
            cause = message
        await self.close()
        raise self._client.cut(self._replica, self._starts, cause)

    async def close(self) -> None:
        if socket := self._socket:
            self._socket = None
            await socket.close()
