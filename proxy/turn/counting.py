"""Counts the tokens of a turn's prompt, for `/v1/responses/input_tokens`."""

import asyncio
from contextlib import suppress

from proxy.engines import quirks
from proxy.engines.engine import Engine
from proxy.translation.chunk_assembler import ChunkAssembler, ReplyOptions
from proxy.translation.output import OutputBuilder
from proxy.turn.admission import Ticket
from proxy.turn.generator import Generator
from proxy.turn.plan import TurnPlan
from proxy.turn.prompt import PromptBuilder
from proxy.turn.resources import TurnResources
from proxy.turn.tool_loop import ToolLoop
from proxy.wire.errors import ApiError


async def count_input_tokens(resources: TurnResources, plan: TurnPlan, ticket: Ticket) -> int:
    """Counts the first prompt that the plan would send, with the functions of its hosted tools."""
    generator = Generator(PromptBuilder(plan), ticket.chat_client(plan.route, plan.options), OutputBuilder.discarded())
    tool_loop = ToolLoop(resources, generator)
    try:
        with ticket.cancel_scope:
            await tool_loop.discover_tools()
            return await _count(plan, generator)
    finally:
        tool_loop.close_tools()


async def _count(plan: TurnPlan, generator: Generator) -> int:
    """Asks the engine's tokenizer or, if it has no route for that, generates one token and reads the usage."""
    client, request = (
        generator.client,
        generator.prompt.first_request().with_fields(tool_choice=None, response_format=None),
    )

    async def ask_tokenizer(engine: Engine) -> int | None:
        async with asyncio.timeout(plan.settings.first_token_timeout):
            return await quirks.count_tokens(engine, quirks.fit(request, engine, plan.caller), plan.caller)

    with suppress(TimeoutError):
        if (count := await client.router.run(plan.route, ask_tokenizer)) is not None:
            return count
    one_token = request.with_fields(max_tokens=1, min_tokens=None)
    reply = await client.generate(
        one_token, lambda: ChunkAssembler(generator.output, ReplyOptions(request.allowed_tools, draft=True))
    )
    if not reply.usage or reply.usage.prompt_tokens is None:
        raise ApiError(502, "engine_error", "The engine has no tokenizer route and reports no usage.")
    return reply.usage.prompt_tokens
