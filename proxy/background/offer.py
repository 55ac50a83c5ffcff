"""A waiting turn's place in the store's queue, from which any worker may take it."""

import asyncio
from contextlib import suppress

from proxy.store.backend import StoreError
from proxy.store.jobs import Claim
from proxy.store.store import Store
from proxy.wire.errors import ShuttingDown

_CANCEL_SECONDS = 0.25
"""A cancel takes the turn first, and stores it as cancelled a moment later. Only the turn's report needs to know."""


class Offer:
    """While it is open, the turn's own worker must win its lease back before it starts or ends the turn."""

    def __init__(self, store: Store, claim: Claim) -> None:
        self.is_open = False
        self._store = store
        self._claim = claim

    async def open(self) -> None:
        self.is_open = True
        with suppress(StoreError):  # Then it waits here alone.
            await self._store.jobs.offer(self._claim.address)

    async def close(self) -> bool:
        """Returns False if the store cannot say whose the turn is, and raises if it is another worker's."""
        if self.is_open:
            try:
                is_ours = await self._store.jobs.withdraw(self._claim)
            except StoreError:
                return False
            if not is_ours:
                raise ShuttingDown  # As at a shutdown, the turn ends here and starts elsewhere.
            self.is_open = False
        return True

    async def was_taken(self) -> bool:
        """Whether a turn that has been stopped here is another worker's to end. A cancelled one is nobody's."""
        if not self.is_open:
            return False
        with suppress(StoreError):
            if await self._store.jobs.withdraw(self._claim):
                self.is_open = False
                return False
            await asyncio.sleep(_CANCEL_SECONDS)
            turn = await self._store.turns.get(self._claim.address)
            return turn is not None and turn.response["status"] != "cancelled"
        return True
