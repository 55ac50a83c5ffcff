"""Chooses an engine for each request, and moves the request when that engine fails it."""

import random
from collections.abc import Awaitable, Callable
from fnmatch import fnmatchcase

from msgspec import Struct

from proxy.engines.auth import UpstreamAuth
from proxy.engines.engine import Engine
from proxy.engines.errors import EngineError, model_unavailable
from proxy.engines.fleet import Fleet
from proxy.engines.scheduler import Booking, Scheduler
from proxy.observe import metrics
from proxy.wire.caller import Caller
from proxy.wire.errors import ApiError, missing, quoted

_TRIES_WHEN_ALL_EJECTED = 2
"""When all are ejected, one may be back before its probe has said so."""
_RETRY_SHARE = 0.2
_RETRY_RESERVE = 100.0


class ModelRoute(Struct):
    """Where a request can go.

    `listed` is whether some engine lists the model. If none does, any engine may be given the request.
    """

    model: str
    """Its name as the engines know it."""
    listed: bool

    @property
    def label(self) -> str:
        """The model's name in metrics and logs, where a name that a caller made up must not appear."""
        return self.model if self.listed else metrics.OTHER


class Router:
    """Finds the engines for a model, has one chosen, and fails over to another."""

    def __init__(self, fleet: Fleet, auth: UpstreamAuth, scheduler: Scheduler | None = None) -> None:
        self.fleet = fleet
        self._auth = auth
        self._scheduler = scheduler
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
                raise model_unavailable(model)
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

    async def _choose(
        self, model: str, serving: list[Engine], candidates: list[Engine], tried: list[Engine], booking: Booking | None
    ) -> Engine:
        if booking and self._scheduler and self._scheduler.has_a_say(serving):
            return await self._scheduler.book(booking, model, candidates, tried)
        if len(serving) > 1:
            return min(candidates, key=lambda engine: (engine.load, random.random()))
        metrics.engine_requests(candidates[0].name, "hit").inc()
        return candidates[0]

    async def run[T](
        self, route: ModelRoute, exchange: Callable[[Engine], Awaitable[T]], booking: Booking | None = None
    ) -> T:
        """Runs `exchange` on an engine of the route, and on another for as long as its failure allows that.

        A request that has a `booking` is placed by the scheduler. Any other goes to the engine that has fewest.
        """
        try:
            return await self._run(route, exchange, booking)
        finally:
            if booking:
                booking.abandon()

    async def _run[T](
        self, route: ModelRoute, exchange: Callable[[Engine], Awaitable[T]], booking: Booking | None
    ) -> T:
        self._retry_budget = min(self._retry_budget + _RETRY_SHARE, _RETRY_RESERVE)
        tried: list[Engine] = []
        model = route.model if route.listed else ""
        retries, serving = 0, self.fleet.serving(model)
        if not (candidates := _candidates(serving, tried)):
            raise model_unavailable(route.model)
        while True:
            engine = await self._choose(model, serving, candidates, tried, booking)
            engine.add_load(1)
            try:
                result = await exchange(engine)
            except EngineError as error:
                tried.append(engine)
                if booking:
                    booking.abandon()
                serving = self.fleet.serving(model)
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
