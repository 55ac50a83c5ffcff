"""What a turn does between its first event and its last: ask the model, run hosted tools, and ask again."""

import asyncio
from collections.abc import Sequence
from typing import Any

from proxy.engines.errors import EngineError
from proxy.tools.base import HostedTool, ToolExecution
from proxy.translation.chunk_assembler import ChunkAssembler
from proxy.translation.entries import Summary, ToolKey
from proxy.translation.toolset import Tool
from proxy.turn import compaction
from proxy.turn.approvals import ApprovedCalls
from proxy.turn.constraints import ConstraintEnforcer
from proxy.turn.generator import Generator
from proxy.turn.idempotency import KeyClaim
from proxy.turn.joining import EarlierTry
from proxy.turn.prompt import PromptBuilder
from proxy.turn.resources import TurnResources
from proxy.turn.stream import EventStream
from proxy.wire.codec import Json
from proxy.wire.response import estimated_tokens, token_count


async def show_to_model(resources: TurnResources, prompt: PromptBuilder, items: Sequence[Json]) -> None:
    """Adds some of the turn's own output to its prompt, exactly as a later turn will replay it."""
    entries = await resources.reader.stored_entries(prompt.plan.caller.tenant, items)
    prompt.extend(entries, hosted_calls=resources.registry.count_calls(items))


