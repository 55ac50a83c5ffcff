"""The Responses API for any ASGI app that serves /v1/chat/completions, in the same process."""

from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from proxy.edge.app import GatewayApp
from proxy.edge.auth import TenantOf
from proxy.edge.gateway import Gateway
from proxy.edge.routes import RESPONSES_API
from proxy.settings import load_settings

_PREFIXES = tuple({"/".join(route.path.split("/")[:3]) + "/" for route in RESPONSES_API})
"""The middleware answers for all of each resource in its table, so no path within one falls through to the app."""


class ResponsesMiddleware:
    """ASGI middleware that adds the Responses API to an app, and uses that app's chat route as its engine."""

    def __init__(self, app: ASGIApp, /, *, tenant: TenantOf | None = None, **settings: Any) -> None:
        """`settings` are fields of `Settings`, such as `store`; `RG_*` supplies the rest.

        `tenant(scope)` names whose history a request may touch. Without it, that follows from the request's
        Authorization, X-API-Key and Cookie headers.
        """
        if iscoroutinefunction(tenant):
            raise TypeError("`tenant` must be a plain function, not `async def`")
        self.app = app
        new_gateway = partial(Gateway, load_settings(settings), inner_app=app, tenant_of=tenant)
        self._responses = GatewayApp(new_gateway, RESPONSES_API)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, partial(self._closing_first, receive), send)
        elif f"{scope['path'].removeprefix(scope.get('root_path', ''))}/".startswith(_PREFIXES):
            await self._responses(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    async def _closing_first(self, receive: Receive) -> Message:
        """Background turns need the app, so they finish before it hears of the shutdown."""
        message = await receive()
        if message["type"] == "lifespan.shutdown":
            await self._responses.aclose()
        return message
