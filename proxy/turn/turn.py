"""Runs a planned turn: produce its output, store it, and end in exactly one terminal event."""

import asyncio
from contextlib import AbstractAsyncContextManager, nullcontext

from msgspec import Raw

from proxy.observe.logs import log
from proxy.translation.events import EventBuffer
from proxy.turn.admission import Ticket
from proxy.turn.generator import Generator
from proxy.turn.plan import TurnPlan
from proxy.turn.prompt import PromptBuilder
from proxy.turn.resources import TurnResources
from proxy.turn.state import State
from proxy.turn.stream import EventSink, EventStream, HandedOver, TurnResult
from proxy.turn.tool_loop import ToolLoop
from proxy.wire.codec import Json, encode
from proxy.wire.errors import ApiError, Cancelled, internal_error
from proxy.wire.response import failed, finished

_NO_WAIT = nullcontext()


def emit_opening_events(events: EventBuffer, plan: TurnPlan) -> None:
    """Adds the events with which every stream starts."""
    events.emit_created(plan.response)
    if plan.options.background or not plan.options.is_warm_up:
        events.emit_status(plan.response)


class Turn:
    """One run of a plan. JSON, SSE, WebSocket and background turns differ only in their sink, and JSON has none."""

    def __init__(
        self,
        resources: TurnResources,
        plan: TurnPlan,
        ticket: Ticket,
        sink: EventSink | None = None,
        *,
        next_sequence: int = 0,
    ) -> None:
        """`next_sequence` is for a background turn, whose log holds its opening events already."""
        self._resources = resources
        self._plan = plan
        self._ticket = ticket
        self._lifecycle = ticket.lifecycle
        self._events = EventBuffer(enabled=sink is not None, next_sequence=next_sequence)
        if not next_sequence:
            emit_opening_events(self._events, plan)
        self._stream = EventStream(self._events, sink, self._lifecycle, plan.response) if sink else None
        self._output = resources.new_output(plan.address, self._events)
        client = ticket.chat_client(plan.route, self._stream.flush if self._stream else None)
        self._generator = Generator(PromptBuilder(plan, stream=sink is not None), client, self._output)
        self._tool_loop = ToolLoop(resources, self._generator, self._stream)

    async def run(self, slot: AbstractAsyncContextManager[None] = _NO_WAIT) -> Json:
        """Returns the final Response. The work starts once `slot` has been entered.

        A failure is raised as an ApiError while the turn is `PENDING`. After that it is part of the Response.
        """
        stream = self._stream
        with stream.heartbeats(self._heartbeat_interval()) if stream else nullcontext():
            result = await self._produce(slot)
        await self._ticket.settle()
        result = await self._store(result)
        try:
            if stream:
                await stream.finish(result)
        except HandedOver:
            self._lifecycle.move_to(State.HANDED_OVER)
            return self._plan.response
        if result.error:
            self._lifecycle.fail(result.error)
        else:
            self._lifecycle.move_to(State(result.response["status"]))
            if self._plan.options.store:
                await self._resources.loader.checkpoint(result.record, in_conversation=bool(result.conversation))
        return result.response

    def _heartbeat_interval(self) -> float:
        settings = self._plan.settings
        if self._plan.options.background:
            # Its rows are renewed as it logs, so it must not be silent for as long as they live.
            lifetime = min(settings.retention, settings.event_retention)
            # While it is queued it logs for no other reason, and its readers keep their own connections alive.
            return lifetime / 2 if self._lifecycle.state is State.QUEUED else min(settings.heartbeat, lifetime / 3)
        return settings.heartbeat

    async def _produce(self, slot: AbstractAsyncContextManager[None]) -> TurnResult:
        try:
            with self._ticket.cancel_scope:
                async with slot:
                    if self._stream and self._lifecycle.state is State.QUEUED:
                        self._lifecycle.move_to(State.IN_PROGRESS)
                        self._stream.set_heartbeat(self._heartbeat_interval())
                        await self._stream.send_status("in_progress")
                    incomplete_reason = await self._tool_loop.run()
        except ApiError as error:
            return self._failure(error)
        except Exception:
            log.exception("A turn failed")
            return self._failure(internal_error())
        except asyncio.CancelledError:
            # The server, or an app around the middleware, has given up on the request.
            if self._reply_has_begun():
                self._resources.tasks.spawn(self._write(self._failure(Cancelled())))
            raise
        return self._result(finished(self._plan.response, incomplete_reason), None)

    def _reply_has_begun(self) -> bool:
        # Output that came in the same read as a failure has not been sent, but how bytes were split must not matter.
        if self._stream and self._tool_loop.has_model_output:
            self._lifecycle.begin_reply()
        return self._lifecycle.reply_has_begun

    def _failure(self, error: ApiError) -> TurnResult:
        """The result of a turn that `error` has ended. It raises the error instead if an HTTP status is possible."""
        if self._tool_loop.ran_tools:
            error.headers["x-should-retry"] = "false"  # The SDKs would otherwise run the tools a second time.
        if not self._reply_has_begun():
            raise error
        self._output.abandon()
        return self._result(failed(self._plan.response, error), error)

    def _result(self, response: Json, error: ApiError | None) -> TurnResult:
        response |= {"output": Raw(encode(self._output.items)), "usage": self._ticket.report.usage.fields()}
        if self._plan.options.enable_response_messages:
            prompt = self._generator.client.last_prompt
            response["input_messages"] = prompt.messages if prompt else []
            response["output_messages"] = [reply.as_message() for reply in self._generator.replies]
        return TurnResult(self._plan, self._plan.record(response, self._tool_loop.context_tokens), error)

    async def _store(self, result: TurnResult) -> TurnResult:
        """Stores the turn before its terminal event leaves. If that fails, so does the turn."""
        try:
            await self._write(result)
        except ApiError as error:
            return result if result.error else self._failure(error)
        return result

    async def _write(self, result: TurnResult) -> None:
        plan, store = self._plan, self._resources.store
        # A background turn's sink writes the record, in one transaction with the terminal event.
        if not plan.options.store or plan.options.background:
            return
        if conversation := result.conversation:
            await store.conversations.add_turn(conversation, result.record)
        elif packed := await store.turns.add(result.record):
            self._resources.loader.remember(plan.history, plan.input, result.record, packed)
