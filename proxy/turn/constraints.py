"""Gets an answer that stands. A reply that could not be mended is asked for once more, and then the turn fails."""

import asyncio

from proxy.engines.chat_request import response_format
from proxy.engines.errors import EngineError
from proxy.translation.chunk_assembler import ChunkAssembler
from proxy.translation.entries import Entry, Message, joined
from proxy.translation.output import OutputBuilder
from proxy.translation.pending_call import PendingCall
from proxy.translation.repair.markup_reader import WrittenCall
from proxy.translation.repair.slips import Slip
from proxy.translation.strict_schema import find_violation
from proxy.translation.toolset import NO_TOOLS, Tool
from proxy.turn import corrections
from proxy.turn.generator import Generator
from proxy.wire.codec import Json, encode, parse_leniently
from proxy.wire.errors import ApiError
from proxy.wire.response import token_count

_MOST_WRONG_CALLS = 4
"""Each wrong call of a reply costs a generation, so a reply with more fails at once."""
_QUOTED_ARGUMENTS = 16_000
_TOKENS_OF_TAGS = 8
"""An empty answer may take this many, for its end token and for empty reasoning."""


class ConstraintEnforcer:
    """Gets one answer that honours `tool_choice`, `text.format` and the tools' schemas, and is not empty."""

    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._prompt = prompt = generator.prompt
        self._allowed = prompt.allowed_tools()
        self._text_format = prompt.plan.prompt.text_format
        self._first_format, self._first_notes = prompt.first_format(self._allowed)
        self._deferred_format = None if self._first_format else response_format(self._text_format)

    async def answer(self) -> ChunkAssembler:
        """Returns the reply that stands, with its items closed."""
        allowed, draft = self._allowed, self._allowed.required or self._deferred_format is not None
        reply = await self._generator.generate(allowed, self._first_format, draft=draft, suffix=self._first_notes)
        if (slip := self._slip_in(reply)) and self._may_ask_again(reply, slip):
            note = corrections.note_for(slip, allowed)
            suffix = [*self._discard(reply), Message("user", [note]), *self._first_notes]
            if allowed.required:
                reply = await self._ask_for_call(allowed.tools, note, self._generator.output)
            else:
                # A parser that keeps what it cannot read out of a stream leaves it in the text of a whole reply.
                may_stream = not self._is_swallowed(reply)
                reply = await self._generator.generate(
                    allowed, self._first_format, draft=draft, suffix=suffix, may_stream=may_stream
                )
            if slip := self._slip_in(reply, is_second=True):
                raise corrections.failure_for(slip, reply.complaint)
        if reply.calls.accepted:
            await self._correct_calls(reply)
        elif allowed.required:
            reply.drop_draft()  # The token limit cut it off, so it is the start of a call in some markup.
        elif reply.is_text and self._deferred_format and not reply.refused:
            reply = await self._require_format(reply)
        reply.close()
        if reply.is_text and not reply.refused:
            await self._check_strict_schema(reply.text)
        return reply

    def _slip_in(self, reply: ChunkAssembler, *, is_second: bool = False) -> Slip | None:
        """What keeps the reply as a whole from standing, if anything does."""
        if not reply.is_text:
            return None
        if self._allowed.required:
            return Slip.MISSING_CALL
        if reply.has_unreadable_call:
            return Slip.UNREADABLE_CALL
        if reply.calls.made and not (self._allowed.exclusive or self._allowed.withheld):
            return Slip.UNKNOWN_TOOL
        if reply.text or reply.refused:
            return None
        if reply.calls.made:
            # The API ignores calls past `max_tool_calls`, so those alone never fail a turn.
            return None if is_second and not self._allowed.exclusive else Slip.FORBIDDEN_CALL
        # A user may ask for silence, and a caller's `stop` may end an answer before its first word.
        is_due = is_second or reply.has_reasoning or self._is_swallowed(reply) or self._generator.follows_tool_result
        return Slip.NO_ANSWER if is_due and not self._prompt.plan.prompt.fields.get("stop") else None

    def _is_swallowed(self, reply: ChunkAssembler) -> bool:
        """Whether a model with tools wrote far more than the engine sent."""
        written = token_count(reply.usage.completion_tokens) if reply.usage else 0
        return bool(self._allowed.tools) and written > reply.deltas + _TOKENS_OF_TAGS

    def _may_ask_again(self, reply: ChunkAssembler, slip: Slip | None = None) -> bool:
        """Counts the slip, unless `max_output_tokens` leaves no room. Then the reply counts as cut off."""
        if self._prompt.is_out_of_tokens or reply.incomplete_reason:
            reply.run_out_of_tokens()
            return False
        if slip:
            self._generator.count([slip])
        return True

    def _discard(self, reply: ChunkAssembler) -> list[Entry]:
        """Closes a reply that another follows, and returns what the next prompt shows of it."""
        reply.drop_draft()
        reply.close(is_last=False)
        return [Message("assistant", [reply.text])] if reply.text else []

    async def _ask_for_call(self, tools: dict[str, Tool], note: str, output: OutputBuilder) -> ChunkAssembler:
        """Engines that let a wrong call through mostly obey a response schema, so the call is asked for as one."""
        ask, form = corrections.call_as_json(tools)
        suffix = [Message("user", [joined([note, ask])])]
        try:
            reply = await self._generator.generate(self._allowed, form, draft=True, suffix=suffix, output=output)
        except EngineError as error:
            if error.code != "engine_refused" or error.after_output:
                raise
            form = {"type": "json_object"}  # The engine's grammar cannot take the tool's schema.
            reply = await self._generator.generate(self._allowed, form, draft=True, suffix=suffix, output=output)
        if reply.is_text and (call := _call_in(reply.text, tools)):
            reply.drop_draft()
            reply.calls.add_written([call])
            reply.calls.end(cut_off=False)
        return reply

    async def _correct_calls(self, reply: ChunkAssembler) -> None:
        """Has the model make each wrong call again. The right ones beside it stand."""
        wrong = [call for call in reply.calls.accepted if await _has_fault(call)]
        for call in wrong:
            if not self._may_ask_again(reply, Slip.INVALID_ARGUMENTS):
                return
            if len(wrong) > _MOST_WRONG_CALLS:
                raise corrections.failure_for(Slip.INVALID_ARGUMENTS, call.fault or "")
            name = self._allowed.name_of(call.tool)
            note = corrections.note_for(Slip.INVALID_ARGUMENTS, self._allowed, call.fault or "")
            note += f" You wrote: {call.written.arguments[:_QUOTED_ARGUMENTS]}"
            again = await self._ask_for_call({name: call.tool}, note, OutputBuilder.discarded())
            right = _successor(call, again.calls.accepted, reply.calls.accepted)
            if right and not await _has_fault(right) and right.arguments:
                reply.calls.replace(call, right)
            elif again.incomplete_reason:
                reply.run_out_of_tokens()
            else:
                raise corrections.failure_for(Slip.INVALID_ARGUMENTS, (right or call).fault or "")

    async def _require_format(self, draft: ChunkAssembler) -> ChunkAssembler:
        if not self._may_ask_again(draft):
            return draft
        ask = Message("user", ["Now give your final answer as JSON and nothing else."])
        suffix = [*self._discard(draft), ask, *self._prompt.schema_notes()]
        return await self._generator.generate(NO_TOOLS, self._deferred_format, draft=False, suffix=suffix)

    async def _check_strict_schema(self, text: str) -> None:
        form = self._text_format
        if not (form and form.type == "json_schema" and form.strict):
            return
        if reason := await asyncio.to_thread(find_violation, text, form.json_schema or {}):
            raise ApiError(502, "format_not_honoured", f"The engine's answer ignores 'text.format': {reason}.")


