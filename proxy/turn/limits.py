"""The limits on work: how much may be in flight in this worker, and how many tokens a tenant may use."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from proxy.settings import LiveSettings
from proxy.store import quota
from proxy.store.backend import Backend, StoreError
from proxy.tasks import TaskPool
from proxy.turn.cancel_scope import CancelScope
from proxy.wire.caller import Caller
from proxy.wire.errors import LimitExceeded, ShuttingDown


class InFlight:
    """All the work that this worker has taken on. It bounds that work, and waits for it at shutdown."""

    def __init__(self, settings: LiveSettings) -> None:
        self.closed = False
        """No new work is taken, because the worker is shutting down."""
        self._settings = settings
        self._tenant_of: dict[CancelScope, str | None] = {}
        self._by_tenant: Counter[str | None] = Counter()

    def check_room(self, caller: Caller | None) -> None:
        """Raises unless there is room for one more. With no caller, only the worker's own limit counts."""
        settings = self._settings.current
        if self.closed:
            raise ShuttingDown
        if len(self._tenant_of) >= settings.max_turns:
            message = "This gateway has too many turns in flight."
            raise LimitExceeded("max_turns", message, retry_after=1, status=503, code="server_is_overloaded")
        if caller:
            own_limit = caller.policy.max_turns if caller.policy else None
            if self._by_tenant[_tenant(caller)] >= (most := own_limit or settings.max_tenant_turns):
                name = "tenant.max_turns" if own_limit else "max_tenant_turns"
                raise LimitExceeded(name, f"You have {most} turns in flight, the limit.", retry_after=1)

    def add(self, work: CancelScope, caller: Caller | None) -> None:
        tenant = self._tenant_of[work] = _tenant(caller) if caller else None
        self._by_tenant[tenant] += 1

    def discard(self, work: CancelScope) -> None:
        if work in self._tenant_of:
            tenant = self._tenant_of.pop(work)
            self._by_tenant[tenant] -= 1
            if not self._by_tenant[tenant]:
                del self._by_tenant[tenant]

    @contextmanager
    def reader(self) -> Iterator[CancelScope]:
        """Counts a client that follows a background turn's stream. It belongs to no tenant, and is not reported."""
        self.add(work := CancelScope(), None)
        try:
            yield work
        finally:
            self.discard(work)

    async def wait_until_empty(self, seconds: float) -> bool:
        """Returns whether all work has ended within that time."""
        loop = asyncio.get_running_loop()
        until = loop.time() + seconds
        while self._tenant_of and loop.time() < until:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        return not self._tenant_of

    def cancel_all(self) -> None:
        for work in self._tenant_of:
            work.cancel(ShuttingDown())


def _tenant(caller: Caller) -> str:
    """The name under which a caller's work is counted. A named tenant's sign-on users all share its limits."""
    return caller.name or caller.tenant


class TokenQuota:
    """Holds each tenant to its `tokens_per_minute`, across all replicas."""

    def __init__(self, backend: Backend, tasks: TaskPool) -> None:
        self._backend = backend
        self._tasks = tasks

    async def check(self, caller: Caller) -> None:
        if not (caller.policy and (per_minute := caller.policy.tokens_per_minute)):
            return
        # Unstored turns go on through a store outage, so a count that cannot be read refuses nobody.
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(1):
                wait = await quota.seconds_to_wait(self._backend, caller.name, per_minute)
            if wait:
                message = f"You have used your {per_minute} tokens per minute. Please try again in {wait}s."
                raise LimitExceeded("tenant.tokens_per_minute", message, retry_after=wait)

    async def charge(self, caller: Caller, tokens: int) -> None:
        """Adds to the tenant's count. A slow store is not waited for, and the write goes on without us."""
        if tokens and caller.policy and caller.policy.tokens_per_minute:
            await asyncio.wait([self._tasks.spawn(quota.spend(self._backend, caller.name, tokens))], timeout=0.25)
