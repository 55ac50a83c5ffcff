"""Runs a planned turn: produce its output, store it, and end in exactly one terminal event."""

import asyncio
import time
from contextlib import AbstractAsyncContextManager, nullcontext

from msgspec import Raw

from proxy.observe.logs import log
from proxy.store.backend import StoreError
from proxy.translation.events import EventBuffer
from proxy.turn.admission import Ticket
from proxy.turn.generator import Generator
from proxy.turn.idempotency import KeyClaim
from proxy.turn.joining import EarlierTries, EarlierTry, new_items, what_ran
from proxy.turn.plan import TurnPlan
from proxy.turn.prompt import PromptBuilder
from proxy.turn.recorder import Recorder
from proxy.turn.resources import TurnResources
from proxy.turn.state import State
from proxy.turn.stream import EventSink, EventStream, HandedOver, TurnResult
from proxy.turn.tool_loop import ToolLoop
from proxy.wire.codec import Json, encode
from proxy.wire.errors import ApiError, Cancelled, ShuttingDown, internal_error
from proxy.wire.response import failed, finished

_NO_WAIT = nullcontext()
_STALL_SECONDS = 1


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
        key: KeyClaim | None = None,
    ) -> None:
        """`next_sequence` is for a turn whose opening events have left already, as a background turn's have."""
        self._resources = resources
        self._plan = plan
        self._ticket = ticket
        self._lifecycle = ticket.lifecycle
        self._events = EventBuffer(enabled=sink is not None, next_sequence=next_sequence)
        if not next_sequence:
            emit_opening_events(self._events, plan)
        self._stream = EventStream(self._events, sink, self._lifecycle, plan.response) if sink else None
        self._output = resources.new_output(plan.address, self._events, plan.route.model, plan.model.show_reasoning)
        client = ticket.chat_client(plan.route, plan.options, self._stream.flush if self._stream else None)
        self._generator = Generator(PromptBuilder(plan, stream=sink is not None), client, self._output)
        self._tool_loop = ToolLoop(resources, self._generator, self._stream, key)
        self._key = key
        self._recorder = Recorder(resources, plan)
        self._tries = EarlierTries(resources, plan)
        self._earlier: EarlierTry | None = None

    async def run(self, slot: AbstractAsyncContextManager[None] = _NO_WAIT) -> Json:
        """Returns the final Response. The work starts once `slot` has been entered.

        A failure is raised as an ApiError while the turn is `PENDING`. After that it is part of the Response.
        """
        try:
            return await self._run(slot)
        finally:
            if self._key and self._tool_loop.ran_tools:
                self._key.keep()
            if self._tries.lock:
                self._tries.lock.end()

    async def _run(self, slot: AbstractAsyncContextManager[None]) -> Json:
        stream = self._stream
        with stream.heartbeats(self._heartbeat_interval()) if stream else nullcontext():
            result = await self._produce(slot)
            await self._ticket.settle()
            result = await self._store(result)
        if result.error and not self._lifecycle.reply_has_begun:
            raise result.error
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
            if self._plan.options.store and not self._earlier:  # A retry's row holds only a part of its record.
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
                    incomplete_reason = await self._answer()
        except ApiError as error:
            if not isinstance(error, ShuttingDown):  # That has waited for as long as it may.
                await self._tool_loop.approved.finish()
            return self._failure(error)
        except Exception:
            log.exception("A turn failed")
            return self._failure(internal_error())
        except asyncio.CancelledError:
            # The server, or an app around the middleware, has given up on the request.
            if self._reply_has_begun() or self._tool_loop.ran_tools:
                self._hold_claims(self._resources.tasks.spawn(self._store_abandoned()))
            raise
        return self._result(finished(self._plan.response, incomplete_reason), None)

    async def _answer(self) -> str | None:
        """Returns why the answer is incomplete, if it is."""
        if self._plan.tools.hosted and (earlier := await self._tries.find()):
            self._earlier = earlier
            await self._tool_loop.resume(earlier)
            if earlier.is_answered:
                return None
        return await self._tool_loop.run()

    def _reply_has_begun(self) -> bool:
        # Output that came in the same read as a failure has not been sent, but how bytes were split must not matter.
        if self._stream and self._tool_loop.has_model_output:
            self._lifecycle.begin_reply()
        return self._lifecycle.reply_has_begun

    def _failure(self, error: ApiError) -> TurnResult:
        """The result of a turn that `error` has ended."""
        error.drop_frames()
        loop = self._tool_loop
        # A retry would make an unapproved call again. Under a key it would not, but could only get this failure.
        if loop.ran_unapproved or (self._key and loop.ran_tools):
            error.headers["x-should-retry"] = "false"
        self._reply_has_begun()
        loop.approved.close()
        self._output.abandon()
        return self._result(failed(self._plan.response, error), error)

    def _result(self, response: Json, error: ApiError | None) -> TurnResult:
        response |= {"output": Raw(encode(self._output.items)), "usage": self._ticket.report.usage.fields()}
        if self._plan.options.enable_response_messages:
            prompt = self._generator.client.last_prompt
            response["input_messages"] = self._plan.shown_messages(prompt) if prompt else []
            response["output_messages"] = [reply.as_message() for reply in self._generator.replies]
        record = self._plan.record(response, self._tool_loop.context_tokens)
        conversation = self._plan.history.conversation
        if self._earlier:
            record.parent = self._earlier.parent
        if conversation and (error or self._earlier):
            if not error:
                record.joins = new_items(record, self._output.items)
            elif self._tool_loop.ran_tools:
                record.joins = what_ran(self._resources.registry, record, self._output.items)
            conversation = conversation if record.joins else None
        return TurnResult(self._plan, record, error, conversation)

    async def _store(self, result: TurnResult) -> TurnResult:
        """Stores the turn before its terminal event leaves. If that fails, so does the turn."""
        options, key = self._plan.options, self._key
        # A background turn's sink writes the record, in one transaction with the terminal event.
        if options.store and not options.background:
            result = await (self._store_failure(result) if result.error else self._store_answer(result))
        if options.store and self._tool_loop.approved.any_ran:
            await self._recorder.follow_up_approved(result, self._output.items)
        if key and not result.error:
            key.keep()
        return result

    async def _store_answer(self, result: TurnResult) -> TurnResult:
        started = time.monotonic()
        try:
            if self._key:
                await self._key.check()
            await self._recorder.write(result, self._is_wanted)
        except StoreError as error:
            failure = self._failure(error)
            # Joining takes several steps, and one that failed for certain may have followed one that landed.
            if error.in_doubt or (result.conversation and (error.code != "store_full" or failure.conversation)):
                self._hold_claims(self._recorder.take_back(failure))
            return failure
        except ApiError as error:
            return self._failure(error)
        if result.conversation and time.monotonic() - started > _STALL_SECONDS and not self._is_wanted():
            result = self._failure(Cancelled())
            self._hold_claims(self._recorder.take_back(result))
        return result

    async def _store_failure(self, result: TurnResult) -> TurnResult:
        # A Response is stored only if somebody can name it: by its id, or by the key under which it ran a tool.
        named = self._lifecycle.reply_has_begun or bool(self._key and self._tool_loop.ran_tools)
        if named and self._key:
            try:
                await self._key.check()
            except StoreError:
                named = False
            except ApiError:
                return result
        if adding := await self._recorder.write_failure(result, with_response=named):
            self._hold_claims(adding)
        return result

    async def _store_abandoned(self) -> None:
        await self._tool_loop.approved.finish()
        await self._store(self._failure(Cancelled()))

    def _hold_claims(self, work: asyncio.Task[None]) -> None:
        """Keeps this request's repeats waiting until `work` has put the store right."""
        for claim in (self._key and self._key.claim, self._tries.lock):
            if claim:
                claim.end_after(work)

    def _is_wanted(self) -> bool:
        """False once the client has given up. It will send the turn again, and only a key would show that to be so."""
        try:
            with self._ticket.cancel_scope:
                return True
        except ApiError as reason:
            return bool(self._key) or not isinstance(reason, Cancelled)
