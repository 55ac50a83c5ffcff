"""One Chat Completions server: how to reach it, what it serves and how it has been doing."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, override

import httpx
from starlette.types import ASGIApp

from proxy.engines.errors import EngineError, Fault, error_from_response, unreachable
from proxy.engines.in_process import InProcessTransport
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
        self._base = named = httpx.URL(settings.url.removeprefix("dns+"))
        self._host = [(b"host", named.netloc)]
        self._sni = named.host if address and named.scheme == "https" else None
        if address:
            self._base = named.copy_with(host=address)
        self.name = str(self._base).rstrip("/")
        self._urls: dict[str, httpx.URL] = {}

        self.cards: dict[str, Json] | None = None
        """What it last listed, by model."""
        self.context_lengths: dict[str, int] = {}
        """The context length of each model, for an engine whose model list does not give it."""
        self.detected: EngineKind | None = None
        self.needs_caller_key = False
        """It shows its models only to a caller's key."""
        self.listed_at = -1e9
        self.healthy = False
        self.probed = False
        self.load = 0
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
    ) -> httpx.Response:
        """Sends a request with the right credentials. The response's stream is open, and the caller closes it."""
        if path not in self._urls:
            self._urls[path] = httpx.URL(self.name + path)
        sent = [*self._host, *headers]
        if self.settings.api_key:
            sent.append((b"authorization", b"Bearer " + self.settings.api_key.encode()))
        elif caller:
            sent += caller.credentials
        if caller:
            sent += [*caller.trace, (b"x-request-id", caller.request_id.encode())]
        extensions = {"sni_hostname": self._sni, "caller": caller}
        url = self._urls[path].copy_with(query=query) if query else self._urls[path]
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
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                self._learn(await self.request_json("/v1/models", caller))
                self.detected = self.detected or await self._detect_ollama(caller)
            alive = True
            if caller is None:
                self.needs_caller_key = False
        except TimeoutError:
            alive = False
        except EngineError as error:
            status = error.engine_status
            alive = status is not None and status < 500
            if status in (401, 403):
                self.needs_caller_key = True
            elif status == 404:  # It has no list to give, to anyone.
                self.listed_at = time.monotonic()
        self._set_healthy(alive and (self.healthy or time.monotonic() >= self._ejected_until))

    def _learn(self, listing: Any) -> None:
        listed = listing.get("data") if isinstance(listing, dict) else None
        cards = [card for card in listed if isinstance(card, dict)] if isinstance(listed, list) else []
        self.cards = {card["id"]: card for card in cards if isinstance(card.get("id"), str)}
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

    def add_load(self, requests: int) -> None:
        self.load += requests
        metrics.engine_load(self.name).set(self.load)

    def succeeded(self) -> None:
        self._failures_in_a_row = 0
        if not self.healthy:
            self._set_healthy(True)

    def failed(self, fault: Fault, *, replaceable: bool) -> None:
        """Counts a failure, and ejects the engine if it is unreachable or keeps failing.

        Errors alone never eject one that is not `replaceable`: that would turn some failures into all.
        """
        if fault is Fault.UNREACHABLE:
            self._set_healthy(False)
        if fault not in (Fault.REQUEST, Fault.BUSY):
            self._failures_in_a_row += 1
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
        self.healthy, self.probed = healthy, True
        metrics.engine_up(self.name).set(healthy)


def app_engine(app: ASGIApp, kind: EngineKind | None = None) -> Engine:
    """The engine that is an ASGI app in this process. It is always healthy, and is asked only for a caller."""
    engine = Engine(EngineSettings(url="http://app", kind=kind), InProcessTransport(app))
    engine.healthy = engine.probed = engine.needs_caller_key = True
    return engine
