"""The limits on how much work may be in flight in this worker."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from proxy.bounds.shared_limit import SharedLimit
from proxy.settings import LiveSettings
from proxy.turn.cancel_scope import CancelScope
from proxy.wire.caller import Caller
from proxy.wire.errors import LimitExceeded, ShuttingDown


class InFlight:
    """All the work that this worker has taken on. It bounds that work, and waits for it at shutdown."""

    def __init__(self, settings: LiveSettings) -> None:
        self.closed = False
        """No new work is taken, because the worker is shutting down."""
        self._settings = settings
        self._work: set[CancelScope] = set()
        """What a shutdown waits for: turns, queued ones too, and readers."""
        self._turns = SharedLimit(settings, lambda current: current.max_turns)
        self._unanswered: Counter[str] = Counter()
        """Each tenant's turns, without those that only have their last event to store and send."""
        # Readers have a limit of their own, or they could take the room of the queued turns that they wait for.
        self._readers = SharedLimit(settings, lambda current: current.max_turns)

    def check_open(self) -> None:
        if self.closed:
            raise ShuttingDown

    def track(self, work: CancelScope) -> None:
        self._work.add(work)

    def untrack(self, work: CancelScope) -> None:
        self._work.discard(work)

    def check_room(self, caller: Caller) -> None:
        """Raises unless this worker has room for one more of the caller's turns."""
        own_limit = caller.policy.max_turns if caller.policy else None
        _check_share(self._turns, caller, "turns in flight")
        if self._unanswered[caller.account] >= (most := own_limit or self._settings.current.max_tenant_turns):
            raise too_many_turns(most, "tenant.max_turns" if own_limit else "max_tenant_turns")

    def add_turn(self, caller: Caller) -> None:
        """Counts a turn, or raises. It has to be followed by `note_answered`, and then by `remove_turn`."""
        self.check_room(caller)
        self._turns.add(caller.account)
        self._unanswered[caller.account] += 1

    def note_answered(self, caller: Caller) -> None:
        self._unanswered[caller.account] -= 1
        if not self._unanswered[caller.account]:
            del self._unanswered[caller.account]

    def remove_turn(self, caller: Caller) -> None:
        self._turns.add(caller.account, -1)

    @contextmanager
    def reader(self, caller: Caller | None) -> Iterator[CancelScope]:
        """Holds a place for a client that follows a background turn's stream, or raises.

        Give no caller for the request that made the turn. The turn's place in the queue stands for that reader, and a
        refusal would have its retry run the turn twice.
        """
        if caller:
            self.check_open()
            _check_share(self._readers, caller, "readers of background streams")
            if self._readers.held_by(caller.account) >= (most := self._settings.current.max_tenant_turns):
                message = f"You have {most} readers of background streams, the limit."
                raise LimitExceeded("max_tenant_turns", message, retry_after=1)
            self._readers.add(caller.account)
        self.track(work := CancelScope())
        try:
            yield work
        finally:
            self.untrack(work)
            if caller:
                self._readers.add(caller.account, -1)

    async def wait_until_empty(self, seconds: float) -> bool:
        """Returns whether all work has ended within that time."""
        loop = asyncio.get_running_loop()
        until = loop.time() + seconds
        while self._work and loop.time() < until:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        return not self._work

    def cancel_all(self) -> None:
        for work in self._work:
            work.cancel(ShuttingDown())


def too_many_turns(most: int, limit: str = "tenant.max_turns") -> LimitExceeded:
    return LimitExceeded(limit, f"You have {most} turns in flight, the limit.", retry_after=1)


def _check_share(limit: SharedLimit, caller: Caller, things: str) -> None:
    if limit.has_room(caller.account):
        return
    if limit.is_full():
        message = f"This gateway has too many {things}."
        raise LimitExceeded("max_turns", message, retry_after=1, status=503, code="server_is_overloaded")
    raise LimitExceeded("max_turns", f"You have your share of this gateway's {things}.", retry_after=1)
