"""Tries one engine with a few short generations, made by the same code that serves turns."""

import asyncio
import re
from collections.abc import AsyncIterator
from time import perf_counter

import aiohttp

from proxy.cli.check.findings import Finding, Section, Verdict
from proxy.cli.check.fixes import fix_for
from proxy.cli.check.parsers import FEWEST_TOOL_TOKENS, Diagnosis, diagnose_call, diagnose_reasoning
from proxy.engines import quirks
from proxy.engines.auth import UpstreamAuth
from proxy.engines.chat_client import ChatClient
from proxy.engines.chat_request import ChatRequest, stream_fields
from proxy.engines.engine import PROBE_SECONDS, Engine
from proxy.engines.errors import EngineError, timed_out
from proxy.engines.fleet import Fleet
from proxy.engines.router import ModelRoute, Router
from proxy.observe.report import TurnReport
from proxy.settings import LiveSettings, Settings
from proxy.translation.chunk_assembler import ChunkAssembler, ReplyOptions
from proxy.translation.entries import ToolKey
from proxy.translation.output import OutputBuilder
from proxy.translation.tool_kinds import object_schema
from proxy.translation.toolset import NO_TOOLS, AllowedTools, Tool, Toolset
from proxy.translation.transcript import Prompt
from proxy.wire.caller import Caller
from proxy.wire.codec import Json, parse_leniently
from proxy.wire.errors import ApiError, quoted

_ANSWER_SECONDS = 120  # Ollama loads a model when it is first asked for.
_FEW_TOKENS, _ROOM_TO_THINK = 24, 512
_AGENT_CONTEXT = 32_000
_MODELS_SHOWN = 8
_NO_CHAT = re.compile(r"(not|n't) support (chat|generat)", re.IGNORECASE)
_KEY_CODES = ("invalid_api_key", "permission_denied", "engine_refused_key")

# Engines cache whole blocks, so this is longer than a few of them.
_COUNTING = f"Go on counting: {', '.join(map(str, range(1, 61)))},"
_CITIES = ["Oslo", "Lima"]
_CITY = object_schema(["city"], city={"type": "string", "enum": _CITIES})
_WEATHER = Tool(ToolKey("function", None, "get_weather"), "Gives the weather in a city.", _CITY)
_ASK_WEATHER = "What is the weather in Oslo? Use the tool."
_CALLER = Caller("check", request_id="check")


async def check_engine(engine: Engine, settings: Settings) -> Section:
    draining = engine.settings.drain
    engine.settings = engine.settings.model_copy(update={"drain": False})
    findings = [finding async for finding in _EngineCheck(engine, settings).run()]
    if draining:  # It gets no requests, so it can break none.
        findings = [found._replace(verdict="warn") if found.verdict == "FAIL" else found for found in findings]
    labels: list[str] = [] if engine.kind == "generic" else [engine.kind]
    if draining:
        labels.append("draining")
    return Section(f"Engine {engine.name}" + (f" ({', '.join(labels)})" if labels else ""), findings)


