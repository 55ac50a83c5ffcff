"""Who a request is from."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from msgspec import Struct

from proxy.settings import TenantSettings

Headers = Sequence[tuple[bytes, bytes]]


class Caller(Struct):
    tenant: str
    """What history is scoped by: always a digest, so that it can go into store keys."""
    name: str = ""
    """The tenant's name in the settings, if it has one. Limits and metrics go by this."""
    policy: TenantSettings | None = None
    credentials: Headers = ()
    """For engines that have no key of their own. Never stored."""
    authenticated: bool = True
    """False until an engine has accepted the credentials, where it is the engine that judges them."""
    trace: Headers = ()
    request_id: str = ""
    scope: Mapping[str, Any] | None = None
    """In middleware mode, the request that the inner app's requests are modelled on."""

    @property
    def default_priority(self) -> int:
        """What a request that names no priority must be given: an engine's default of 0 may be more than its due."""
        return max(self.policy.priority, 0) if self.policy else 0


def tenant_digest(*identity: str) -> str:
    return sha256(repr(identity).encode()).hexdigest()[:32]
