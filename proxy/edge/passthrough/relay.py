"""Relays a request to an engine, and its reply back. It gets the same keys, routing, failover and limits as a turn."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import httpx
from starlette.types import Receive, Scope, Send

from proxy.deadline import Deadline
from proxy.edge.body import split_body
from proxy.edge.endpoint import Handler
from proxy.edge.gateway import Gateway
from proxy.edge.passthrough.bodies import FormBody, JsonBody
from proxy.edge.passthrough.metering import UsageMeter
from proxy.edge.request import Request
from proxy.edge.response import SSE_HEADERS, BodyWriter, Response
from proxy.engines import estimates, quirks
from proxy.engines.engine import Engine
from proxy.engines.errors import EngineError
from proxy.engines.replies import AsEngineErrors, answer_deadline, close, content_type, read_reply, stream_of
from proxy.engines.scheduler import Booking
from proxy.scheduling.policy import Outcome
from proxy.wire.caller import Headers
from proxy.wire.codec import encode
from proxy.wire.errors import ApiError


@dataclass(frozen=True, slots=True)
class PassthroughRoute:
    """How the gateway treats one of the engines' routes."""

    has_prompt: bool = False
    """The engine caches its prefix and schedules it, so it gets a booking, a salt and a priority."""
    usage_on_request: bool = False
    """Its streams report usage only when asked to."""
    is_free: bool = False
    """It runs no model, so nothing is charged for it."""
    form: bool = False
    """Its body may be a multipart form."""


ROUTES = {
    "/v1/chat/completions": PassthroughRoute(has_prompt=True, usage_on_request=True),
    "/v1/completions": PassthroughRoute(has_prompt=True, usage_on_request=True),
    "/v1/messages": PassthroughRoute(has_prompt=True),
    "/v1/messages/count_tokens": PassthroughRoute(is_free=True),
    "/v1/embeddings": PassthroughRoute(),
    "/v1/rerank": PassthroughRoute(),
    "/v2/rerank": PassthroughRoute(),
    "/rerank": PassthroughRoute(),
    "/v1/audio/speech": PassthroughRoute(),
    "/v1/audio/transcriptions": PassthroughRoute(form=True),
    "/v1/audio/translations": PassthroughRoute(form=True),
}

_OPENING_EVENTS = 2  # Engines send these before they have read the prompt.
_PING = b'event: ping\ndata: {"type": "ping"}\n\n'
_REQUEST_HEADERS = (b"accept", b"anthropic-version", b"anthropic-beta")
_REPLY_HEADERS = (b"content-type", b"content-disposition", b"cache-control", b"retry-after")


def handler_for(path: str) -> Handler:
    async def pass_through(request: Request, gateway: Gateway) -> Response:
        body = await request.body()

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            await _Relay(request, gateway, path, BodyWriter(send)).run(body)

        return respond

    return pass_through


