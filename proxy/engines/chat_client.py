"""Runs one generation, from the request to the last chunk, on whichever engine takes it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from time import perf_counter

import httpx
from msgspec import Struct

from proxy.bounds.memory import count_without_refusing
from proxy.deadline import Deadline
from proxy.engines import estimates, fingerprints, quirks, wording
from proxy.engines.chat_request import ChatRequest
from proxy.engines.engine import CHAT, Engine
from proxy.engines.errors import EngineError, error_from_body, malformed_call
from proxy.engines.replies import AsEngineErrors, answer_deadline, close, content_type, read_reply, stream_of
from proxy.engines.router import ModelRoute, Router
from proxy.engines.scheduler import Booking
from proxy.observe.report import TurnReport
from proxy.scheduling.policy import Outcome
from proxy.translation.chunk_assembler import ChunkAssembler
from proxy.translation.transcript import Prompt
from proxy.wire.chat import ChatUsage, Chunk, ChunkReader, MalformedReply, read_chunk
from proxy.wire.codec import encode
from proxy.wire.errors import quoted
from proxy.wire.response import estimated_tokens, token_count

_USAGE_SECONDS = 5
_CLOSE_SECONDS = 0.25
_COUNT_EVERY = 256 * 1024
_OUTPUT_COPIES, _CHUNK_ENVELOPE, _PER_FRAGMENT = 6, 300, 96


class Terms(Struct, frozen=True):
    """What the scheduler is told of a turn, besides its prompts."""

    thread_name: str | None = None
    flex: bool = False
    refusable: bool = True


class ChatClient(Struct):
    """Sends one turn's chat requests along its route, and adds their times and tokens to its report."""

    router: Router
    route: ModelRoute
    report: TurnReport
    flush: Callable[[], Awaitable[None]] | None = None
    """Sends the events so far. With none, nobody is reading tokens, so the engine is not asked to stream them."""
    terms: Terms = Terms()
    last_prompt: Prompt | None = None

    async def generate(self, request: ChatRequest, new_reply: Callable[[], ChunkAssembler]) -> ChunkAssembler:
        """Returns the whole reply. `new_reply` makes an assembler for each attempt, since a failed one is dropped."""
        request = quirks.number_calls(request, self.router.fleet.settings)
        report, terms = self.report, self.terms
        booking = Booking(
            report,
            partial(fingerprints.of_chat_request, report.caller.tenant, request, terms.thread_name),
            streamed=request.fields["stream"],
            flex=terms.flex,
            refusable=terms.refusable and not report.sent_at,
        )
        return await self.router.run(self.route, partial(self._on_engine, request, new_reply, booking), booking)

    async def _on_engine(
        self, request: ChatRequest, new_reply: Callable[[], ChunkAssembler], booking: Booking, engine: Engine
    ) -> ChunkAssembler:
        report, caller = self.report, self.report.caller
        report.engine = engine.name
        if (policy := caller.policy) and request.fields.get("priority", 0) < policy.priority:
            request = request.with_fields(priority=policy.priority)  # It was changed while the turn was queued.
        self.last_prompt = request.prompt
        await quirks.look_for_adapter(engine, request.fields["model"], caller)
        negotiation = quirks.Negotiation(quirks.fit(request, engine, caller), engine, caller)
        while True:
            reply, sent, sent_at, refused = new_reply(), negotiation.request, perf_counter(), False
            if tag := await quirks.open_reasoning_tag(engine, sent, caller):
                reply.start_in_reasoning(tag)
            deadline = answer_deadline(self.router.fleet.settings, streamed=sent.fields["stream"])
            try:
                with AsEngineErrors(deadline):
                    await self._exchange(engine, sent, reply, deadline, booking)
                    _end(reply)
                negotiation.succeeded()
                if booking.scheduler:
                    await booking.finish(_outcome(reply))
                return reply
            except EngineError as error:
                error.after_output, refused = reply.has_output, estimates.is_refusal(error) and not reply.deltas
                if reply.has_output or not negotiation.concede(error):
                    quirks.note_refusal(engine, request.fields["model"], error)
                    engine.excuse_repeat(error, request.prompt.encoded)
                    raise
            finally:
                report.answered_at = perf_counter()
                if reply.usage:
                    report.usage.add(reply.usage)
                if caller.has_token_limit and not refused:
                    report.unreported_tokens += _unreported_tokens(sent, reply, report.answered_at - sent_at)

    async def _exchange(
        self, engine: Engine, request: ChatRequest, reply: ChunkAssembler, deadline: Deadline, booking: Booking
    ) -> None:
        report, body = self.report, request.encoded()
        report.sent_at = report.sent_at or perf_counter()
        try:
            with deadline:
                await quirks.check_for_silent_loss(engine, request, body, report.caller)
                response = await engine.send("POST", CHAT, report.caller, body)
                del body  # The answer may take minutes.
                if response.status_code != 200:
                    raise await engine.read_error(response, report.caller)
                if _is_stream(response, asked=request.fields["stream"]):
                    settings = self.router.fleet.settings
                    patience = quirks.patience_for_calls(engine, settings) if request.allowed_tools.tools else None
                    try:
                        # In a task of its own, a token resumes three frames and not the twenty above this one.
                        await asyncio.create_task(self._read_stream(response, reply, deadline, patience, booking))
                    finally:
                        await close(response)
                elif chunk := read_chunk(await read_reply(response)):
                    _feed(reply, [chunk])
                else:
                    raise MalformedReply("it sent something that is no chat completion")
        except (TimeoutError, httpx.TransportError):
            if reply.finish_reason is None:  # Otherwise only the usage is missing.
                raise

    async def _read_stream(
        self,
        response: httpx.Response,
        reply: ChunkAssembler,
        deadline: Deadline,
        patience: Callable[[float], float] | None,
        booking: Booking,
    ) -> None:
        reader, flush, silence = ChunkReader(), self.flush, self.router.fleet.settings.silence_timeout
        first_at, deltas, has_output = 0.0, 0, False
        unread, counted = _COUNT_EVERY, 0
        async for data in stream_of(response):
            _feed(reply, reader.feed(data))
            if (unread := unread - len(data)) < 0:
                count_without_refusing(_output_size(_COUNT_EVERY - unread, reply.deltas - counted))
                unread, counted = _COUNT_EVERY, reply.deltas
            if reply.deltas > deltas:
                if not deltas:
                    first_at, deadline.wait_longer = perf_counter(), patience
                    self.report.first_token_at = self.report.first_token_at or first_at
                    booking.first_token()
                deltas, has_output = reply.deltas, has_output or reply.has_output
                # Once the engine is done, the last tokens go out in one write with the closing events.
                if flush and not reader.done and has_output:
                    deadline.paused = True  # A slow client is not a silent engine.
                    await flush()
                deadline.restart(silence)
            if reply.finish_reason or reader.done:
                deadline.wait_longer = None
                deadline.restart(_CLOSE_SECONDS if reader.done else _USAGE_SECONDS)
        _feed(reply, reader.feed(b"\n"))
        if deltas > 1:
            self.report.between_tokens = (perf_counter() - first_at) / (deltas - 1)


