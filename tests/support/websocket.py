"""Turns over a WebSocket."""

import json

from websockets.asyncio.client import connect

from tests.support.shapes import TERMINAL


def open_websocket(client, **options):
    """Connects to the gateway of `client`, with its key. Await it, or use it in `async with`."""
    headers = {name: value for name, value in client.headers.items() if name == "authorization"}
    return connect(f"ws{client.url[4:]}/v1/responses", additional_headers=headers, proxy=None, **options)


async def send_turn(socket, **body):
    await socket.send(json.dumps({"type": "response.create", "model": "m", **body}))


async def last_frame(socket):
    """Reads up to the next terminal event or error, and returns that."""
    while (frame := json.loads(await socket.recv()))["type"] not in (*TERMINAL, "error"):
        pass
    return frame
