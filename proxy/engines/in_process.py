"""The httpx transport into an ASGI app in this process, for middleware mode."""

import asyncio
from collections.abc import AsyncIterator
from typing import override

import httpx
from starlette.types import ASGIApp, Message

from proxy.observe.logs import log

_INHERITED = ("app", "state", "client", "server", "scheme", "root_path", "user", "auth", "session")
_GRACE = 0.5
_RUNNING: set[asyncio.Task[None]] = set()


class InProcessTransport(httpx.AsyncBaseTransport):
    """Calls an ASGI app directly. Unlike httpx's own, it hands each piece of the body on as it comes."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    @override
    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        outer = request.extensions["caller"].scope
        path = outer.get("root_path", "") + request.url.path
        headers = [(name.lower(), value) for name, value in request.headers.raw if name.lower() != b"host"]
        body = await request.aread()
        headers.append((b"content-length", b"%d" % len(body)))
        scope = {name: outer[name] for name in _INHERITED if name in outer} | {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "method": request.method,
            "scheme": outer.get("scheme", "http").replace("ws", "http"),
            "path": path,
            "raw_path": path.encode(),
            "query_string": b"",
            "headers": [*(header for header in outer["headers"] if header[0] == b"host"), *headers],
            "state": dict(outer.get("state", {})),
        }
        call = _InnerCall(body)
        call.start(self._app, scope)
        try:
            start = await call.next_message()
        except httpx.ReadError:  # What a server would answer for an app that raised.
            return httpx.Response(500, stream=httpx.ByteStream(b"The app's chat route failed."))
        except BaseException:
            await call.aclose()
            raise
        return httpx.Response(start["status"], headers=list(start.get("headers", ())), stream=call)


class _InnerCall(httpx.AsyncByteStream):
    def __init__(self, body: bytes) -> None:
        self._body: bytes | None = body
        self._messages: list[Message] = []
        self._buffered = 0
        self._changed = asyncio.Event()
        self._drained = asyncio.Event()
        self._closed = asyncio.Event()
        self._complete = False

    def start(self, app: ASGIApp, scope: Message) -> None:
        self._task = asyncio.create_task(self._run(app, scope))
        _RUNNING.add(self._task)
        self._task.add_done_callback(_RUNNING.discard)

    async def _run(self, app: ASGIApp, scope: Message) -> None:
        try:
            await app(scope, self._receive, self._send)
        except Exception:
            if self._complete or not self._closed.is_set():
                log.exception("The app behind the middleware failed")
        finally:
            self._messages.append({"type": "ended"})
            self._changed.set()

    async def _receive(self) -> Message:
        if self._body is None:
            await self._closed.wait()
            return {"type": "http.disconnect"}
        body, self._body = self._body, None
        return {"type": "http.request", "body": body, "more_body": False}

    async def _send(self, message: Message) -> None:
        if self._closed.is_set():
            await asyncio.sleep(0)  # An app that never waits could not be cancelled otherwise.
            return
        self._messages.append(message)
        self._complete = message["type"] == "http.response.body" and not message.get("more_body")
        self._buffered += len(message.get("body", b"")) + 1
        self._changed.set()
        if self._buffered > 65536:
            self._drained.clear()
            await self._drained.wait()

    async def next_message(self) -> Message:
        while not self._messages:
            self._changed.clear()
            await self._changed.wait()
        if self._messages[0]["type"] == "ended":
            raise httpx.ReadError("the app ended before its response did")
        return self._messages.pop(0)

    @override
    async def __aiter__(self) -> AsyncIterator[bytes]:
        more = True
        while more:
            messages = [await self.next_message()]
            ready = [message for message in self._messages if message["type"] != "ended"]
            del self._messages[: len(ready)]
            messages += ready
            self._buffered = 0
            self._drained.set()
            more = all(message.get("more_body") for message in messages)
            yield b"".join([message.get("body", b"") for message in messages])

    @override
    async def aclose(self) -> None:
        """The app hears a disconnect, and is cancelled if it does not act on it. Its background tasks are let be."""
        self._closed.set()
        self._drained.set()
        if not self._complete:
            asyncio.get_running_loop().call_later(_GRACE, self._task.cancel)
