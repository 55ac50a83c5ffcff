"""Turns through OpenAI's own client, whose retries go to either replica."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, override

import httpx2
import openai

from soak.client import PATIENCE, Client, Setback
from soak.cluster import key_of
from soak.ledger import UNFINISHED, Json, Violation, require
from soak.streams import TERMINAL

_SHORT_TIMEOUT = 0.3
"""Less than a slow turn takes, even with the SDK's first backoff added, so a retry meets a turn that still runs."""


class _Balancer(httpx2.AsyncHTTPTransport):
    """Chooses a replica for each try, and counts what the SDK would hide."""

    def __init__(self, client: Client) -> None:
        super().__init__(verify=False)  # Plain HTTP need not load the authorities.
        self._client = client

    @override
    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        client = self._client
        request.url = request.url.copy_with(port=client.replica().server.port)
        client.ledger.deeds["SDK retries"] += request.headers["x-stainless-retry-count"] != "0"
        try:
            reply = await super().handle_async_request(request)
        except AttributeError as error:
            # anyio raises this on uvloop for a connection that is reset as it opens, as when its replica is killed.
            if error.name != "getpeername":
                raise
            raise httpx2.ConnectError("reset while connecting") from error
        if reply.status_code == 429 or reply.status_code >= 500:
            client.failure(reply.status_code, client.read(await reply.aread())["error"])
        return reply


class Sdk:
    def __init__(self, client: Client, api: openai.AsyncOpenAI) -> None:
        self.client, self._api = client, api

    async def create(self, body: Json, key: str | None = None, *, impatient: bool = False) -> Json:
        """One call with its retries. Returns the finished Response, whatever its status, or raises a Setback."""
        client = self.client
        options = {"extra_headers": {"idempotency-key": key} if key else {}}
        try:
            async with asyncio.timeout(PATIENCE):
                response = await self._create(body | options | {"timeout": _SHORT_TIMEOUT if impatient else None})
        except TimeoutError:
            raise Violation("no request hangs", ("SDK", key, body)) from None
        except (openai.APITimeoutError, httpx2.TimeoutException):
            return await self.create(body, key)
        except (openai.APIConnectionError, httpx2.TransportError):
            raise client.setback("connection lost with its replica") from None
        except openai.APIStatusError as error:
            if error.status_code == 429 or error.status_code >= 500:
                raise Setback(error.code) from None
            # A repeat may be told that the first try's response is lost. Its sender knows whether that is fair.
            if error.code == "already_served":
                raise client.setback(str(error.code)) from None
            raise client.failure(error.status_code, {"code": error.code, "message": error.message}) from None
        except openai.APIError as error:  # An error event.
            raise client.setback(str(error.code)) from None
        if response["status"] in UNFINISHED:
            response = await client.finished(response["id"])
        if response["status"] == "failed":
            client.failed(response)
        return response

    async def _create(self, arguments: Json) -> Any:
        reply = await self._api.responses.create(**arguments)
        if arguments.get("stream"):
            events = []
            try:
                async with reply:
                    async for event in reply:
                        events.append(event)
            except openai.APIError as error:
                if not (events and "starting_after" in error.message):
                    raise
                # Only the stream has failed. The background turn goes on, so to send it again would make a second.
                self.client.setback("follower lost the store")
                return await self.client.finished(events[0].response.id)
            endings = [event for event in events if event.type in TERMINAL]
            require(len(endings) == 1, "a stream has exactly one terminal event, at its end", "SDK", len(endings))
            reply = endings[0].response
        return self.client.read(reply.to_json(indent=None, warnings=False).encode())


@asynccontextmanager
async def sdk_of(client: Client) -> AsyncIterator[Sdk]:
    http = httpx2.AsyncClient(transport=_Balancer(client), trust_env=False)
    url = f"{client.replicas[0].url}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key=key_of(client.tenant), http_client=http) as api:
        yield Sdk(client, api)
