"""Who may call, and as which tenant."""

import hmac
import re
from collections.abc import Callable, Mapping
from enum import Enum, auto
from uuid import UUID

from starlette.types import Scope

from proxy.edge.origins import OriginPolicy
from proxy.engines.auth import UpstreamAuth
from proxy.settings import LiveSettings, Settings
from proxy.wire.caller import Caller, key_digest, tenant_digest
from proxy.wire.errors import unauthorized

type TenantOf = Callable[[Scope], str | None]
type HeaderMap = Mapping[bytes, bytes]

_CREDENTIALS = (b"authorization", b"x-api-key")
_TRACE = (b"traceparent", b"tracestate")
# These describe the caller's own request, not the one that the inner app gets.
_NOT_INHERITED = re.compile(
    rb"host|content-.*|transfer-encoding|accept(-encoding)?|connection|upgrade|expect|te|sec-websocket-.*|x-request-id"
    rb"|trace(parent|state)"
)


class Auth(Enum):
    """What a route demands of a request before its handler runs."""

    VERIFIED = auto()
    """The caller's key has been accepted, by the gateway or by an engine."""
    BY_ENGINE = auto()
    """As VERIFIED, except that a key which only an engine can judge is left for the handler's own call to the engine.

    That saves a round trip. A handler that does anything else first has to call `UpstreamAuth.verify`.
    """
    METRICS_KEY = auto()
    """The key that `--metrics-key` sets. Only a gateway with no keys of any kind asks for none."""
    ADMIN_KEY = auto()
    """The key that `--admin-key` sets, or one of a tenant's `admin_keys`. Only the latter's caller has a `policy`."""
    PUBLIC = auto()
    """Nothing."""


def presented_keys(headers: HeaderMap) -> list[bytes]:
    scheme, _, token = (authorization := headers.get(b"authorization", b"")).partition(b" ")
    keys = (token.strip() if scheme.lower() == b"bearer" else authorization, headers.get(b"x-api-key", b""))
    return sorted({key for key in keys if key})


def _owners[T](keys: list[tuple[bytes, T]], digests: list[bytes]) -> set[T]:
    """Every key is compared, in constant time, so that how long this takes tells nothing about any of them."""
    return {owner for known, owner in keys for digest in digests if hmac.compare_digest(known, digest)}


