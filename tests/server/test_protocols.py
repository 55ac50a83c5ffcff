"""The server's HTTP protocol, on the test's own loop so that the order of its steps is fixed."""

import asyncio
import socket

import uvicorn
from starlette.responses import PlainTextResponse
from uvicorn.server import ServerState

from proxy.cli.protocols import Http


async def reply_to(request, app, *, half_close=False):
    """All that comes until the server closes the connection."""
    protocol = Http(uvicorn.Config(app, log_config=None), ServerState(), {})
    protocol.patience = 60
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.settimeout(30)
        theirs.sendall(request)
        if half_close:
            theirs.shutdown(socket.SHUT_WR)
        await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, ours)
        return await asyncio.to_thread(theirs.makefile("rb").read)


async def test_a_reply_that_is_ready_reaches_a_client_that_has_closed_its_own_half():
    """As a health check made with netcat does."""
    reply = await reply_to(b"GET / HTTP/1.1\r\nHost: gateway\r\n\r\n", PlainTextResponse("alive"), half_close=True)
    assert reply.endswith(b"alive")


async def test_a_reply_with_an_empty_body_ends():
    assert (await reply_to(b"GET / HTTP/1.0\r\n\r\n", PlainTextResponse(""))).startswith(b"HTTP/1.1 200")
