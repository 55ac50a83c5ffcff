"""Has an engine check a caller's credentials, for work that would not otherwise reach one."""

import asyncio

from cachetools import TTLCache
from starlette.types import ASGIApp

from proxy.engines.engine import CHAT, PROBE_SECONDS, Engine, app_engine
from proxy.engines.errors import EngineError
from proxy.engines.fleet import Fleet
from proxy.engines.replies import close, read_reply
from proxy.wire.caller import Caller
from proxy.wire.errors import ApiError, unauthorized

_ACCEPTED_SECONDS = 5
_BAD_REQUEST = (400, 422)
"""What an engine says to `{}` once it has accepted the credentials."""


class UpstreamAuth:
    """Checks a forwarded key by posting `{}` to an engine's chat route, and remembers an accepted key briefly."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._accepted: TTLCache[str, bool] = TTLCache(10_000, _ACCEPTED_SECONDS)

    async def verify(self, caller: Caller) -> None:
        """Raises a 401 or 403 if the engine refuses the caller, or a 503 if none can be asked."""
        if caller.authenticated or caller.tenant in self._accepted:
            return
        if caller.scope and caller.scope["type"] == "websocket" and "app" in caller.scope:
            await _ask_whole_app(caller, caller.scope["app"])
        await self._ask_engines(caller)
        caller.authenticated = True
        if not caller.scope:  # An app may judge by any header, and asking it costs no round trip.
            self._accepted[caller.tenant] = True

    async def screen(self, caller: Caller) -> None:
        """Raises if an engine refuses the caller. If none can say, that is left to the request's own call."""
        try:
            await self.verify(caller)
        except ApiError as error:
            if error.status in (401, 403):
                raise

    async def _ask_engines(self, caller: Caller) -> None:
        if not self._fleet.engines:
            await self._fleet.refresh(caller)
        for engine in sorted(self._fleet.engines, key=lambda engine: not engine.healthy):
            try:
                return await _ask(engine, caller)
            except TimeoutError:
                continue
            except EngineError as error:
                if error.status in (401, 403):
                    raise
        raise ApiError(503, "engine_unreachable", "No engine can be reached to check the API key.", retry_after=1)


async def _ask(engine: Engine, caller: Caller) -> None:
    async with asyncio.timeout(PROBE_SECONDS):
        response = await engine.send("POST", CHAT, caller, [b"{}"])
        if response.status_code not in _BAD_REQUEST:
            raise await engine.read_error(response, caller)
        await read_reply(response)  # So that the connection can be used again.


async def _ask_whole_app(caller: Caller, app: ASGIApp) -> None:
    """Checks a WebSocket's caller with an HTTP request through the whole app.

    Most authentication middleware lets every WebSocket by. If it sits outside ours, only a real request meets it.
    """
    response = await app_engine(app).send("POST", CHAT, caller, [b"{}"])
    await close(response)
    if response.status_code not in (*_BAD_REQUEST, 404):
        raise unauthorized("The app does not accept these credentials.")