class Authenticator:
    """Checks a request's key and origin, and names its tenant."""

    def __init__(
        self, settings: LiveSettings, upstream: UpstreamAuth, *, embedded: bool, tenant_of: TenantOf | None
    ) -> None:
        """`embedded` is middleware mode, in which the app around and inside the gateway does the authenticating."""
        self._upstream = upstream
        self._embedded = embedded
        self._tenant_of = tenant_of
        settings.subscribe(self._load_keys)

    def _load_keys(self, settings: Settings) -> None:
        self._settings = settings
        self._tenants = settings.tenants()
        self._keys = [(key_digest(key.encode()), name) for name, t in self._tenants.items() for key in t.keys]
        admins = [(key, name) for name, tenant in self._tenants.items() for key in tenant.admin_keys]
        self._admin_keys: list[tuple[bytes, str | None]] = [
            (key_digest(key.encode()), name) for key, name in [(settings.admin_key, None), *admins] if key
        ]
        self._origins = OriginPolicy(settings, has_keys=self._embedded or bool(self._keys))
        self._user_header = (settings.tenant_header or "").lower().encode()
        # An engine that gets a key of the gateway's never sees the caller's, and so cannot judge it.
        self._has_last_word = not self._embedded and (bool(self._keys) or all(e.api_key for e in settings.engines()))

    async def authenticate(self, auth: Auth, scope: Scope, headers: HeaderMap, request_id: str) -> Caller | None:
        """Raises unless the request meets `auth`. Returns the caller, if `auth` is of a kind that names one."""
        self._origins.check_host(scope, headers)
        if auth is Auth.PUBLIC:
            return None
        if auth is Auth.METRICS_KEY:
            self._check_metrics_key(headers)
            return None
        if auth is Auth.ADMIN_KEY:
            return self._admin(headers, request_id)
        return await self.caller(scope, headers, request_id, verify=auth is not Auth.BY_ENGINE)

    def _check_metrics_key(self, headers: HeaderMap) -> None:
        # The peer's address proves nothing: behind a proxy on the same machine, every peer is on loopback.
        if key := self._settings.metrics_key:
            if not any(hmac.compare_digest(key.encode(), given) for given in presented_keys(headers)):
                raise unauthorized("/metrics needs the key that --metrics-key sets.")
        elif self._keys:
            raise unauthorized("/metrics is closed. Start the gateway with --metrics-key KEY, and send that key.")

    def _admin(self, headers: HeaderMap, request_id: str) -> Caller:
        if not self._admin_keys:
            raise unauthorized(
                "/admin is closed. Start the gateway with --admin-key KEY, or give a tenant `admin_keys`, "
                "and send that key."
            )
        owners = _owners(self._admin_keys, [key_digest(key) for key in presented_keys(headers)])
        if len(owners) != 1:
            raise unauthorized("/admin needs an admin key. Send it as 'Authorization: Bearer KEY'.")
        caller = Caller(tenant_digest("admin"), request_id=request_id)
        if (name := owners.pop()) is not None:
            caller.name, caller.policy = name, self._tenants[name]
        return caller

    async def caller(self, scope: Scope, headers: HeaderMap, request_id: str, *, verify: bool) -> Caller:
        """Who a request is from. With `verify`, a key that only an engine can judge is checked there now."""
        caller = self._identify(scope, headers, request_id)
        # An app may know its tenants by a header that nothing has checked yet, so as middleware we always ask it.
        if verify or self._embedded:
            await self._upstream.verify(caller)
        return caller

    def _identify(self, scope: Scope, headers: HeaderMap, request_id: str) -> Caller:
        keys = presented_keys(headers)
        caller = Caller("", trace=[(name, headers[name]) for name in _TRACE if name in headers], request_id=request_id)
        caller.authenticated = self._has_last_word
        if self._keys:
            caller.key_digests = digests = [key_digest(key) for key in keys]
            caller.name = self._owner_of(digests)
            caller.policy = self._tenants[caller.name]
            user = self._signed_on_user(scope) if caller.policy.sign_on_proxy else ""
            caller.tenant = tenant_digest("name", caller.name, user)
            caller.user = user.encode("latin-1").decode(errors="replace")
        else:
            if self._admin_keys and not self._embedded and _owners(self._admin_keys, [*map(key_digest, keys)]):
                raise unauthorized("An admin key opens only /admin.")  # It must not go on to an engine.
            caller.credentials = [(name, headers[name]) for name in _CREDENTIALS if name in headers]
            # Both headers count, since the engine may have checked only one of them.
            caller.tenant = tenant_digest("key", *(key.decode("latin-1") for key in keys))
        if self._embedded:
            self._embed(caller, scope, keys)
        return caller

    def _embed(self, caller: Caller, scope: Scope, keys: list[bytes]) -> None:
        caller.scope = scope
        caller.credentials = [header for header in scope["headers"] if not _NOT_INHERITED.fullmatch(header[0])]
        if self._tenant_of:
            if not (tenant := self._tenant_of(scope)):
                raise unauthorized("The request is not from a known user.")
            if not isinstance(tenant, str | int | UUID):  # Another object's `str` may be an address that users share.
                raise TypeError("`tenant` must return a string")
            caller.tenant = tenant_digest("app", str(tenant))
        elif not self._keys:
            identity = sorted(header for header in scope["headers"] if header[0] in (*_CREDENTIALS, b"cookie"))
            if len(identity) > len(keys) or any(name == b"cookie" for name, _ in identity):
                caller.tenant = tenant_digest("key", *(value.decode("latin-1") for _, value in identity))

    def _owner_of(self, digests: list[bytes]) -> str:
        owners = _owners(self._keys, digests)
        if len(owners) != 1:
            raise unauthorized()
        return owners.pop()

    def _signed_on_user(self, scope: Scope) -> str:
        # A proxy that adds its header beside the user's own would otherwise let the user choose.
        users: list[bytes] = [value for name, value in scope["headers"] if name == self._user_header]
        if len(users) != 1 or not users[0].strip():
            raise unauthorized(f"This key must name its user in exactly one {self._settings.tenant_header} header.")
        return users[0].strip().decode("latin-1")

    def check_origin(self, origin: str, host: str) -> None:
        """Refuses a page of a foreign origin."""
        self._origins.check_origin(origin, host)
