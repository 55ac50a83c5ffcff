"""Which web pages may reach the gateway. Any page that a user visits can send requests to that user's machine."""

import re
from collections.abc import Mapping

from starlette.types import Scope

from proxy.settings import Settings, is_loopback
from proxy.wire.errors import ApiError, quoted

_ADDRESS_OR_LOCALHOST = re.compile(r"\[.*|[0-9.]*|(.*\.)?localhost")
_PRIVATE_SUFFIXES = (".internal", ".local", ".localdomain", ".home.arpa", ".svc")
_PROXY_HEADERS = (b"x-forwarded-for", b"x-forwarded-proto", b"x-forwarded-host", b"x-real-ip", b"forwarded", b"via")


class OriginPolicy:
    """Refuses a page of a foreign origin, and one that has pointed its own host name at the gateway (DNS rebinding)."""

    def __init__(self, settings: Settings, *, has_keys: bool) -> None:
        """With keys, rebinding gains a page nothing, since it cannot guess one."""
        self._origins = settings.allow_origin
        self._takes_any_host = has_keys or "*" in self._origins
        self._own_names = {settings.host.lower(), *(_name(origin.partition("://")[2]) for origin in self._origins)}

    def check_origin(self, origin: str, host: str) -> None:
        """Refuses an `Origin` that is neither allowed nor the gateway's own."""
        origin, host = origin.lower(), host.lower()
        is_own = host and origin.partition("://")[2] == host and self._is_trusted(_name(host))
        if not (is_own or origin in self._origins or "*" in self._origins):
            raise ApiError(
                403, "origin_not_allowed", "Pages of this origin may not call the gateway; see --allow-origin."
            )

    def check_host(self, scope: Scope, headers: Mapping[bytes, bytes]) -> None:
        """Refuses what may be a rebound page's request. Its GET has no `Origin`, only the page's name as `Host`."""
        name = _name(headers.get(b"host", b"").decode("latin-1").lower())
        if not self._is_trusted(name) and (_is_from_plain_http_page(headers) or _is_misdirected(name, scope, headers)):
            message = (
                f"This gateway has no keys, so it does not answer this client under the name {quoted(name)}. "
                "Use its address, or start it with --api-key or with --allow-origin for that name."
            )
            raise ApiError(403, "host_not_allowed", message)

    def _is_trusted(self, name: str) -> bool:
        return self._takes_any_host or name in self._own_names or bool(_ADDRESS_OR_LOCALHOST.fullmatch(name))


def _name(host: str) -> str:
    """A host without its port or its final dot."""
    return (host.partition("]")[0] if host.startswith("[") else host.partition(":")[0]).removesuffix(".")


def _is_from_plain_http_page(headers: Mapping[bytes, bytes]) -> bool:
    """Whether a browser sent it, and no certificate vouches for the name.

    A page can change User-Agent and Accept-Language, but it cannot remove the latter or add a Sec-Fetch header.
    Browsers add those for HTTPS alone. Node.js sends Accept-Language too, but always with Sec-Fetch-Mode.
    """
    if b"sec-fetch-site" in headers:
        return headers.get(b"x-forwarded-proto") != b"https"
    if headers.get(b"user-agent", b"").startswith(b"Mozilla/"):
        return True
    return b"accept-language" in headers and b"sec-fetch-mode" not in headers


def _is_misdirected(name: str, scope: Scope, headers: Mapping[bytes, bytes]) -> bool:
    """Whether a public name has led straight to loopback, as no client's should, browser or not."""
    is_public = "." in name and not name.endswith(_PRIVATE_SUFFIXES)
    address, _ = scope.get("server") or ("", None)
    return is_public and is_loopback(address) and not any(header in headers for header in _PROXY_HEADERS)
