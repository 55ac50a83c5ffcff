"""Where an engine's routes are, and in which headers it takes a key."""

from copy import copy

import httpx

from proxy.settings.engine import is_api_root
from proxy.wire.caller import Headers


class Address:
    """Turns a route, as vLLM names it, into this engine's URL for it."""

    def __init__(self, url: str, ip: str = "") -> None:
        """`ip` is one of several addresses that the URL's host name resolves to."""
        given = httpx.URL(url.removeprefix("dns+"))
        self.host_header = (b"host", given.netloc)
        self.tls_name = given.host if ip and given.scheme == "https" else None
        self.query = given.query
        base = str(given.copy_with(host=ip or given.host, query=None)).rstrip("/")
        self.name = base.removesuffix("/chat/completions").removesuffix("/v1")
        """The URL for logs and metrics. It has no query, since that may hold a secret."""
        self._is_api_root = is_api_root(given.path)
        """Whether `/chat/completions` is right beneath it, with no `/v1` between."""
        self._is_guess = given.path != "/" and not given.path.endswith("/v1")
        self._is_azure = "api-version" in given.params or given.host.endswith((".azure.com", ".azure-api.net"))
        self._urls: dict[str, httpx.URL] = {}

    def url(self, route: str, query: bytes = b"") -> httpx.URL:
        if route not in self._urls:
            path = route.removeprefix("/v1") if self._is_api_root else route
            self._urls[route] = httpx.URL(self.name + path, query=self.query or None)
        if query:
            return self._urls[route].copy_with(query=b"&".join(filter(None, (query, self.query))))
        return self._urls[route]

    def other_reading(self) -> "Address | None":
        """The address with `/v1` added or taken away, if the URL left that open."""
        if not self._is_guess:
            return None
        other = copy(self)
        other._is_api_root, other._urls = not self._is_api_root, {}
        return other

    def key_headers(self, key: bytes) -> Headers:
        bearer = (b"authorization", b"Bearer " + key)
        # Azure takes a key in a header of its own, and only a signed token as a bearer's.
        return [bearer, (b"api-key", key)] if self._is_azure and not key.startswith(b"eyJ") else [bearer]

    def forwarded(self, credentials: Headers) -> Headers:
        """A caller's credentials, with its key also where this engine looks. vLLM does not look in `x-api-key`."""
        given = dict(credentials)
        scheme, _, token = given.get(b"authorization", b"").partition(b" ")
        key = token if scheme.lower() == b"bearer" else given.get(b"x-api-key")
        return [*credentials, *(h for h in self.key_headers(key) if h[0] not in given)] if key else credentials
