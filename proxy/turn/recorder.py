"""Stores a turn, so that what the store has in the end is what the client was told."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from proxy.store.backend import StoreError
from proxy.store.conversations import Conversation
from proxy.store.doubt import retract, until_certain, until_stored
from proxy.store.jobs import OUTAGE_SECONDS
from proxy.store.records import ItemsRecord
from proxy.store.turns import DELETED, Address, status_of
from proxy.turn.approvals import erase_results
from proxy.turn.plan import TurnPlan
from proxy.turn.resources import TurnResources
from proxy.turn.stream import TurnResult
from proxy.wire.codec import Json
from proxy.wire.errors import ApiError, Cancelled
from proxy.wire.ids import new_locator


class Recorder:
    """The writes of one turn."""

    def __init__(self, resources: TurnResources, plan: TurnPlan) -> None:
        self._resources = resources
        self._store = resources.store
        self._plan = plan

    async def write(self, result: TurnResult, is_wanted: Callable[[], bool]) -> None:
        """Stores the Response, in one transaction with what it adds to its conversation."""
        await until_certain(partial(self._write, result), is_wanted)

    async def _write(self, result: TurnResult) -> None:
        plan = self._plan
        if conversation := result.conversation:
            await self._store.conversations.add_turn(conversation, result.record)
        elif await self._store.turns.add(result.record):
            self._resources.loader.remember(plan.history, plan.input, result.record)

    async def write_failure(self, result: TurnResult, *, with_response: bool) -> asyncio.Task[None] | None:
        """Stores what there is of a failed turn. If the store is away, returns the task that adds its calls later."""
        conversation, calls = result.conversation, result.record.joins
        try:
            if with_response:
                await self._write(result)
            elif conversation and calls:
                await self._store.conversations.add_items(conversation, self._plan.address, self._plan.owner, calls)
        except StoreError:
            if conversation and calls:
                return self._resources.tasks.spawn(self._add_calls_later(conversation, self._plan.address, calls))
        except ApiError:
            if with_response and conversation:  # It is gone, or takes no more.
                await self.write_failure(result._replace(conversation=None), with_response=True)
        return None

    async def follow_up_approved(self, result: TurnResult, output: list[Json]) -> None:
        """Does for approved calls what a DELETE or a background turn's cancel could not, if it came while they ran."""
        address = self._plan.address
        with suppress(StoreError):
            (row,) = await self._store.backend.read([(address.partition, address.response)])
            if row and status_of(row) == DELETED:
                await erase_results(self._resources, address.tenant, output)
            elif self._plan.options.background and isinstance(result.error, Cancelled):
                await self.write_failure(result, with_response=False)

    def take_back(self, failure: TurnResult) -> asyncio.Task[None]:
        """Retracts a turn that may have been stored as answered, and leaves what ran in its conversation."""

        async def work() -> None:
            address = self._plan.address
            await retract(self._store, address, self._plan.history.conversation)
            if failure.conversation and (calls := failure.record.joins):
                await self._add_calls_later(failure.conversation, Address(address.partition, new_locator().turn), calls)

        return self._resources.tasks.spawn(work())

    async def _add_calls_later(self, conversation: Conversation, address: Address, calls: ItemsRecord) -> None:
        with suppress(ApiError):
            await until_stored(
                partial(self._store.conversations.add_items, conversation, address, self._plan.owner, calls),
                OUTAGE_SECONDS,
            )
