"""The connections to an engine: when they are used again, and what an engine may do with them."""

import asyncio
import contextlib
import json
import os
import re
from pathlib import Path

import pytest

from tests.support.client import KEY, TENANT_FLAGS, text_of
from tests.support.engine import RESET, Answer, Refusal
from tests.support.processes import until

ANSWER = json.dumps({"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}]}).encode()
WHOLE = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(ANSWER), ANSWER)


class BareEngine:
    """Writes `reply` to each chat request, byte for byte."""

    def __init__(self):
        self.reply, self.reads_body, self.then_closes, self.connections = WHOLE, True, False, []

    async def serve(self, reader, writer):
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
            while (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"GET"):
                writer.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
            while self.reads_body:
                await reader.readexactly(int(re.search(rb"content-length: (\d+)", head.lower())[1]))
                self.connections.append(writer)
                writer.write(self.reply)
                if self.then_closes:
                    return
                head = await reader.readuntil(b"\r\n\r\n")
            self.connections.append(writer)
            writer.write(self.reply)
            await writer.wait_closed()


@pytest.fixture
async def bare_engine(serve_gateway):
    """An engine on a bare TCP socket, whose `gateway` is a client of a gateway in front of it."""
    engine = BareEngine()
    async with await asyncio.start_server(engine.serve, "127.0.0.1", 0) as server:
        engine.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        engine.gateway = await serve_gateway(engine, probe_interval=3600, api_key=[f"team:{KEY}"])
        yield engine
        for writer in engine.connections:
            writer.close()


@pytest.mark.parametrize(
    ("reply", "then_closes"),
    [
        (b"HTTP/1.1 103 Early Hints\r\n\r\n" + WHOLE, False),
        (b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(ANSWER), ANSWER), False),
        (b"HTTP/1.0 200 OK\r\n\r\n" + ANSWER, True),
        (WHOLE, True),
    ],
    ids=["interim reply", "chunks", "ended by closing", "closed unannounced"],
)
async def test_every_way_to_frame_an_answer_is_read(bare_engine, reply, then_closes):
    bare_engine.reply, bare_engine.then_closes = reply, then_closes
    assert [text_of(await bare_engine.gateway.create(input="a", store=False)) for _ in range(3)] == ["ok"] * 3


@pytest.mark.parametrize("reply", [b"", b"nonsense\r\n\r\n", WHOLE[:-5]], ids=["nothing", "not HTTP", "cut short"])
async def test_what_is_no_whole_answer_is_an_error_of_the_engine(bare_engine, reply):
    bare_engine.reply, bare_engine.then_closes = reply, True
    assert (await bare_engine.gateway.ask(input="a")).status_code in (502, 503)


@pytest.mark.parametrize("size", [30_000, 900_000, 30_000_000])
async def test_a_connection_whose_request_was_refused_unread_is_not_used_again(bare_engine, size):
    bare_engine.reply, bare_engine.reads_body = b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n", False
    assert (await bare_engine.gateway.ask(input="a" * size, store=False)).status_code in (400, 413)
    bare_engine.reply, bare_engine.reads_body = WHOLE, True
    assert text_of(await bare_engine.gateway.create(input="a")) == "ok"
    assert len(set(bare_engine.connections)) == 2


@pytest.mark.parametrize(
    "reply", [b"", b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n"], ids=["left", "refused"]
)
async def test_a_request_that_an_engine_never_reads_leaves_no_socket_open(bare_engine, start_gateway, reply):
    bare_engine.reply, bare_engine.reads_body = reply, False
    gateway = await asyncio.to_thread(start_gateway, *TENANT_FLAGS, "--probe-interval", 3600, engines=[bare_engine])
    descriptors = Path(f"/proc/{gateway.server.process.pid}/fd")

    def sockets():
        with contextlib.suppress(FileNotFoundError):
            return {link for entry in descriptors.iterdir() if (link := os.readlink(entry)).startswith("socket:")}

    before = await until(sockets)
    asking = asyncio.create_task(gateway.ask(input="a" * 30_000_000, store=False))
    await until(lambda: bare_engine.connections)
    if not reply:
        asking.cancel()
    await asyncio.wait([asking])
    await until(lambda: (now := sockets()) and now <= before)


async def test_an_empty_body_reaches_the_engine(bare_engine):
    form = {"content-type": "multipart/form-data; boundary=b"}
    assert (await bare_engine.gateway.post("/v1/audio/transcriptions", headers=form)).status_code == 200


async def test_a_cookie_that_an_engine_sets_for_one_caller_is_sent_for_nobody(serve_gateway, engine):
    gateway = await serve_gateway(engine.url.replace("127.0.0.1", "localhost"))  # Jars ignore an address's cookies.
    engine.will(Refusal(400, headers={"set-cookie": "session=first"}))
    await gateway.refused(input="a")
    await gateway.create(input="a")
    assert "cookie" not in engine.headers[-1]


async def test_an_engines_redirect_is_not_followed(serve_gateway, engine, start_engine):
    gateway, elsewhere = await serve_gateway(engine), start_engine()
    engine.default = Refusal(307, headers={"location": f"{elsewhere.url}/v1/chat/completions"})
    await gateway.refused(502, input="a")
    assert not elsewhere.paths


async def warm_connections(gateway, engine, count):
    engine.will(*[Answer([0.2, "ok"])] * count)
    await asyncio.gather(*(gateway.create(input="a") for _ in range(count)))
    engine.requests.clear()


async def test_a_request_that_the_engine_drops_late_is_not_sent_again_on_each_idle_connection(start_gateway, engine):
    gateway = start_gateway()
    await warm_connections(gateway, engine, 6)
    engine.default = Answer([0.7, RESET])
    assert (await gateway.refused(503, input="a"))["code"] == "engine_unreachable"
    assert len(engine.requests) == 1