def _outcome(reply: ChunkAssembler) -> Outcome:
    usage = reply.usage or ChatUsage()
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    output = token_count(usage.completion_tokens) or reply.deltas
    calls = reply.calls.made
    said = fingerprints.of_answer(reply.text or (calls[0].call_id if calls else ""))
    return Outcome(token_count(usage.prompt_tokens), cached and token_count(cached), output, bool(calls), said)


def _unreported_tokens(request: ChatRequest, reply: ChunkAssembler, seconds: float) -> int:
    """An estimate of what the reply's usage leaves out. That is all of it if the reply was cut short or has none."""
    usage = reply.usage
    tokens = 0 if usage and token_count(usage.prompt_tokens) else estimates.prompt_tokens(request.encoded())
    if usage and token_count(usage.completion_tokens):
        return tokens
    if reply.deltas:
        return tokens + max(reply.deltas, estimated_tokens(estimates.written_characters(encode(reply.as_message()))))
    if request.fields["stream"] or reply.finish_reason:
        return tokens
    return tokens + estimates.unseen_tokens(seconds, request.output_limit)


def _output_size(streamed: int, deltas: int) -> int:
    """The memory for what so many bytes of a stream gave: text and logprobs, and their copies in the last events."""
    return _OUTPUT_COPIES * max(streamed - _CHUNK_ENVELOPE * deltas, 0) + _PER_FRAGMENT * deltas


def _is_stream(response: httpx.Response, *, asked: bool) -> bool:
    kind = content_type(response)
    return b"event-stream" in kind or (asked and b"json" not in kind)


def _feed(reply: ChunkAssembler, chunks: Iterable[Chunk]) -> None:
    for chunk in chunks:
        if chunk.error or (chunk.message and not chunk.choices):
            raise error_from_body({"error": chunk.error, "message": chunk.message, "code": chunk.code})
        reply.feed(chunk)


def _end(reply: ChunkAssembler) -> None:
    if wording.MALFORMED_CALL.search(reply.finish_reason or ""):
        raise malformed_call(f"it ended with finish reason {quoted(reply.finish_reason)}.")
    reply.end()
