"""Requests that are repeated until the gateway gives the expected answer."""

from contextlib import suppress

import httpx

from tests.support.api_calls import get_status
from tests.support.processes import until

UNFINISHED = ("queued", "in_progress")


async def wait_for_status(client, path, code):
    """Returns once a GET of `path` is answered with this status."""

    async def it_does():
        with suppress(httpx.NetworkError, httpx.RemoteProtocolError):  # A worker that exits drops what it has not read.
            return await get_status(client, path) == code

    await until(it_does)


async def create_when_accepted(client, **body):
    """Asks until the turn is served."""

    async def attempt():
        reply = await client.ask(**body)
        return reply.status_code == 200 and reply.json()

    return await until(attempt)


async def wait_until_finished(client, response, *, through_errors=False):
    """Returns the stored response once it has ended. A failed retrieval fails the test, unless `through_errors`."""

    async def ended():
        reply = await client.get(f"/v1/responses/{response['id']}")
        if through_errors and reply.status_code != 200:
            return None
        assert reply.status_code == 200, reply.text
        return reply.json()["status"] not in UNFINISHED and reply.json()

    return await until(ended)
