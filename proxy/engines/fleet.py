"""The set of engines, kept in step with the settings, DNS and probes."""

import asyncio
import socket
import time
from collections.abc import Coroutine, Iterable
from contextvars import Context
from typing import Any

import httpx

from proxy.engines.engine import Engine
from proxy.engines.network import NetworkTransport, check_ca_bundles, tls_context
from proxy.observe import metrics
from proxy.observe.logs import log
from proxy.settings import EngineSettings, LiveSettings, Settings
from proxy.wire.caller import Caller
from proxy.wire.codec import Json

_UNHEALTHY_PROBE_SECONDS = 0.5
_PRIVATE_LIST_SECONDS = 30


class Fleet:
    """All the engines that requests can go to."""

    def __init__(self, settings: LiveSettings, only: Engine | None = None) -> None:
        """With `only`, the fleet is that one engine whatever the settings name, and it is not probed."""
        self._settings = settings
        self._is_fixed = only is not None
        self.engines: list[Engine] = [only] if only else []
        self.departed_models: set[str] = set()
        """The models of addresses that a DNS name no longer has. A request for one gets a 503, not a 404."""
        self._members: dict[str, dict[str, Engine]] = {}
        self._tasks: dict[str | Engine, asyncio.Task[None]] = {}
        self._probes: dict[Engine, asyncio.Task[None]] = {}
        self._resolved: dict[str, asyncio.Event] = {}

    @property
    def settings(self) -> Settings:
        return self._settings.current

    def start(self) -> None:
        """Starts to probe the engines that the settings name, and follows each change of the settings."""
        if not self._is_fixed:
            check_ca_bundles(self.settings)
            self._settings.subscribe(self._reconcile)

    def _reconcile(self, settings: Settings) -> None:
        """Starts what is new and retires what is gone. Requests in flight keep their engine."""
        wanted = {engine.url: engine for engine in settings.engines()}
        for url in self._members.keys() - wanted.keys():
            self._stop(url)
            self._replace_members(url, {})
            del self._members[url]
            self._resolved.pop(url, None)
        for url, engine in wanted.items():
            if url.startswith("dns+"):
                self._set_members(engine, list(self._members.get(url, ())))
                self._stop(url)
                self._resolved.setdefault(url, asyncio.Event())
                self._start(url, self._follow_dns(engine))
            else:
                self._set_members(engine, [""])

    def _set_members(self, settings: EngineSettings, addresses: Iterable[str]) -> None:
        before, members = self._members.get(settings.url, {}), {}
        for address in addresses:
            engine = before.get(address)
            if engine is None or (engine.settings.ca_bundle, engine.settings.proxy) != (
                settings.ca_bundle,
                settings.proxy,
            ):
                tls = tls_context(settings.ca_bundle) if "https://" in settings.url else None
                engine = Engine(settings, NetworkTransport(tls, self._settings, settings.proxy), address)
                self._start(engine, self._keep_probing(engine))
            engine.settings = settings
            members[address] = engine
        for address in before.keys() - members.keys():
            self.departed_models.update(before[address].models or ())
        self._replace_members(settings.url, members)

    def _replace_members(self, url: str, members: dict[str, Engine]) -> None:
        for engine in set(self._members.get(url, {}).values()) - set(members.values()):
            self._stop(engine)
            self._start(engine, self._retire(engine))
        self._members[url] = members
        self.engines = [engine for group in self._members.values() for engine in group.values()]

    def _start(self, key: str | Engine, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[key] = asyncio.create_task(work)

    def _stop(self, key: str | Engine) -> None:
        if task := self._tasks.pop(key, None):
            task.cancel()

    async def _retire(self, engine: Engine) -> None:
        # A turn that chose its engines earlier may be between two generations.
        try:
            while True:
                await asyncio.sleep(5)
                if not engine.load:
                    break
        finally:
            await engine.transport.aclose()
            self._tasks.pop(engine, None)
            if all(other.name != engine.name for other in self.engines):
                metrics.forget_engine(engine.name)

    async def _follow_dns(self, settings: EngineSettings) -> None:
        url, loop = httpx.URL(settings.url.removeprefix("dns+")), asyncio.get_running_loop()
        while True:
            try:
                found = await loop.getaddrinfo(url.host, None, type=socket.SOCK_STREAM)
                # A host with both kinds of address is still one engine.
                family = min(entry[0] for entry in found)
                self._set_members(settings, sorted({str(e[4][0]) for e in found if e[0] == family}))
            except OSError as error:
                # Probes eject what has really gone, so a DNS outage need not take the engines with it.
                if not self._resolved[settings.url].is_set():
                    log.warning("%s does not resolve yet: %s", url.host, error)
            self._resolved[settings.url].set()
            await asyncio.sleep(self.settings.probe_interval)

    async def _keep_probing(self, engine: Engine) -> None:
        while True:
            await self._probe(engine)
            due = time.monotonic() + self.settings.probe_interval
            while True:
                await asyncio.sleep(min(_UNHEALTHY_PROBE_SECONDS, self.settings.probe_interval))
                if not engine.healthy or engine.is_suspect or time.monotonic() >= due:
                    break

    async def _probe(self, engine: Engine) -> None:
        """Probes an engine, or waits for the probe that is in flight already."""
        if engine not in self._probes:
            # Others wait for it too, so it is outside the reservation of whichever request began it.
            self._probes[engine] = asyncio.create_task(engine.probe(), context=Context())
            self._probes[engine].add_done_callback(lambda _: self._probes.pop(engine))
        await asyncio.shield(self._probes[engine])

    async def refresh(self, caller: Caller) -> None:
        """Reads the model lists again. A dead engine is not waited for: its own probes will find it."""
        for resolved in list(self._resolved.values()):
            await resolved.wait()
        await asyncio.gather(
            *(self._probe(e) for e in self.engines if not e.needs_caller_key and (e.healthy or not e.probed))
        )
        await asyncio.gather(
            *(engine.probe(caller) for engine in self.engines if engine.needs_caller_key and engine.healthy)
        )

    def is_stale(self) -> bool:
        """Whether a model list that needs a caller's key is missing or old."""
        too_old = time.monotonic() - _PRIVATE_LIST_SECONDS
        return any(engine.needs_caller_key and engine.healthy and engine.listed_at < too_old for engine in self.engines)

    def is_discovered(self) -> bool:
        """Whether every name has been resolved, and every engine probed, at least once."""
        return all(e.probed for e in self.engines) and all(event.is_set() for event in self._resolved.values())

    def models(self) -> dict[str, Json]:
        return {name: card for engine in self.engines for name, card in (engine.models or {}).items()}

    def engines_for(self, model: str) -> list[Engine]:
        """The engines that list the model, or are declared to serve it."""
        if exact := [engine for engine in self.engines if model in (engine.models or ())]:
            return exact
        # To Ollama, which may be behind a server of unknown kind, a name with no tag is the one tagged `latest`.
        same = model.removesuffix(":latest") if ":" in model else f"{model}:latest"
        return [e for e in self.engines if e.kind in ("ollama", "generic") and same in (e.models or ())]

    def serving(self, model: str) -> list[Engine]:
        """The engines that a request for the model may be sent to: its own alone, or with no model named, any."""
        engines = self.engines_for(model) if model else self.engines
        return [engine for engine in engines if not engine.settings.drain]

    def declared_models(self) -> set[str]:
        return {name for engine in self.settings.engine for name in engine.models}

    async def aclose(self) -> None:
        tasks = [*self._tasks.values(), *self._probes.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for engine in self.engines:
            await engine.transport.aclose()
