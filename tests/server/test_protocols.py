"""The server's bounds on clients, over raw sockets. `tests/edge/test_limits.py` has those on bodies and readers."""

import asyncio
import contextlib

import pytest
from websockets.exceptions import ConnectionClosed

from proxy.settings import MIB
from tests.support.processes import until
from tests.support.websocket import last_frame, open_websocket, send_turn

HEALTH = b"GET /health HTTP/1.1\r\nhost: gateway\r\n\r\n"


async def replies_to(gateway, *requests, half_close=False):
    """All that comes until the server closes the connection."""
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.server.port)
    with contextlib.closing(writer):
        writer.write(b"".join(requests))
        if half_close:
            writer.write_eof()
        async with asyncio.timeout(30):
            return await reader.read()


async def test_a_reply_that_is_ready_reaches_a_client_that_has_closed_its_own_half(start_gateway):
    """As a health check made with netcat does."""
    assert (await replies_to(start_gateway(), HEALTH, half_close=True)).endswith(b'{"status":"ok"}')


async def test_a_reply_with_an_empty_body_ends(start_gateway):
    assert (await replies_to(start_gateway(), b"OPTIONS /health HTTP/1.0\r\n\r\n")).startswith(b"HTTP/1.1 200")


async def test_half_a_request_behind_a_whole_one_does_not_hold_the_connection(start_gateway):
    replies = await replies_to(start_gateway("--client-timeout", 0.5), HEALTH, HEALTH, HEALTH[:20])
    assert replies.count(b"200 OK") == 2


async def test_a_websocket_follows_max_body_as_the_settings_file_changes_it(start_gateway, engine, tmp_path):
    (settings := tmp_path / "gateway.toml").write_text(f"max_body = {MIB}")
    gateway, large = start_gateway("--config", settings), {"input": "a" * 3 * MIB, "store": False}

    async def set_max_body(size, status):
        async def is_in_force():
            return (await gateway.ask(**large)).status_code == status

        settings.write_text(f"max_body = {size}")
        await until(is_in_force)

    async with open_websocket(gateway) as opened_before:
        await set_max_body(4 * MIB, 200)
        async with open_websocket(gateway) as opened_after:
            for socket in (opened_before, opened_after, opened_before):
                await send_turn(socket, **large)
                assert (await last_frame(socket))["type"] == "response.completed"
        await set_max_body(MIB, 413)
        with pytest.raises(ConnectionClosed, match="1009"):
            await send_turn(opened_before, **large)
            await last_frame(opened_before)