class _EngineCheck:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine = engine
        self._settings = settings
        alone = Fleet(LiveSettings(settings), only=engine)  # So that no request can move to an engine that does better.
        self._router = Router(alone, UpstreamAuth(alone))
        self._model = ""
        self._pieces = 0
        self._replies: list[ChunkAssembler] = []

    async def run(self) -> AsyncIterator[Finding]:
        yield (reached := await self._reachable())
        if reached.verdict != "ok":
            return
        yield self._models()
        try:
            reply = await self._first_answer()
        except ApiError as error:
            yield self._cannot_generate(error)
            return
        yield self._streaming()
        yield self._token_counts(reply)
        trials = {
            "context length": self._context_length,
            "cached tokens": self._cached_tokens,
            "tool calls": self._tool_calls,
            "schema": self._schema,
        }
        for topic, trial in trials.items():
            try:
                yield self._found(topic, *await trial())
            except ApiError as error:
                yield self._refused(topic, error)
        if reasoning := diagnose_reasoning(self._replies):
            yield self._found("reasoning", *reasoning)

    def _refused(self, topic: str, error: ApiError) -> Finding:
        if isinstance(error, EngineError) and (error.retryable or error.status == 504):
            return Finding("FAIL", topic, error.message, "The engine is busy or unwell: see its log, and check again.")
        return self._found(topic, "FAIL", error.message)

    def _found(self, topic: str, verdict: Verdict, seen: str, cause: str | None = None) -> Finding:
        fix = fix_for(cause or topic, self._engine.kind) if verdict in ("warn", "FAIL") else ""
        return Finding(verdict, topic, seen, fix)

    async def _reachable(self) -> Finding:
        started = perf_counter()
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                await self._engine.request_json("/v1/models", None)
        except TimeoutError:
            seen = f"no answer in {PROBE_SECONDS} s"
            return Finding("FAIL", "reachable", seen, "Check --upstream, and any firewall on the way.")
        except EngineError as error:
            if error.code in _KEY_CODES:
                return self._wants_key()
            if error.status != 404:
                return _unreachable(error)
        return Finding("ok", "reachable", f"answered in {(perf_counter() - started) * 1000:.0f} ms")

    def _wants_key(self) -> Finding:
        if self._engine.settings.api_key:
            return Finding("FAIL", "key", "it refuses the gateway's key", "Correct --upstream-api-key.")
        if self._settings.tenants():
            seen = "it wants a key, and with --api-key the callers' keys are not passed on"
            return Finding("FAIL", "key", seen, "Set --upstream-api-key.")
        seen = "it wants a key. Callers' keys are passed on, but this check has none, so the rest was not tried"
        return Finding("warn", "key", seen, "Run the check with RG_UPSTREAM_API_KEY set.")

    def _models(self) -> Finding:
        names, cards = list(self._engine.models or ()), self._engine.cards
        if not names:
            fix = "Load a model, correct the path of --upstream, or name its `models` in the settings file."
            return Finding("warn", "models", "it lists none", fix)
        if cards and (missing := [name for name in names if name not in cards]):
            seen = f"it does not list {', '.join(missing)}"
            return Finding("warn", "models", seen, "Correct its `models` in the settings file.")
        more = f" and {len(names) - _MODELS_SHOWN} more" if len(names) > _MODELS_SHOWN else ""
        return Finding("ok", "models", ", ".join(names[:_MODELS_SHOWN]) + more)

    async def _generate(
        self, question: str, limit: int, allowed_tools: AllowedTools = NO_TOOLS, form: Json | None = None
    ) -> ChunkAssembler:
        async def flush() -> None:
            self._pieces += 1

        fields = {"model": self._model, "temperature": 0, "max_tokens": limit} | stream_fields(stream=True)
        request = ChatRequest(Prompt.of([{"role": "user", "content": question}]), allowed_tools, fields)
        output = OutputBuilder.discarded()
        completions = ChatClient(self._router, ModelRoute(self._model, False), TurnReport(_CALLER, "sse"), flush)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                reply = await completions.generate(
                    request.with_fields(response_format=form),
                    lambda: ChunkAssembler(output, ReplyOptions(allowed_tools, json=form is not None)),
                )
        except TimeoutError:
            raise timed_out(_ANSWER_SECONDS) from None
        self._replies.append(reply)
        return reply

    async def _first_answer(self) -> ChunkAssembler:
        """Settles on the first model that can chat. To try every one could make an engine load them all."""
        *others, last = self._engine.models or [""]
        for model in others:
            self._model = model
            try:
                return await self._generate(_COUNTING, _FEW_TOKENS)
            except EngineError as error:
                if not _NO_CHAT.search(error.message):
                    raise
        self._model = last
        return await self._generate(_COUNTING, _FEW_TOKENS)

    def _cannot_generate(self, error: ApiError) -> Finding:
        if error.code in _KEY_CODES:  # llama.cpp lists its models to anyone.
            return self._wants_key()
        if _NO_CHAT.search(error.message):
            return Finding(
                "skip", "streaming", "none of its models can chat, so it serves only routes such as embeddings"
            )
        fix = "It has to answer POST /v1/chat/completions. See its log, and that the model has a chat template."
        return Finding("FAIL", "streaming", error.message, fix)

    def _streaming(self) -> Finding:
        if not self._pieces:
            return self._found("streaming", "warn", f"the answer of {self._model} came all at once")
        return self._found("streaming", "ok", f"{self._model} answers as it generates")

    def _token_counts(self, reply: ChunkAssembler) -> Finding:
        if not (reply.usage and reply.usage.prompt_tokens):
            return self._found("token counts", "warn", "its stream has none")
        return self._found("token counts", "ok", f"{reply.usage.prompt_tokens} in, {reply.usage.completion_tokens} out")

    async def _context_length(self) -> Diagnosis:
        if (length := await quirks.context_length(self._engine, self._model, _CALLER)) is None:
            return Diagnosis("skip", "it does not say")
        if length < _AGENT_CONTEXT:
            return Diagnosis("warn", f"{length:,} tokens, which a coding agent soon fills")
        return Diagnosis("ok", f"{length:,} tokens")

    async def _cached_tokens(self) -> Diagnosis:
        usage = (await self._generate(_COUNTING, 1)).usage
        if usage and usage.prompt_tokens_details and (cached := usage.prompt_tokens_details.cached_tokens):
            return Diagnosis("ok", f"{cached} of {usage.prompt_tokens} for a repeated prompt")
        return Diagnosis("warn", "it reports none for a repeated prompt")

    async def _tool_calls(self) -> Diagnosis:
        reply = await self._generate(_ASK_WEATHER, _ROOM_TO_THINK, Toolset([_WEATHER]).allowed_tools("auto"))
        if diagnosis := diagnose_call(reply, _WEATHER):
            return diagnosis
        offered, plain = _prompt_tokens(reply), _prompt_tokens(await self._generate(_ASK_WEATHER, 1))
        if offered and plain and offered - plain < FEWEST_TOOL_TOKENS:
            seen = f"the chat template ignores tools: the prompt has {offered} tokens with one, and {plain} without"
            return Diagnosis("FAIL", seen, "template")
        return _undecided(reply) or Diagnosis(
            "warn", f"the model made no call, and said {quoted(reply.text)}", "no call"
        )

    async def _schema(self) -> Diagnosis:
        # The question does not mention JSON, so only an engine that enforces the schema can pass.
        schema = _CITY | {"additionalProperties": False}
        form = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema, "strict": True}}
        reply = await self._generate("Name the capital of Norway.", _ROOM_TO_THINK, form=form)
        if parse_leniently(reply.text) in [{"city": city} for city in _CITIES]:
            return Diagnosis("ok", "enforced")
        return _undecided(reply) or Diagnosis("FAIL", f"it was ignored: {quoted(reply.text)}")


def _unreachable(error: EngineError) -> Finding:
    cause = error.__cause__ and error.__cause__.__cause__
    if isinstance(cause, aiohttp.ClientSSLError):
        fix = "Name its authority as `ca_bundle` in the settings file, or use http:// if it has no TLS."
    else:
        fix = "Start the engine and let it load, or correct --upstream. In a container, 127.0.0.1 is not the host."
    seen = str(cause.os_error) if isinstance(cause, aiohttp.ClientConnectorError) else error.message
    return Finding("FAIL", "reachable", seen, fix)


def _prompt_tokens(reply: ChunkAssembler) -> int | None:
    return reply.usage.prompt_tokens if reply.usage else None


def _undecided(reply: ChunkAssembler) -> Diagnosis | None:
    if reply.incomplete_reason and not reply.text.strip():
        return Diagnosis("skip", f"the model had not answered after {_ROOM_TO_THINK} tokens")
    return None