async def _has_fault(call: PendingCall) -> bool:
    """Checks a strict tool's arguments in full, if the quick check could not vouch for them."""
    if call.tool.strict and call.arguments and not call.arguments.is_valid:
        call.fault = await asyncio.to_thread(find_violation, call.arguments.text, call.tool.schema)
    return call.fault is not None


def _successor(wrong: PendingCall, again: list[PendingCall], first: list[PendingCall]) -> PendingCall | None:
    """The call that takes a wrong one's place. A model that is asked again may repeat the calls that stand, too."""
    standing = [
        (call.tool.key, parse_leniently(call.arguments.text)) for call in first if call.arguments and not call.fault
    ]
    new = [
        call
        for call in again
        if (call.tool.key, call.arguments and parse_leniently(call.arguments.text)) not in standing
    ]
    return next((call for call in new if call.tool.key == wrong.tool.key), next(iter(new or again), None))


def _call_in(text: str, tools: dict[str, Tool]) -> WrittenCall | None:
    said: Json | None = parse_leniently(text)
    if not isinstance(said, dict):
        return None
    if str(said.get("name")) in tools and isinstance(said.get("arguments"), dict):
        return WrittenCall(said["name"], encode(said["arguments"]).decode())
    return WrittenCall(next(iter(tools)), encode(said).decode()) if len(tools) == 1 else None
