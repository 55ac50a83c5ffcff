"""Holds each tenant to its `tokens_per_minute`, across all replicas."""

import asyncio
import time
from collections import OrderedDict, defaultdict
from contextlib import suppress

from proxy.store import quota
from proxy.store.backend import Backend, StoreError
from proxy.store.quota import Hold, Holds
from proxy.tasks import TaskPool
from proxy.wire.caller import Caller
from proxy.wire.errors import LimitExceeded

_READ_SECONDS = 1
_UNKNOWN_TURN = 4096
"""What a queued turn is expected to use while none of its tenant's has ended in this worker."""
_MEAN_WEIGHT = 0.25


class _Spending:
    """What this worker has seen of one tenant's turns."""

    def __init__(self) -> None:
        self.mean: float | None = None
        """A moving average of their tokens."""
        self.started: OrderedDict[object, float] = OrderedDict()
        """When each running one started."""

    def expected(self) -> float:
        """What the running turns that started within the last minute are likely to use."""
        started, long_ago = self.started, time.monotonic() - quota.WINDOW_SECONDS
        while started and next(iter(started.values())) < long_ago:
            started.popitem(last=False)
        return len(started) * (self.mean or 0)


class TokenQuota:
    """Decides whether a tenant's tokens leave room for more work, and charges them.

    A turn's tokens are known only when it ends, so running turns count by an estimate. Otherwise any number could start
    on the same unspent allowance.
    """

    def __init__(self, backend: Backend, tasks: TaskPool) -> None:
        self._backend = backend
        self._tasks = tasks
        self._spending: defaultdict[str, _Spending] = defaultdict(_Spending)

    async def check(self, caller: Caller) -> None:
        """Raises a 429 if the tenant has used its allowance, or if its running turns alone are about to.

        The two are not added up, since that would refuse a tenant whose turns are long at half its allowance.
        """
        if not (per_minute := caller.tokens_per_minute):
            return
        # Unstored turns go on through a store outage, so a count that cannot be read refuses nobody.
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_READ_SECONDS):
                wait = await quota.seconds_to_wait(self._backend, caller.name, per_minute)
            if wait:
                message = f"You have used your {per_minute} tokens per minute. Please try again in {wait}s."
                raise LimitExceeded("tenant.tokens_per_minute", message, retry_after=wait)
        if self._spending[caller.name].expected() >= per_minute:
            message = f"Your turns in flight are likely to use your {per_minute} tokens per minute."
            raise LimitExceeded("tenant.tokens_per_minute", message, retry_after=1)

    def note_start(self, caller: Caller, turn: object) -> None:
        if caller.tokens_per_minute:
            self._spending[caller.name].started[turn] = time.monotonic()

    async def room_for_queued(self, caller: Caller) -> Holds | None:
        """The tenant's holds, if they and its charges leave some of its allowance. Queued work can wait for that."""
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_READ_SECONDS):
                # In this order, a turn that ends in between counts twice and not never.
                holds = await quota.read_holds(self._backend, caller.name)
                left = caller.tokens_per_minute - holds.tokens
                if left > 0 and not await quota.seconds_to_wait(self._backend, caller.name, left):
                    return holds
        return None

    async def hold(self, caller: Caller, least: int, seen: Holds) -> Hold | None:
        """Sets aside what a queued turn is likely to use. Returns None if the room in `seen` may be gone."""
        tokens = max(least, int(self._spending[caller.name].mean or _UNKNOWN_TURN))
        with suppress(StoreError):
            return await quota.add_hold(self._backend, caller.name, tokens, seen)
        return None

    def charge(self, caller: Caller, turn: object, tokens: int, hold: Hold | None) -> asyncio.Task[None] | None:
        """Starts to add a turn's tokens to the tenant's count. Returns the write, if there is one."""
        if not (per_minute := caller.tokens_per_minute):
            return None
        spending = self._spending[caller.name]
        spending.started.pop(turn, None)
        if tokens:
            sample = min(tokens, per_minute)  # So that one huge turn is soon forgotten.
            spending.mean = (spending.mean or sample) * (1 - _MEAN_WEIGHT) + sample * _MEAN_WEIGHT
        return self._tasks.spawn(quota.spend(self._backend, caller.name, tokens, hold)) if tokens or hold else None
