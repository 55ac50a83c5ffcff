"""Clients that send or read too slowly are dropped."""

import asyncio
import contextlib
import json
import socket

import pytest

from tests.support.client import Client
from tests.support.engine import Answer, ScriptedEngine
from tests.support.processes import GatewayServer, until
from tests.support.websocket import last_frame, open_websocket, send_turn


@pytest.fixture(scope="module")
def short_timeout_server(tmp_path_factory):
    """A gateway process that waits one second for a client. Its `engine` is its own."""
    folder = tmp_path_factory.mktemp("short-timeout")
    with ScriptedEngine() as engine:
        flags = ("--upstream", engine.url, "--store", f"sqlite:///{folder}/store.db", "--client-timeout", 1)
        with GatewayServer(folder, *flags) as server:
            server.engine = engine
            yield server


def head(path, length):
    return f"POST {path} HTTP/1.1\r\nHost: gateway\r\nContent-Length: {length}\r\n\r\n".encode()


@pytest.mark.parametrize(
    ("opening", "drip", "answer"),
    [
        (b"", b"", b""),
        (b"POST /v1/responses HTTP/1.1\r\nX-Slow: ", b"a", b""),
        (b"GET /health HTTP/1.1\r\nHost: gateway\r\n\r\nGET /health HTTP/1.1\r\nX-Slow: ", b"a", b"HTTP/1.1 200"),
        (head("/v1/responses", 10**6), b"", b"HTTP/1.1 408"),
        (head("/v1/responses", 10**6), b" ", b"HTTP/1.1 408"),
        (head("/nowhere", 10**6), b" ", b"HTTP/1.1 404"),
    ],
    ids=["nothing", "head", "second head", "no body", "dripping body", "unwanted body"],
)
async def test_a_slow_sender_is_dropped(short_timeout_server, opening, drip, answer):
    reader, writer = await asyncio.open_connection("127.0.0.1", short_timeout_server.port)
    writer.write(opening)
    received = b""
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        async with asyncio.timeout(20):
            while not reader.at_eof():
                try:
                    received += await asyncio.wait_for(reader.read(4096), 0.15)
                except TimeoutError:
                    writer.write(drip)
    assert received[:12] == answer


async def test_a_requests_head_is_bounded(short_timeout_server):
    reader, writer = await asyncio.open_connection("127.0.0.1", short_timeout_server.port)
    writer.write(b"GET /health HTTP/1.1\r\nHost: gateway\r\nX-Large: %b\r\n\r\n" % (b"a" * 4_000_000))
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        assert not (await reader.read(100)).startswith(b"HTTP/1.1 200")


FLOOD = Answer(["x" * 10_000] * 20_000)
"""200 MB. An engine that is abandoned partway was held back by the reader, not buffered for it."""


@pytest.mark.parametrize(
    ("path", "pipelined"), [("/v1/responses", False), ("/v1/chat/completions", False), ("/v1/responses", True)]
)
async def test_a_stalled_reader_holds_back_the_engine_and_is_dropped(short_timeout_server, path, pipelined):
    (engine := short_timeout_server.engine).reset()
    engine.will(FLOOD)
    body = json.dumps({"model": "m", "stream": True, "input": "a", "messages": []}).encode()
    with socket.create_connection(("127.0.0.1", short_timeout_server.port)) as stalled:
        stalled.sendall(head(path, len(body)) + body)
        if pipelined:
            await asyncio.sleep(0.8)
            with contextlib.suppress(ConnectionError):  # A slow machine gets here after the drop.
                stalled.sendall(b"GET /health HTTP/1.1\r\nHost: gateway\r\n\r\n")
        await until(lambda: engine.abandoned)
    await Client(short_timeout_server.url).create(input="a")


async def test_a_stalled_websocket_reader_is_dropped(short_timeout_server):
    (engine := short_timeout_server.engine).reset()
    engine.will(FLOOD)
    async with open_websocket(Client(short_timeout_server.url), close_timeout=0) as stalled:
        stalled.transport.pause_reading()
        await send_turn(stalled, input="a")
        await until(lambda: engine.abandoned)


async def test_a_quiet_client_is_not_a_stalled_one(short_timeout_server):
    short_timeout_server.engine.reset()
    short_timeout_server.engine.will(Answer([1.5, "late"]))
    async with open_websocket(client := Client(short_timeout_server.url)) as idle:
        await client.create(input="a")
        await send_turn(idle, input="a")
        assert (await last_frame(idle))["type"] == "response.completed"
