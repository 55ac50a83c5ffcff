"""One Chat Completions server: how to reach it, what it serves and how it has been doing."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, override

import httpx
from starlette.types import ASGIApp

from proxy.engines import cache_sizes
from proxy.engines.address import Address
from proxy.engines.errors import EngineError, Fault, error_from_response, unreachable
from proxy.engines.in_process import InProcessTransport
from proxy.engines.learned import LEARNED_SECONDS, Learned
from proxy.engines.replies import read_reply
from proxy.observe import metrics
from proxy.observe.logs import log
from proxy.settings import EngineKind, EngineSettings
from proxy.wire.caller import Caller, Headers
from proxy.wire.codec import DECODE_ERRORS, Json, decode, encode

CHAT = "/v1/chat/completions"
JSON_HEADERS = ((b"content-type", b"application/json"),)
PROBE_SECONDS = 5

_OWNERS: dict[str, EngineKind] = {
    "vllm": "vllm",
    "sglang": "sglang",
    "llamacpp": "llama.cpp",
    "tensorrt_llm": "tensorrt-llm",
}
_FAILURES_TO_EJECT = 3
_LONGEST_EJECTION = 30
_FAILED_REQUESTS_KEPT = 64
_BLAMELESS = {Fault.UNCLEAR: Fault.REQUEST, Fault.UNHEALTHY: Fault.BUSY}
"""For each fault that counts against an engine, the one that treats the request alike and does not count."""
_NO_SUCH_ROUTE = (404, 405, 501)
_FLAGS = ("enable_priority_scheduling", "schedule_low_priority_values_first", "reasoning_parser")
_FLAGS_SECONDS, _FLAGS_RETRY_SECONDS = 2, 30


class _RequestStream(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces

    @override
    def __iter__(self) -> Iterator[bytes]:
        return iter(self._pieces)

    @override
    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield b"".join(self._pieces)


class Engine:
    """One Chat Completions server, with its transport, its models, its health and its load."""

    def __init__(self, settings: EngineSettings, transport: httpx.AsyncBaseTransport, address: str = "") -> None:
        """`address` is one of several that the URL's host name resolves to."""
        self.settings = settings
        self.transport = transport
        self._address = Address(settings.url, address)
        self.name = self._address.name

        self.cards: dict[str, Json] | None = None
        """What it last listed, by model."""
        self.context_lengths: dict[str, int] = {}
        """The context length of each model, for an engine whose model list does not give it."""
        self.flags: Json = {}
        """Some of the flags that it was launched with, if it tells them."""
        self.cache_tokens: int | None = None
        """The size of its prefix cache, if it tells that."""
        self.learned = Learned()
        self.detected: EngineKind | None = None
        self.needs_caller_key = False
        """It shows its models only to a caller's key."""
        self.listed_at = -1e9
        self.healthy = False
        self.probed = False
        self.is_alive = True
        """It answered its last probe, though it may be ejected."""
        self.is_suspect = False
        """It has failed a request since its last probe, so the next should come soon."""
        self.load = 0
        self._failed_requests: deque[bytes] = deque(maxlen=_FAILED_REQUESTS_KEPT)
        self._failures_in_a_row = 0
        self._ejected_until = 0.0

    @property
    def kind(self) -> EngineKind:
        return self.settings.kind or self.detected or "generic"

    @property
    def models(self) -> dict[str, Json] | None:
        """The card of each model that it serves, by name, or None if that is not known."""
        cards = self.cards or {}
        if not self.settings.models:
            return cards or None
        plain = {"object": "model", "created": 0, "owned_by": "responses-gateway"}
        return {name: cards.get(name) or {"id": name, **plain} for name in self.settings.models}

    async def send(
        self,
        method: str,
        path: str,
        caller: Caller | None,
        body: Sequence[bytes] = (),
        headers: Headers = JSON_HEADERS,
        query: bytes = b"",
        address: Address | None = None,
    ) -> httpx.Response:
        """Sends a request with the right credentials. The response's stream is open, and the caller closes it."""
        address = address or self._address
        sent = [address.host_header, *headers]
        if self.settings.api_key:
            sent += address.key_headers(self.settings.api_key.encode())
        elif caller and caller.credentials:
            # An app of unknown kind has its own rules, and gets the headers that it would have got from the caller.
            is_own_app = caller.scope and self.kind == "generic"
            sent += caller.credentials if is_own_app else address.forwarded(caller.credentials)
        if caller:
            sent += [*caller.trace, (b"x-request-id", caller.request_id.encode())]
        extensions = {"sni_hostname": address.tls_name, "caller": caller}
        url = address.url(path, query)
        try:
            request = httpx.Request(method, url, headers=sent, stream=_RequestStream(body), extensions=extensions)
            return await self.transport.handle_async_request(request)
        except httpx.TransportError as error:
            raise unreachable(error) from error

    async def read_error(self, response: httpx.Response, caller: Caller | None) -> EngineError:
        """Reads and closes a response that is not a success, and returns the error that it stands for."""
        ours = bool(self.settings.api_key) or (caller is not None and caller.name != "" and not caller.credentials)
        return error_from_response(response, await read_reply(response), own_key=ours)

    async def request_json(self, path: str, caller: Caller | None, question: Json | None = None) -> Any:
        """The JSON answer to a GET or, with a `question`, a POST. None if it is not JSON."""
        method, body = ("GET", []) if question is None else ("POST", [encode(question)])
        response = await self.send(method, path, caller, body)
        if response.status_code != 200:
            raise await self.read_error(response, caller)
        try:
            return decode(await read_reply(response))
        except DECODE_ERRORS:
            return None

    async def probe(self, caller: Caller | None = None) -> None:
        """Learns whether it is alive, what it serves and what it is. Never generates."""
        self.is_suspect = False
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                self._learn(await self._list_models(caller))
                self.detected = self.detected or await self._detect_ollama(caller)
            await self._read_flags(caller)
            await self._read_cache_size(caller)
            alive = True
            if caller is None:
                self.needs_caller_key = False
        except TimeoutError:
            alive = False
        except EngineError as error:
            status = error.engine_status
            alive = status is not None and (status < 500 or status in _NO_SUCH_ROUTE)
            if status in (401, 403):
                self.needs_caller_key = True
            elif status in _NO_SUCH_ROUTE:  # It has no list to give, to anyone.
                self.listed_at = time.monotonic()
        self.is_alive = alive
        self._set_healthy(alive and (self.healthy or time.monotonic() >= self._ejected_until))

    async def _list_models(self, caller: Caller | None) -> Any:
        """Its list of models. If that is not where the URL suggests, it is sought with `/v1` added or taken away."""
        try:
            return await self.request_json("/v1/models", caller)
        except EngineError as error:
            if error.engine_status != 404 or not (other := self._address.other_reading()):
                raise
            response = await self.send("GET", "/v1/models", caller, address=other)
            await read_reply(response)
            # Azure, whose URLs have a query, asks for a key on any path.
            if response.status_code != 200 and (response.status_code not in (401, 403) or other.query):
                raise
        self._address = other
        return await self.request_json("/v1/models", caller)

    def _learn(self, listing: Any) -> None:
        listed = listing.get("data") if isinstance(listing, dict) else listing
        cards = [card for card in listed if isinstance(card, dict)] if isinstance(listed, list) else []
        before, self.cards = self.cards, {card["id"]: card for card in cards if isinstance(card.get("id"), str)}
        if before is not None and _identities(before) != _identities(self.cards):
            self.learned = Learned()
        self.listed_at = time.monotonic()
        if not self.healthy:
            self.detected = None  # What has come back may be another program.
        if cards:
            self.detected = _OWNERS.get(str(cards[0].get("owned_by")), self.detected)

    async def _detect_ollama(self, caller: Caller | None) -> EngineKind:
        try:
            answer = await self.request_json("/api/version", caller)
        except EngineError:
            return "generic"
        return "ollama" if isinstance(answer, dict) and "version" in answer else "generic"

    async def _read_flags(self, caller: Caller | None) -> None:
        if self.kind != "sglang":
            self.flags = {}
        elif time.monotonic() >= self.learned.flags_until:
            self.learned.flags_until = time.monotonic() + _FLAGS_RETRY_SECONDS
            with suppress(EngineError, TimeoutError):
                async with asyncio.timeout(_FLAGS_SECONDS):
                    info = await self.request_json("/server_info", caller)
                self.flags = {name: info[name] for name in _FLAGS if isinstance(info, dict) and name in info}
                self.learned.flags_until = time.monotonic() + LEARNED_SECONDS

    async def _read_cache_size(self, caller: Caller | None) -> None:
        """A size that cannot be read again is kept: an engine that is slow to answer needs the scheduler most."""
        source = cache_sizes.SOURCES.get(self.kind)
        if source is None or isinstance(self.transport, InProcessTransport):
            self.cache_tokens = None
        elif time.monotonic() >= self.learned.cache_size_until:
            self.learned.cache_size_until = time.monotonic() + _FLAGS_RETRY_SECONDS
            with suppress(EngineError, TimeoutError):
                async with asyncio.timeout(_FLAGS_SECONDS):
                    response = await self.send("GET", source.path, caller)
                    reply = await read_reply(response)
                if response.status_code == 200:
                    self.cache_tokens = cache_sizes.cache_tokens(source, reply)

    def add_load(self, requests: int) -> None:
        self.load += requests
        metrics.engine_load(self.name).set(self.load)

    def succeeded(self) -> None:
        self._failures_in_a_row = 0
        self._failed_requests.clear()
        if not self.healthy:
            self._set_healthy(True)

    def excuse_repeat(self, error: EngineError, request: Iterable[bytes]) -> None:
        """Keeps the error from counting against the engine if this request has failed here before.

        A request that breaks any engine is sent again and again by a client that retries.
        """
        if error.fault in _BLAMELESS:
            digest = sha256()
            for piece in request:
                digest.update(piece)
                digest.update(b",")  # Runs of messages are the same prompt wherever they are cut.
            if digest.digest() in self._failed_requests:
                error.fault = _BLAMELESS[error.fault]
            else:
                self._failed_requests.append(digest.digest())

    def failed(self, fault: Fault, *, replaceable: bool) -> None:
        """Counts a failure, and ejects the engine if it is unreachable or keeps failing.

        Errors alone never eject one that is not `replaceable`: that would turn some failures into all.
        """
        if fault is Fault.UNREACHABLE:
            self._set_healthy(False)
        if fault not in (Fault.REQUEST, Fault.BUSY):
            self._failures_in_a_row += 1
            self.is_suspect = True
            if self._failures_in_a_row >= _FAILURES_TO_EJECT and replaceable:
                # It may answer probes and still fail requests, so each relapse keeps it out for longer.
                self._ejected_until = time.monotonic() + min(
                    self._failures_in_a_row - _FAILURES_TO_EJECT + 2, _LONGEST_EJECTION
                )
                self._set_healthy(False)

    def _set_healthy(self, healthy: bool) -> None:
        if healthy and not self.healthy:
            served = ", ".join(self.models or ()) or (
                "for keys that it accepts" if self.needs_caller_key else "none listed"
            )
            log.info("Engine %s (%s) is up; models: %s", self.name, self.kind, served)
            if self.needs_caller_key and self.settings.api_key:
                log.warning("Engine %s refuses the gateway's key; check --upstream-api-key", self.name)
        elif not healthy and (self.healthy or not self.probed):
            log.warning("Engine %s does not answer. Start it, or name another with --upstream URL", self.name)
        if self.healthy and not healthy:
            self.learned = Learned()  # What comes back may be another program.
        self.healthy, self.probed = healthy, True
        metrics.engine_up(self.name).set(healthy)


def _identities(cards: dict[str, Json]) -> Json:
    """What tells one deployment from another. Not `created`, which vLLM makes anew for each list."""
    return {name: [card.get(key) for key in ("owned_by", "root", "max_model_len")] for name, card in cards.items()}


def app_engine(app: ASGIApp, kind: EngineKind | None = None) -> Engine:
    """The engine that is an ASGI app in this process. It is always healthy, and is asked only for a caller."""
    engine = Engine(EngineSettings(url="http://app", kind=kind), InProcessTransport(app))
    engine.healthy = engine.probed = engine.needs_caller_key = True
    return engine
