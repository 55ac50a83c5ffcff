"""MCP's older transport, HTTP+SSE: the server's messages come on one event stream, and the client posts its own.

The SDK has a client for it, but that only logs a refused POST or a foreign endpoint, and leaves the request waiting.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import anyio
import httpx2
from anyio.abc import ObjectReceiveStream, ObjectSendStream, TaskGroup
from mcp.shared.message import SessionMessage
from mcp.types import ErrorData, JSONRPCError, JSONRPCMessage, JSONRPCRequest, jsonrpc_message_adapter
from pydantic import ValidationError

from proxy.tools.mcp.policy import INTERNAL_ERROR

type _Incoming = SessionMessage | Exception


class NoEventStream(Exception):
    """The server does not speak this transport."""


@asynccontextmanager
async def sse_transport(
    url: str, http: httpx2.AsyncClient, max_event_size: int, on_excess: Callable[[], None], on_end: Callable[[], None]
) -> AsyncIterator[tuple[ObjectReceiveStream[_Incoming], ObjectSendStream[SessionMessage]]]:
    """A transport for the SDK's `Client`. `http` decides which URLs may be reached.

    When the stream ends it calls `on_end`, before any request fails, and then raises.
    """
    async with http.sse(url, max_event_size=max_event_size, follow_redirects=True) as source:
        if not is_event_stream(source.response):
            raise NoEventStream
        events = aiter(source)
        endpoint = await _endpoint(events, source.response.url)
        to_client, incoming = anyio.create_memory_object_stream[_Incoming]()
        outgoing, from_client = anyio.create_memory_object_stream[SessionMessage]()
        async with to_client, incoming, outgoing, from_client, anyio.create_task_group() as tasks:
            tasks.start_soon(_receive, events, to_client, on_excess, on_end)
            tasks.start_soon(_Poster(http, endpoint, to_client).post_all, from_client, tasks)
            yield incoming, outgoing
            tasks.cancel_scope.cancel()


def is_event_stream(response: httpx2.Response) -> bool:
    return response.is_success and response.headers.get("content-type", "").lower().startswith("text/event-stream")


async def _endpoint(events: AsyncIterator[httpx2.ServerSentEvent], stream_url: httpx2.URL) -> httpx2.URL:
    async for event in events:
        if event.event == "endpoint":
            return stream_url.join(event.data.strip())
    raise NoEventStream


async def _receive(
    events: AsyncIterator[httpx2.ServerSentEvent],
    to_client: ObjectSendStream[_Incoming],
    on_excess: Callable[[], None],
    on_end: Callable[[], None],
) -> None:
    try:
        async for event in events:
            if event.event == "message":
                with suppress(ValidationError):  # Such as a keep-alive.
                    await to_client.send(SessionMessage(jsonrpc_message_adapter.validate_json(event.data)))
    except httpx2.SSEError:
        on_excess()
        raise
    finally:
        on_end()
    raise httpx2.ReadError("it closed the connection")


class _Poster:
    """Posts the client's messages. A request that cannot be posted is answered with an error that says why."""

    def __init__(self, http: httpx2.AsyncClient, endpoint: httpx2.URL, to_client: ObjectSendStream[_Incoming]) -> None:
        self._http, self._endpoint, self._to_client = http, endpoint, to_client

    async def post_all(self, from_client: ObjectReceiveStream[SessionMessage], tasks: TaskGroup) -> None:
        async for sent in from_client:
            if isinstance(sent.message, JSONRPCRequest):  # A server may hold the POST until it has the result.
                tasks.start_soon(self._request, sent.message)
            else:
                await self._post(sent.message)

    async def _request(self, request: JSONRPCRequest) -> None:
        if reason := await self._post(request):
            # The query holds the session's id, which is a secret.
            endpoint = self._endpoint.copy_with(userinfo=b"", query=None, fragment=None)
            error = ErrorData(code=INTERNAL_ERROR, message=f"it takes messages at {endpoint}, but {reason}")
            await self._to_client.send(SessionMessage(JSONRPCError(jsonrpc="2.0", id=request.id, error=error)))

    async def _post(self, message: JSONRPCMessage) -> str | None:
        """Returns what went wrong, if anything did."""
        body = message.model_dump(by_alias=True, mode="json", exclude_unset=True)
        try:
            response = await self._http.post(self._endpoint, json=body, follow_redirects=True)
        except httpx2.RequestError as error:
            return str(error) or type(error).__name__
        return None if response.is_success else f"it answered with status {response.status_code}"
