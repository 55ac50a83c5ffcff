"""The bounds on what a client may send."""

import gzip
import json
import zlib

import pytest
from compression import zstd

from tests.support.client import after, user
from tests.support.websocket import last_frame, open_websocket, send_turn


async def in_pieces(body):
    for start in range(0, len(body), 4096):
        yield body[start : start + 4096]


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/chat/completions", "/v1/conversations"])
async def test_a_body_is_bounded_however_it_comes(serve_gateway, engine, path):
    gateway = await serve_gateway(engine, max_body=10_000)
    body = json.dumps({"model": "m", "input": "x" * 10_000}).encode()
    packed = {"gzip": gzip.compress(body), "deflate": zlib.compress(body), "zstd": zstd.compress(body)}
    for coding, content in [("identity", body), ("identity", in_pieces(body)), *packed.items()]:
        assert (await gateway.post(path, content=content, headers={"content-encoding": coding})).status_code == 413


async def test_a_websocket_frame_is_bounded(serve_gateway, engine):
    async with open_websocket(await serve_gateway(engine, max_body=10_000)) as socket:
        await send_turn(socket, input="x" * 10_000)
        assert (await last_frame(socket))["status"] == 413


@pytest.mark.parametrize("depth", [300, 50_000])
@pytest.mark.parametrize("field", ["input", "metadata", "text", "chat_template_kwargs"])
async def test_nesting_is_bounded(gateway, field, depth):
    body = f'{{"model": "m", "input": "a", "{field}": {"[" * depth}{"]" * depth}}}'
    assert (await gateway.post("/v1/responses", content=body)).status_code == 400


async def test_the_fields_of_a_request_are_bounded(gateway):
    assert "fields" in (await gateway.refused(input="a", **{f"k{number}": 1 for number in range(2000)}))["message"]


async def test_items_and_history_are_bounded(serve_gateway, engine):
    gateway = await serve_gateway(engine, max_items=10, max_history=50_000)
    await gateway.create(input=[user("a")] * 10)
    assert (await gateway.refused(input=[user("a")] * 11))["code"] == "too_many_items"
    first = await gateway.create(input="x" * 30_000)
    assert (await gateway.refused(input="y" * 30_000, **after(first)))["code"] == "context_length_exceeded"
