"""Chooses an engine for each request, and moves the request when that engine fails it."""

import math
import random
from collections.abc import Awaitable, Callable
from fnmatch import fnmatchcase
from hashlib import blake2b

from msgspec import Struct

from proxy.engines.auth import UpstreamAuth
from proxy.engines.engine import Engine
from proxy.engines.errors import EngineError
from proxy.engines.fleet import Fleet
from proxy.observe import metrics
from proxy.wire.caller import Caller
from proxy.wire.errors import ApiError, missing, quoted

_LOAD_FACTOR = 1.25
"""No engine takes more than this many times the mean load."""
_LEAST_LOAD_BOUND = 8
"""An engine may always have this many: a few requests batch well, and are no reason to give up a warm cache."""
_TRIES_WHEN_ALL_EJECTED = 2
"""When all are ejected, one may be back before its probe has said so."""
_RETRY_SHARE = 0.2
_RETRY_RESERVE = 100.0


class ModelRoute(Struct):
    """Where a request can go: its model, and the key that keeps its thread on one engine.

    `listed` is whether some engine lists the model. If none does, any engine may be given the request.
    """

    model: str
    """Its name as the engines know it."""
    listed: bool
    affinity: Callable[[], bytes | None] = lambda: None
    """Gives the thread's key. It is called only when there are several engines to choose from."""
    _key: bytes | None = None

    def key(self) -> bytes | None:
        self._key = self._key or self.affinity()
        return self._key

    @property
    def label(self) -> str:
        """The model's name in metrics and logs, where a name that a caller made up must not appear."""
        return self.model if self.listed else metrics.OTHER


