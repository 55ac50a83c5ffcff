"""The gateway as an ASGI app."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

from starlette import routing
from starlette.types import Receive, Scope, Send

from proxy.edge.endpoint import WEBSOCKET, Endpoint, Route
from proxy.edge.gateway import Gateway
from proxy.edge.routes import STANDALONE
from proxy.settings import Settings, load_settings


class GatewayApp:
    """The ASGI app that serves a table of routes.

    It starts its `Gateway` with its lifespan or, when it is mounted in another app and gets none, with its first
    request.
    """

    def __init__(self, new_gateway: Callable[[], Gateway], routes: Sequence[Route] = STANDALONE) -> None:
        self.gateway: Gateway | None = None
        self._new_gateway = new_gateway
        self._warm = False
        self._router = routing.Router(
            self._starlette_routes(routes), default=Endpoint(self._running, ()), lifespan=self.lifespan
        )

    def _starlette_routes(self, routes: Sequence[Route]) -> list[routing.BaseRoute]:
        matchers: list[routing.BaseRoute] = []
        for path in dict.fromkeys(route.path for route in routes):
            of_path = [route for route in routes if route.path == path]
            matchers.append(routing.Route(path, endpoint := Endpoint(self._running, of_path)))
            if any(route.method == WEBSOCKET for route in of_path):
                matchers.append(routing.WebSocketRoute(path, endpoint))
        return matchers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    def _start(self) -> Gateway:
        self.gateway, self._warm = self._new_gateway(), False
        self.gateway.start()
        return self.gateway

    async def _running(self) -> Gateway:
        gateway = self.gateway or self._start()
        if not self._warm:
            await gateway.warmed_up()
            self._warm = True
        return gateway

    @asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """An app that mounts this one can enter it from its own lifespan, to have it drained at shutdown."""
        if self.gateway is None:
            self._start()
        try:
            yield
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        if self.gateway:
            await self.gateway.aclose()
            self.gateway = None


def create_app(settings: Settings | None = None) -> GatewayApp:
    """The whole gateway, to serve or to mount under a prefix. With no settings, it reads `RG_*`."""
    return GatewayApp(partial(Gateway, settings or load_settings({})))
