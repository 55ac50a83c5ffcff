"""What happens around every handler: the origin check, authentication, common headers and errors."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from starlette import responses
from starlette.types import Message, Receive, Scope, Send

from proxy.bounds.memory import PER_REQUEST, Reservation
from proxy.edge.auth import Auth
from proxy.edge.gateway import Gateway
from proxy.edge.request import Request, request_id
from proxy.edge.response import Response, error_response
from proxy.observe.logs import Fields, log
from proxy.wire.caller import Caller
from proxy.wire.errors import ApiError, BudgetSpent, internal_error
from proxy.wire.rate_limits import HEADER_NAMES, rate_limit_headers

type Handler = Callable[[Request, Gateway], Awaitable[Response]]

WEBSOCKET = "WEBSOCKET"
"""Stands for the method of a WebSocket handshake."""

_LOGGED_STATUSES = (400, 401, 403, 408, 413, 415)
"""Refusals that come before there is a turn to report. Probes and scans make too many of the other kinds."""
_HEADS = ("http.response.start", "websocket.http.response.start", "websocket.accept")
_EXPOSED_HEADERS = ", ".join(["x-request-id", "retry-after", "x-should-retry", *HEADER_NAMES]).encode()
_RETRIES_EVERY_429 = b"ai-sdk"
"""In the User-Agent of Vercel's AI SDK, which looks at nothing but the status."""


@dataclass(frozen=True, slots=True)
class Route:
    """One method of one path, its handler, and what it demands of a caller. By default that is a verified key."""

    method: str
    path: str
    handler: Handler
    auth: Auth = Auth.VERIFIED
    ends_work: bool = False
    """Whether it can stop a background turn, which is how a tenant whose memory is full frees some."""


class _Sender:
    """An ASGI `send` that adds the headers which every response has, and knows whether the response has begun."""

    __slots__ = ("_gateway", "_send", "caller", "headers", "started")

    def __init__(self, send: Send, gateway: Gateway, request_id: str) -> None:
        self.headers = [(b"x-request-id", request_id.encode())]
        self.started = False
        self.caller: Caller | None = None
        self._send = send
        self._gateway = gateway

    def __call__(self, message: Message) -> Awaitable[None]:
        if message["type"] in _HEADS:
            self.started = True
            if self._gateway.draining and message["type"] != "websocket.accept":
                self.headers.append((b"connection", b"close"))  # The next connection goes to a replica that stays.
            if self.caller and self.caller.allowances:
                limits = rate_limit_headers(self.caller.allowances)
                self.headers += [(name.encode(), value.encode()) for name, value in limits.items()]
            message["headers"] = [*self.headers, *message.get("headers", ())]
        return self._send(message)


class Endpoint:
    """The ASGI app for all the routes of one path."""

    def __init__(self, gateway: Callable[[], Awaitable[Gateway]], routes: Sequence[Route]) -> None:
        self._gateway = gateway
        self._routes = {route.method: route for route in routes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, headers = await self._gateway(), dict(scope["headers"])
        sender = _Sender(send, gateway, name := request_id(headers))
        try:
            if origin := headers.get(b"origin"):
                gateway.authenticator.check_origin(
                    origin.decode("latin-1"), headers.get(b"host", b"").decode("latin-1")
                )
                sender.headers += _cors_headers(origin)
            method = scope.get("method", WEBSOCKET)
            if route := self._routes.get("GET" if method == "HEAD" else method):
                caller = sender.caller = await gateway.authenticator.authenticate(route.auth, scope, headers, name)
                with _reservation(gateway, caller) as reservation:
                    reservation.may_overdraw = route.ends_work
                    if caller:  # Probes and scrapes are answered however full the worker is.
                        await reservation.grow(PER_REQUEST)
                    request = Request(scope, receive, headers, caller, gateway.settings, gateway.admission)
                    response = await route.handler(request, gateway)
                    await response(scope, receive, sender)
            else:
                await self._preflight(method, headers)(scope, receive, sender)
            return
        except ApiError as refusal:
            error = refusal
        except Exception:
            log.exception("A request failed")
            error = internal_error()
        error.drop_frames()
        if isinstance(error, BudgetSpent) and _RETRIES_EVERY_429 in headers.get(b"user-agent", b""):
            error = error.without_429()
        if not error.logged and (error.limit or error.status in _LOGGED_STATUSES):
            fields = {"request_id": name, "status": error.status, "error": error.code}
            log.info(Fields("refused", fields | ({"limit": error.limit} if error.limit else {})))
        if not sender.started:
            await error_response(error)(scope, receive, sender)

    def _preflight(self, method: str, headers: Mapping[bytes, bytes]) -> Response:
        """Answers a browser's OPTIONS. Any other method that has no route is a 405, or on an unknown path a 404."""
        methods = ", ".join(method for method in self._routes if method != WEBSOCKET)
        if not methods:
            raise ApiError(404, "not_found", "There is no such route. A client's base URL ends in /v1.")
        if method != "OPTIONS":
            error = ApiError(405, "method_not_allowed", f"This route takes {methods}.")
            error.headers["allow"] = methods
            raise error
        allowed = {
            "access-control-allow-methods": methods,
            "access-control-allow-headers": headers.get(b"access-control-request-headers", b"").decode("latin-1"),
            "access-control-max-age": "600",
        }
        return responses.Response(headers=allowed)


def _reservation(gateway: Gateway, caller: Caller | None) -> Reservation:
    if caller is None:
        return gateway.memory.reservation("")
    verify = None if caller.authenticated else partial(gateway.upstream_auth.screen, caller)
    return gateway.memory.reservation(caller.account, verify)


def _cors_headers(origin: bytes) -> list[tuple[bytes, bytes]]:
    return [
        (b"access-control-allow-origin", origin),
        (b"access-control-expose-headers", _EXPOSED_HEADERS),
        (b"vary", b"origin"),
    ]
