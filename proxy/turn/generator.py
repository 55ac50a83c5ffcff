"""Runs one generation of a turn, and shrinks the history when an engine cannot take it."""

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile

from proxy.engines.chat_client import ChatClient
from proxy.engines.chat_request import ChatRequest
from proxy.engines.errors import EngineError
from proxy.settings import MIB
from proxy.translation import rewrites
from proxy.translation.chunk_assembler import ChunkAssembler, ReplyOptions
from proxy.translation.entries import Entry, ToolResult, from_assistant
from proxy.translation.output import OutputBuilder
from proxy.translation.repair.markup_reader import NAME_KEYS
from proxy.translation.repair.slips import Slip
from proxy.translation.toolset import AllowedTools
from proxy.translation.transcript import Prompt
from proxy.turn.prompt import PromptBuilder
from proxy.wire.codec import Json, encode
from proxy.wire.errors import invalid
from proxy.wire.request import TextFormat
from proxy.wire.response import token_count


class Generator:
    """Sends a turn's prompts to an engine, and has each reply assembled into the turn's output."""

    def __init__(self, prompt: PromptBuilder, client: ChatClient, output: OutputBuilder) -> None:
        self.prompt = prompt
        self.client = client
        self.output = output
        self.replies: list[ChunkAssembler] = []

    async def generate(
        self,
        allowed: AllowedTools,
        response_format: Json | None,
        *,
        draft: bool,
        suffix: Sequence[Entry] = (),
        output: OutputBuilder | None = None,
        may_stream: bool = True,
    ) -> ChunkAssembler:
        """Returns the engine's whole reply. The text of a `draft` is held back, since it may yet be replaced.

        The reply is written to the turn's output, unless another `output` is given.
        """
        prompt, options = self.prompt, self.prompt.plan.options
        truncations: Iterator[list[Entry]] | None = None
        while True:
            request = prompt.request(allowed, response_format, suffix)
            if not may_stream:
                request = request.with_fields(stream=False)
            if len(request.prompt.encoded[-1]) > MIB:
                await asyncio.sleep(0)  # That took a while, and sending it will too. Let other requests run.
            try:
                reply = await self._send(request, output or self.output, draft=draft)
                break
            except EngineError as error:
                shorter = None
                if error.is_overflow and options.truncation == "auto" and not error.after_output:
                    truncations = truncations or rewrites.truncations(list(prompt.transcript.entries()))
                    shorter = next(truncations, None)
                elif error.is_about_media and request.prompt.has_media and not error.after_output:
                    shorter, truncations = self._with_fewer_images(error), None
                if shorter is None:
                    raise
                prompt.rewrite(shorter)
        if output in (None, self.output):
            self.replies.append(reply)
        self.count(reply.repairs)
        if reply.usage:
            prompt.spend(token_count(reply.usage.completion_tokens))
        return reply

    async def _send(self, request: ChatRequest, output: OutputBuilder, *, draft: bool) -> ChunkAssembler:
        plan, attempts = self.prompt.plan, []
        expected = ReplyOptions(
            request.allowed_tools,
            parallel=plan.options.parallel_tool_calls is not False,
            json="response_format" in request.fields,
            draft=draft,
            bare_calls=not _may_look_like_a_call(plan.prompt.text_format),
            is_in_prompt=partial(_is_in_prompt, request.prompt),
        )

        def new_reply() -> ChunkAssembler:
            attempts.append(ChunkAssembler(output, expected))
            return attempts[-1]

        try:
            return await self.client.generate(request, new_reply)
        except EngineError as error:
            if not error.is_malformed_call:
                raise
            attempts[-1].break_off(error.message)
        return attempts[-1]

    def count(self, slips: Sequence[Slip]) -> None:
        """Adds slips to the turn's metrics and its log line."""
        self.client.report.repairs += tuple(slips)

    @property
    def follows_tool_result(self) -> bool:
        """Whether the history has a tool's result that the model has not answered."""
        unanswered = takewhile(
            lambda entry: not from_assistant(entry), reversed(list(self.prompt.transcript.entries()))
        )
        return ToolResult in map(type, unanswered)

    def _with_fewer_images(self, refusal: EngineError) -> list[Entry]:
        entries = rewrites.with_fewer_images(list(self.prompt.transcript.entries()), refusal.image_limit)
        if entries is None:
            raise invalid("input", f"An image or audio part cannot be delivered. {refusal.message}", "invalid_image")
        return entries


def _is_in_prompt(prompt: Prompt, text: str, roles: tuple[str, ...]) -> bool:
    wanted = _unspaced(encode(text)[1:-1])
    if not any(wanted in _unspaced(run) for run in prompt.encoded):  # Nearly always, and then no message is decoded.
        return False
    return any(each["role"] in roles and wanted in _unspaced(encode(each["content"])) for each in prompt.messages)


def _unspaced(encoded: bytes) -> bytes:
    """JSON text without its line breaks, spaces and backslashes, so that JSON within JSON is found too."""
    return encoded.replace(b"\\n", b"").translate(None, b" \\")


def _may_look_like_a_call(form: TextFormat | None) -> bool:
    if form is None or form.type == "text":
        return False
    members = (form.json_schema or {}).get("properties")
    return not isinstance(members, dict) or not members.keys().isdisjoint(NAME_KEYS)