class _Relay:
    """One request that passes through."""

    def __init__(self, request: Request, gateway: Gateway, path: str, writer: BodyWriter) -> None:
        self._request = request
        self._router = gateway.router
        self._settings = gateway.settings.current
        self._ticket = gateway.admission.ticket(request.caller, "passthrough")
        self._path = path
        self._writer = writer
        self._meter = UsageMeter()
        self._is_sse = False
        self._has_output = False
        """Whether any of an engine's reply has left. Heartbeats may have begun the response before that."""
        self._booking: Booking | None = None
        self._prompt_tokens: Callable[[], int] = lambda: 0
        """Estimates the request's tokens."""

    async def run(self, body: bytes) -> None:
        try:
            async with self._ticket as ticket:
                with self._request.cancel_on_disconnect(ticket.cancel_scope), ticket.cancel_scope:
                    last = await self._relay(body)
                await self._settle()
        except ApiError as error:
            await self._fail(error)
        else:
            await self._writer.write(last, last=True)

    async def _settle(self) -> None:
        await self._ticket.settle(is_turn=not ROUTES[self._path].is_free)

    def _note_usage(self, *, is_whole: bool, unseen: int = 0) -> None:
        """Reports the engine's counts, and an estimate of those that it did not give."""
        report, usage = self._ticket.report, self._meter.usage
        report.usage = usage
        if report.caller.has_token_limit and not ROUTES[self._path].is_free:
            # A stream that was cut short may have reported only its first token.
            output = 0 if is_whole and usage.output else max(self._meter.estimated_output - usage.output, unseen)
            report.unreported_tokens = output + (0 if usage.input else self._prompt_tokens())

    async def _fail(self, error: ApiError) -> None:
        error.drop_frames()
        writer = self._writer
        if writer.started and self._is_sse:
            event = b"event: error\n" if self._path == "/v1/messages" else b""
            data = encode({"type": "error", "error": error.fields()})
            await writer.write(b"\n%bdata: %b\n\n" % (event, data), last=True)
        elif isinstance(error, EngineError) and error.reply and not writer.started:
            response, body = error.reply
            await writer.start(response.status_code, _reply_headers(response, body))
            await writer.write(body, last=True)
        else:
            raise error  # If the reply has begun, the server then drops the connection: it cannot pass for whole.

    async def _parse(self, body: bytes) -> FormBody | JsonBody:
        route, caller = ROUTES[self._path], self._ticket.caller
        given_type = self._request.headers.get(b"content-type", b"")
        if route.form and given_type.lower().startswith(b"multipart/"):
            return await FormBody.read(body, given_type, caller)
        return JsonBody(
            body,
            await split_body(body),
            caller,
            self._path,
            has_prompt=route.has_prompt,
            usage_on_request=route.usage_on_request,
        )

    async def _relay(self, body: bytes) -> bytes:
        """Returns the last piece of the reply, which is sent once the tokens are charged."""
        asked, report = await self._parse(body), self._ticket.report
        route = await self._ticket.admit(asked.model, asked.priority, asked.user)
        self._meter = UsageMeter(hide_usage_chunk=asked.hides_usage, estimating=report.caller.has_token_limit)
        if isinstance(asked, FormBody):
            self._prompt_tokens = partial(estimates.audio_tokens, len(body))
        else:
            self._prompt_tokens = partial(estimates.prompt_tokens, [body])

        async def try_engine(engine: Engine) -> bytes:
            report.engine, report.sent_at = engine.name, report.sent_at or perf_counter()
            await quirks.look_for_adapter(engine, route.model, report.caller)
            while True:
                sent_at, is_whole, refused = perf_counter(), False, False
                try:
                    last, is_whole = await self._relay_to(engine, asked, route.model), True
                    await self._finish_booking()
                    return last
                except EngineError as error:
                    error.after_output = self._has_output
                    refused = estimates.is_refusal(error) and not error.after_output
                    if error.after_output or not asked.concede(engine, error):
                        engine.excuse_repeat(error, [body])
                        raise
                finally:
                    report.answered_at = perf_counter()
                    if not refused:
                        is_unseen = ROUTES[self._path].has_prompt and not (asked.streams or is_whole)
                        seconds = report.answered_at - sent_at if is_unseen else 0
                        self._note_usage(is_whole=is_whole, unseen=estimates.unseen_tokens(seconds))

        if isinstance(asked, JsonBody) and ROUTES[self._path].has_prompt:
            heartbeat = self._heartbeat if asked.streams else None
            self._booking = Booking(report, asked.fingerprint, asked.streams, asked.is_flex, heartbeat=heartbeat)
        return await self._router.run(route, try_engine, self._booking)

    async def _heartbeat(self) -> None:
        """Commits to a stream, for a request that is waiting for room."""
        if not self._writer.started:
            self._is_sse = True
            self._ticket.lifecycle.begin_reply()
            await self._writer.start(200, SSE_HEADERS)
        await self._writer.write(_PING if self._path == "/v1/messages" else b": keep-alive\n\n")

    async def _finish_booking(self) -> None:
        if self._booking:
            meter, usage = self._meter, self._meter.usage
            await self._booking.finish(
                Outcome(usage.input, usage.cached or None, usage.output or meter.events, meter.calls_tool)
            )

    async def _relay_to(self, engine: Engine, asked: FormBody | JsonBody, model: str) -> bytes:
        request, caller = self._request, self._ticket.caller
        body, query = asked.encoded_for(engine, model), request.scope["query_string"]
        headers = [(name, request.headers[name]) for name in _REQUEST_HEADERS if name in request.headers]
        headers += asked.headers_for(engine)
        deadline = answer_deadline(self._settings, streamed=asked.streams)
        with AsEngineErrors(deadline), deadline:
            response = await engine.send("POST", self._path, caller, [body], headers, query)
            if response.status_code >= 300:
                raise await engine.read_error(response, caller)
            if b"json" not in content_type(response):
                return await self._stream(engine, asked, response, deadline)
            whole = asked.as_asked(await read_reply(response))
        self._meter.count_json(whole)
        if self._writer.started:  # The engine did not stream, and heartbeats have promised that it would.
            return b"data: %b\n\n" % b" ".join(whole.splitlines())
        self._note_usage(is_whole=True)
        await self._finish_booking()
        await self._settle()  # So that the headers tell what this request has left of its budgets.
        await self._start(response, whole)
        return whole

    async def _start(self, response: httpx.Response, whole_body: bytes | None = None) -> None:
        self._has_output = True
        if not self._writer.started:
            self._ticket.lifecycle.begin_reply()
            await self._writer.start(response.status_code, _reply_headers(response, whole_body))

    async def _stream(
        self, engine: Engine, asked: FormBody | JsonBody, response: httpx.Response, deadline: Deadline
    ) -> bytes:
        writer, settings = self._writer, self._settings
        meter, kind = self._meter, content_type(response)
        self._is_sse = b"event-stream" in kind
        patience = quirks.patience_for_calls(engine, settings) if asked.has_tools else None
        try:
            async for data in stream_of(response):
                if not self._has_output:
                    self._ticket.report.first_token_at = perf_counter() if self._is_sse else None
                    await self._start(response)
                if not self._is_sse:
                    meter.count_bytes(len(data), kind)
                if data := asked.as_asked(meter.feed(data)) if self._is_sse else data:
                    deadline.paused = True
                    if meter.has_ended:  # The client may send its next request as soon as it has read this.
                        self._note_usage(is_whole=True)
                        await self._finish_booking()
                        await self._settle()
                    await writer.write(data)
                begun = not self._is_sse or meter.events > _OPENING_EVENTS
                if begun and self._booking:
                    self._booking.first_token()
                deadline.wait_longer = patience if begun and not meter.has_ended else None
                deadline.restart(settings.silence_timeout if begun else settings.first_token_timeout)
        finally:
            await close(response)
        await self._start(response)
        return self._meter.rest()


def _reply_headers(response: httpx.Response, whole_body: bytes | None) -> Headers:
    """The engine's headers that go on to the client, and those for a whole body or for a stream."""
    passed = [(name.lower(), value) for name, value in response.headers.raw if name.lower() in _REPLY_HEADERS]
    return [
        *passed,
        (b"x-accel-buffering", b"no") if whole_body is None else (b"content-length", b"%d" % len(whole_body)),
    ]