class ToolLoop:
    """Produces a turn's output. It ends when the model answers, or calls a tool that needs the client."""

    def __init__(
        self,
        resources: TurnResources,
        generator: Generator,
        stream: EventStream | None = None,
        key: KeyClaim | None = None,
    ) -> None:
        plan = generator.prompt.plan
        reported = plan.history.tokens
        self.context_tokens = reported + estimated_tokens(len(plan.input.items)) if reported else 0
        """How full the model's context is, as far as an engine has said."""
        self.ran_unapproved = False
        """A call has been started that nothing would keep a retry from making again."""
        self.approved = ApprovedCalls(resources, plan)
        self._key = key
        self._resources = resources
        self._generator = generator
        self._prompt = generator.prompt
        self._output = generator.output
        self._options = plan.options
        self._stream = stream
        self._tools = resources.registry.create(plan.tools.hosted, plan.settings)
        self._tool_of: dict[ToolKey, HostedTool[Any]] = {}
        self._first_generated: int | None = None

    @property
    def has_model_output(self) -> bool:
        """Whether there is an output item from after the model was first asked."""
        return self._first_generated is not None and len(self._output.items) > self._first_generated

    @property
    def ran_tools(self) -> bool:
        return self.ran_unapproved or self.approved.any_ran

    async def resume(self, earlier: EarlierTry) -> None:
        """Starts from the output of an earlier try of this request, which its conversation has."""
        prompt = self._prompt
        for item in earlier.output:
            self._output.replay(item)
        # A summary in the input has replaced the history, and with it the earlier try.
        loaded = 0 if Summary in map(type, prompt.plan.input.entries) else earlier.loaded
        if loaded:
            repeated = set(map(id, prompt.plan.input.entries))
            prompt.rewrite([entry for entry in prompt.transcript.entries() if id(entry) not in repeated])
            prompt.extend([], hosted_calls=self._resources.registry.count_calls(earlier.output[:loaded]))
        await show_to_model(self._resources, prompt, earlier.output[loaded:])

    async def run(self) -> str | None:
        """Returns why the answer is incomplete, if it is."""
        if self._options.is_warm_up:
            return None
        if self._prompt.transcript.wants_compaction:
            await self._compact(then_answer=False)
            return None
        try:
            await self.discover_tools()
            return await self._loop()
        finally:
            self.close_tools()

    async def discover_tools(self) -> None:
        """Asks each hosted tool for its functions, and offers them to the model."""
        functions: list[Tool] = []
        for tool in self._tools:
            found = await tool.discover(self._output, self._prompt.transcript)
            self._tool_of |= {function.key: tool for function in found}
            functions += found
        self._prompt.add_hosted_functions(functions)

    def close_tools(self) -> None:
        self.approved.release()
        for tool in self._tools:
            self._resources.tasks.spawn(self._close(tool))

    async def _close(self, tool: HostedTool[Any]) -> None:
        await self.approved.finish()
        await tool.aclose()

    async def _loop(self) -> str | None:
        output, prompt = self._output, self._prompt
        prompt.allowed_tools()  # A `tool_choice` that names no tool is refused before any approved call runs.
        round_start = len(output.items)
        executions: Sequence[ToolExecution] = ()
        answers = [approval for tool in self._tools for approval in tool.approvals(prompt.transcript)]
        if answers := answers + self._resources.registry.denials(prompt.transcript):
            executions = await self.approved.open(answers, output)
        while True:
            if executions:
                await self._execute(executions, round_start)
                await show_to_model(self._resources, prompt, output.items[round_start:])
                if prompt.is_out_of_tokens:
                    return "max_output_tokens"
            reply, round_start = await self._answer()
            executions, needs_client = self._start_calls(reply)
            if needs_client or not executions:
                await self._execute(executions, round_start)
                return reply.incomplete_reason

    def _start_calls(self, reply: ChunkAssembler) -> tuple[list[ToolExecution], bool]:
        """Opens the reply's hosted calls, and says whether any call waits for the client.

        Calls past `max_tool_calls` are ignored, as the API has it.
        """
        if reply.incomplete_reason or not self._tools:
            return [], False
        hosted = [
            (call.tool, call.arguments.text) for call in reply.calls.accepted if call.tool.hosted and call.arguments
        ]
        started = [
            self._tool_of[function.key].start(self._output, function, arguments)
            for function, arguments in hosted[: self._prompt.hosted_calls_left]
        ]
        needs_client = None in started or len(hosted) < len(reply.calls.accepted)
        return [execution for execution in started if execution], needs_client

    async def _execute(self, executions: Sequence[ToolExecution], round_start: int) -> None:
        """Runs the calls at once. Their items are on record first, so that no restart makes a call again."""
        if not executions:
            return
        # An item that the registry does not know would be left out of the prompt, and the model would call again.
        if self._resources.registry.count_calls(self._output.items[round_start:]) != len(executions):
            raise TypeError(
                "a hosted tool must open one item with the role CALL for each call, of a type in `item_types`"
            )
        if self._key:
            await self._key.before_tools()
        await self._put_on_record()
        self.ran_unapproved |= self._first_generated is not None
        tasks = [asyncio.create_task(execution.run()) for execution in executions]
        try:
            # In the order of the calls, because some clients rebuild their history from the order of `done` events.
            for execution, task in zip(executions, tasks, strict=True):
                await task
                execution.close()
                await self._put_on_record()
        finally:
            for task in tasks:
                task.cancel()

    async def _put_on_record(self) -> None:
        if self._stream:
            await self._stream.sync()

    async def _answer(self) -> tuple[ChunkAssembler, int]:
        """Asks the model, compacting first if the request wants that. Returns the reply and its first item's index."""
        prompt, items = self._prompt, self._output.items
        managed = bool(self._options.context_management)
        if managed and compaction.is_due(prompt, self.context_tokens):
            await self._compact(then_answer=True)
        while True:
            start = len(items)
            if self._first_generated is None:
                self._first_generated = start
            try:
                reply = await ConstraintEnforcer(self._generator).answer()
                break
            except EngineError as error:
                if not (managed and error.is_overflow and len(items) == start and compaction.can_shrink(prompt)):
                    raise
            await self._compact(then_answer=True)
        if reply.usage:
            self.context_tokens = token_count(reply.usage.prompt_tokens) + token_count(reply.usage.completion_tokens)
        return reply, start

    async def _compact(self, *, then_answer: bool) -> None:
        await compaction.compact(self._generator, self._resources.store.keyring, then_answer=then_answer)
        self.context_tokens = 0
