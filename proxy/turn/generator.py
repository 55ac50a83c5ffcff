"""Runs one generation of a turn, and shrinks the history when an engine cannot take it."""

import asyncio
from collections.abc import Iterator, Sequence

from proxy.engines.chat_client import ChatClient
from proxy.engines.errors import EngineError
from proxy.settings import MIB
from proxy.translation import rewrites
from proxy.translation.chunk_assembler import ChunkAssembler, ReplyOptions
from proxy.translation.entries import Entry
from proxy.translation.output import OutputBuilder
from proxy.translation.toolset import AllowedTools
from proxy.turn.prompt import PromptBuilder
from proxy.wire.codec import Json
from proxy.wire.errors import invalid
from proxy.wire.response import token_count


class Generator:
    """Sends a turn's prompts to an engine, and has each reply assembled into the turn's output."""

    def __init__(self, prompt: PromptBuilder, client: ChatClient, output: OutputBuilder) -> None:
        self.prompt = prompt
        self.client = client
        self.output = output
        self.replies: list[ChunkAssembler] = []

    async def generate(
        self, allowed: AllowedTools, response_format: Json | None, *, draft: bool, suffix: Sequence[Entry] = ()
    ) -> ChunkAssembler:
        """Returns the engine's whole reply. The text of a `draft` is held back, since it may yet be replaced."""
        prompt, options = self.prompt, self.prompt.plan.options
        reply_options = ReplyOptions(
            allowed, parallel=options.parallel_tool_calls is not False, json=response_format is not None, draft=draft
        )
        truncations: Iterator[list[Entry]] | None = None
        while True:
            request = prompt.request(allowed, response_format, suffix)
            if len(request.prompt.encoded[-1]) > MIB:
                await asyncio.sleep(0)  # That took a while, and sending it will too. Let other requests run.
            try:
                reply = await self.client.generate(request, lambda: ChunkAssembler(self.output, reply_options))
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
        self.replies.append(reply)
        if reply.usage:
            prompt.spend(token_count(reply.usage.completion_tokens))
        return reply

    def _with_fewer_images(self, refusal: EngineError) -> list[Entry]:
        entries = rewrites.with_fewer_images(list(self.prompt.transcript.entries()), refusal.image_limit)
        if entries is None:
            raise invalid("input", f"An image or audio part cannot be delivered. {refusal.message}", "invalid_image")
        return entries