class Router:
    """Finds the engines for a model, picks one by affinity and load, and fails over to another."""

    def __init__(self, fleet: Fleet, auth: UpstreamAuth) -> None:
        self.fleet = fleet
        self._auth = auth
        self._retry_budget = _RETRY_RESERVE

    def resolve(self, name: str) -> str:
        """The model that a name or an alias stands for."""
        aliases = self.fleet.settings.aliases()
        if not aliases or name in aliases:
            return aliases.get(name, name)
        if self.fleet.engines_for(name):
            return name
        return next((model for pattern, model in aliases.items() if fnmatchcase(name, pattern)), name)

    def label(self, name: str) -> str:
        """What `ModelRoute.label` would be for a request that was refused before it had a route. It does no I/O."""
        served = self.fleet.models()
        model = next(iter(served)) if not name and len(served) == 1 else self.resolve(name)
        return model if model in served else metrics.OTHER

    def allows(self, caller: Caller, model: str) -> bool:
        """Whether the caller's tenant may use the model."""
        patterns = caller.policy.models if caller.policy else None
        return patterns is None or any(fnmatchcase(model, pattern) for pattern in patterns)

    async def route(self, caller: Caller, name: str) -> ModelRoute:
        """The route for the model that a request names. Raises a 404 or a 503 if there is none."""
        fleet, model = self.fleet, self.resolve(name)
        listed = bool(fleet.engines_for(model))
        if not (name and listed) or fleet.is_stale():
            model = await self._refresh_and_resolve(caller, name, listed=listed)
            listed = bool(fleet.engines_for(model))
        if self.allows(caller, model):
            if listed:
                return ModelRoute(model, listed=True)
            if not fleet.engines or model in fleet.departed_models or model in fleet.declared_models():
                raise _unavailable(model)
            # An engine that takes any name serves some model under it, which a tenant's list may not allow.
            restricted = caller.policy is not None and caller.policy.models is not None and bool(fleet.models())
            if self._accepts_any_name() and not restricted:
                return ModelRoute(model, listed=False)
        if any(engine.needs_caller_key for engine in fleet.engines):
            await self._auth.verify(caller)  # The names below were learned with another caller's key.
        served = ", ".join(sorted(name for name in fleet.models() if self.allows(caller, name))[:20])
        message = f"The model {quoted(name)} is not served here. These are: {served or 'none'}."
        raise ApiError(404, "model_not_found", message, param="model")

    async def _refresh_and_resolve(self, caller: Caller, name: str, *, listed: bool) -> str:
        """The model that a name stands for, after reading the engines' lists again if that could change anything."""
        fleet = self.fleet
        in_doubt = not listed and not (fleet.is_discovered() and self._accepts_any_name())
        if in_doubt or fleet.is_stale():
            await fleet.refresh(caller)
        return self.resolve(name) if name else self._default_model(caller)

    def _accepts_any_name(self) -> bool:
        """Whether a name that no engine lists may go through, as it may when all serve the same models.

        An engine that has never answered counts as different: it may be the one that serves the name.
        """
        known = (engine for engine in self.fleet.engines if engine.models or not engine.healthy)
        return len({frozenset(engine.models or ()) for engine in known}) <= 1

    def _default_model(self, caller: Caller) -> str:
        models = [name for name in self.fleet.models() if self.allows(caller, name)]
        if len(models) > 1:
            raise missing("model")
        return models[0] if models else ""

    def _serving(self, route: ModelRoute) -> list[Engine]:
        engines = (self.fleet.engines_for(route.model) if route.listed else None) or self.fleet.engines
        return [engine for engine in engines if not engine.settings.drain]

    def _choose(self, route: ModelRoute, serving: list[Engine], candidates: list[Engine]) -> Engine:
        """Picks the engine that the thread's key ranks highest among those that are not overloaded."""
        if len(serving) == 1:
            chosen = home = candidates[0]
        elif (key := route.key()) is None:
            return min(candidates, key=lambda engine: (engine.load, random.random()))
        else:
            ranked = sorted(serving, key=lambda engine: blake2b(engine.name.encode() + key, digest_size=8).digest())
            mean = (sum(engine.load for engine in candidates) + 1) / len(candidates)
            bound = max(math.ceil(_LOAD_FACTOR * mean), _LEAST_LOAD_BOUND)
            chosen, home = next(e for e in ranked if e in candidates and e.load < bound), ranked[0]
        metrics.engine_requests(chosen.name, "hit" if chosen is home else "miss").inc()
        return chosen

    async def run[T](self, route: ModelRoute, exchange: Callable[[Engine], Awaitable[T]]) -> T:
        """Runs `exchange` on an engine of the route, and on another for as long as its failure allows that."""
        self._retry_budget = min(self._retry_budget + _RETRY_SHARE, _RETRY_RESERVE)
        tried: list[Engine] = []
        retries, serving = 0, self._serving(route)
        if not (candidates := _candidates(serving, tried)):
            raise _unavailable(route.model)
        while True:
            engine = self._choose(route, serving, candidates)
            engine.add_load(1)
            try:
                result = await exchange(engine)
            except EngineError as error:
                tried.append(engine)
                serving = self._serving(route)
                engine.failed(error.fault, replaceable=any(other.healthy for other in serving if other is not engine))
                candidates = _candidates(serving, tried)
                if not candidates or not error.retryable or error.after_output:
                    raise
                # The bounds guard against multiplying load, and a connection that was refused made none.
                if not error.never_connected:
                    if retries >= self.fleet.settings.retries or self._retry_budget < 1:
                        raise
                    retries += 1
                    self._retry_budget -= 1
                metrics.engine_retries(engine.name).inc()
            else:
                engine.succeeded()
                return result
            finally:
                engine.add_load(-1)


def _candidates(serving: list[Engine], tried: list[Engine]) -> list[Engine]:
    if healthy := [engine for engine in serving if engine.healthy and engine not in tried]:
        return healthy
    return [engine for engine in serving if engine not in tried] if len(tried) < _TRIES_WHEN_ALL_EJECTED else []


def _unavailable(model: str) -> ApiError:
    return ApiError(503, "model_unavailable", f"No engine for the model {quoted(model)} is available.", retry_after=2)
