"""Who a request is from."""

from base64 import urlsafe_b64encode
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from msgspec import Struct

from proxy.settings import TenantSettings
from proxy.wire.rate_limits import Allowance

type Headers = Sequence[tuple[bytes, bytes]]

_LONGEST_NAME = 256


class Caller(Struct):
    """The sender of a request: its tenant, its limits, and what is passed on to an engine for it."""

    tenant: str
    """The id that scopes its history. It is always a digest, so that it can go into store keys."""
    name: str = ""
    """The tenant's name in the settings, if it has one. Limits and metrics go by this."""
    policy: TenantSettings | None = None
    credentials: Headers = ()
    """The headers that go to an engine which has no key in the settings. They are never stored."""
    authenticated: bool = True
    """False while the credentials are ones that only an engine can check, and none has yet."""
    trace: Headers = ()
    request_id: str = ""
    scope: Mapping[str, Any] | None = None
    """In middleware mode, the request that the inner app's requests are modelled on."""
    key_digests: Sequence[bytes] = ()
    """Of the keys that it presented, so that queued work can be checked again. They are never stored whole."""
    user: str = ""
    """The person that a sign-on proxy has named."""
    allowances: Sequence[Allowance] = ()
    """How its budgets stand, for the headers of its reply."""

    def user_of(self, safety_identifier: object, user: object) -> str:
        """The person behind a request with these two fields, or nothing."""
        return self.user or next((name for name in (safety_identifier, user) if name and isinstance(name, str)), "")

    @property
    def account(self) -> str:
        """The name under which its work counts towards limits. A named tenant's sign-on users all share one."""
        return self.name or self.tenant

    @property
    def has_token_limit(self) -> bool:
        """Whether its team or any of that team's users has one. Only then is unreported work estimated."""
        return self.policy is not None and self.policy.has_token_limit

    @property
    def default_priority(self) -> int:
        """The priority of a request that names none. An engine's own default of 0 may be above the tenant's."""
        return max(self.policy.priority, 0) if self.policy else 0


def key_digest(key: bytes) -> bytes:
    return sha256(key).digest()


def tenant_digest(*identity: str) -> str:
    """A tenant's id in the store, made from whatever identifies it."""
    return sha256(repr(identity).encode()).hexdigest()[:32]


def short_name(name: str) -> str:
    """A name that a caller chose, cut to a length that can be kept. Names that differ still do."""
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 15]}...{_digest(name)}"


def name_digest(name: str) -> str:
    """Twelve characters that stand for a name in store keys. Its `short_name` has the same."""
    return _digest(short_name(name))


def _digest(text: str) -> str:
    return urlsafe_b64encode(sha256(text.encode(errors="surrogatepass")).digest()[:9]).decode()
