"""Holds the model to `tool_choice` and `text.format`, on engines that do not."""

import asyncio

from proxy.engines.chat_request import response_format
from proxy.engines.errors import EngineError
from proxy.translation.chunk_assembler import ChunkAssembler
from proxy.translation.entries import Entry, Message
from proxy.translation.strict_schema import find_violation
from proxy.translation.tool_kinds import object_schema
from proxy.translation.toolset import NO_TOOLS, AllowedTools
from proxy.turn.generator import Generator
from proxy.wire.chat import CallDelta, FunctionDelta
from proxy.wire.codec import Json, encode, parse_leniently
from proxy.wire.errors import ApiError
from proxy.wire.request import TextFormat


def first_response_format(text_format: TextFormat | None, allowed: AllowedTools) -> Json | None:
    """The `response_format` of an answer's first generation.

    Under a schema, engines stop parsing tool calls. So with tools the model first chooses freely, and is held to the
    format only once it has chosen to answer.
    """
    return None if allowed.tools else response_format(text_format)


class ConstraintEnforcer:
    """Gets one answer that honours `tool_choice` and `text.format`, by asking again when a reply does not."""

    def __init__(self, generator: Generator, allowed: AllowedTools) -> None:
        self._generator = generator
        self._allowed = allowed
        self._text_format = generator.prompt.plan.prompt.text_format
        self._first_format = first_response_format(self._text_format, allowed)
        self._deferred_format = None if self._first_format else response_format(self._text_format)

    async def answer(self) -> ChunkAssembler:
        """Returns the reply that stands, with its items closed."""
        allowed, deferred = self._allowed, self._deferred_format is not None
        reply = await self._generator.generate(allowed, self._first_format, draft=allowed.required or deferred)
        if reply.is_text and allowed.required:
            reply = await self._require_call(reply)
        elif reply.is_text and reply.calls.made and not reply.text.strip():
            reply = await self._require_allowed_tool(reply)
        if reply.is_text and deferred and not reply.refused:
            reply = await self._require_format(reply)
        reply.close()
        if reply.is_text and not reply.refused:
            await self._check_strict_schema(reply.text)
        return reply

    async def _retry(
        self, discarded: ChunkAssembler, allowed: AllowedTools, suffix: list[Entry], form: Json | None, *, draft: bool
    ) -> ChunkAssembler:
        if self._generator.prompt.is_out_of_tokens:
            discarded.run_out_of_tokens()
            return discarded
        discarded.drop_draft()
        discarded.close()
        return await self._generator.generate(allowed, form, draft=draft, suffix=suffix)

    async def _require_call(self, discarded: ChunkAssembler) -> ChunkAssembler:
        """Engines that ignore `tool_choice` mostly obey a response schema, so the call is asked for as one."""
        allowed = self._allowed
        ask, schema = _call_as_json(allowed)
        suffix: list[Entry] = [Message("user", [ask])]
        form = {"type": "json_schema", "json_schema": {"name": "call", "schema": schema}}
        try:
            reply = await self._retry(discarded, allowed, suffix, form, draft=True)
        except EngineError as error:
            if error.code != "engine_refused" or error.after_output:
                raise
            # The engine's grammar cannot take the tool's schema.
            reply = await self._generator.generate(allowed, {"type": "json_object"}, draft=True, suffix=suffix)
        if reply.is_text:
            if (call := _call_in(reply.text, allowed)) is None:
                raise _tool_choice_ignored("made none of the calls that it requires")
            reply.drop_draft()
            reply.calls.feed(CallDelta(index=-1, function=call))
        return reply

    async def _require_allowed_tool(self, discarded: ChunkAssembler) -> ChunkAssembler:
        """The reply had nothing but calls that the request forbids."""
        allowed = self._allowed
        ask = "No tool can be called now. Answer in words."
        if allowed.tools:
            ask = f"The only tools that you may call now are: {', '.join(allowed.tools)}."
        draft = self._deferred_format is not None
        reply = await self._retry(discarded, allowed, [Message("user", [ask])], self._first_format, draft=draft)
        if allowed.exclusive and reply.is_text and not reply.text.strip():
            raise _tool_choice_ignored("only made calls that it forbids")
        return reply

    async def _require_format(self, draft: ChunkAssembler) -> ChunkAssembler:
        ask = "Now give your final answer as JSON and nothing else."
        # An engine's grammar shapes the tokens, but the model is never shown the schema.
        if self._text_format and (schema := self._text_format.json_schema):
            ask += f" It must match this schema: {encode(schema).decode()}"
        said: list[Entry] = [Message("assistant", [draft.text])] if draft.text.strip() else []
        return await self._retry(draft, NO_TOOLS, [*said, Message("user", [ask])], self._deferred_format, draft=False)

    async def _check_strict_schema(self, text: str) -> None:
        form = self._text_format
        if not (form and form.type == "json_schema" and form.strict):
            return
        if reason := await asyncio.to_thread(find_violation, text, form.json_schema or {}):
            raise ApiError(502, "format_not_honoured", f"The engine's answer ignores 'text.format': {reason}.")


def _call_as_json(allowed: AllowedTools) -> tuple[str, Json]:
    """What to ask of the model, and the schema of what it should say."""
    (name, tool), *others = allowed.tools.items()
    if not others:
        return f"Call the tool {name} now: give its arguments as a JSON object and nothing else.", tool.schema
    schema = object_schema(["name", "arguments"], name={"enum": list(allowed.tools)}, arguments={"type": "object"})
    return 'Call one of the tools now: give {"name": ..., "arguments": {...}} as JSON and nothing else.', schema


def _call_in(text: str, allowed: AllowedTools) -> FunctionDelta | None:
    if not isinstance(said := parse_leniently(text), dict):
        return None
    if str(said.get("name")) in allowed.tools and isinstance(said.get("arguments"), dict):
        return FunctionDelta(said["name"], encode(said["arguments"]).decode())
    return FunctionDelta(next(iter(allowed.tools)), encode(said).decode()) if len(allowed.tools) == 1 else None


def _tool_choice_ignored(how: str) -> ApiError:
    return ApiError(502, "tool_choice_not_honoured", f"The engine ignored 'tool_choice' twice: the model {how}.")
