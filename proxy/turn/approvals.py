"""Runs the call that a client has approved once, however often the approval is sent, and wherever."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from hashlib import sha256

from msgspec import Struct

from proxy.bounds.holding import Holding
from proxy.store.backend import Row, StoreError
from proxy.store.doubt import PATIENCE_SECONDS
from proxy.store.item_rows import RowItems
from proxy.store.once import ClaimRow, OtherClaim, OwnClaim
from proxy.store.reading import Walk, read_row
from proxy.store.turns import Address
from proxy.tools.base import Approval, CallItem
from proxy.translation.output import OutputBuilder
from proxy.turn.plan import TurnPlan
from proxy.turn.resources import TurnResources
from proxy.wire.codec import Json, decode
from proxy.wire.errors import invalid, quoted

_NOT_KEPT = "This call was approved before, and the tool ran then. Its result was not kept."
_UNKNOWN = "This call was approved before, and was cut off. Its outcome is unknown: it may or may not have run."


class _Outcome(Struct, omit_defaults=True):
    """What is recorded of a call."""

    known: bool = False
    result: Json | None = None
    """None if the turn that made the call was not to be stored, or has been deleted."""


def _place(tenant: str, approval_id: str) -> ClaimRow:
    digest = sha256(approval_id.encode()).hexdigest()
    return ClaimRow(f"{tenant}.{digest[:16]}", f"a{digest[16:48]}")


class ApprovedCall:
    """A `ToolExecution` that makes its call only under a claim, and otherwise shows the claimant's result."""

    _item: CallItem

    def __init__(self, resources: TurnResources, plan: TurnPlan, approval: Approval) -> None:
        self.running: asyncio.Task[None] | None = None
        """The call itself, which goes on if the turn is cancelled."""
        self.has_result = False
        self._resources = resources
        self._plan = plan
        self._approval = approval
        self._place = _place(plan.caller.tenant, approval.id)
        self._held: OwnClaim | OtherClaim | None = None
        self._closed = False

    async def look_up(self) -> bool:
        """Finds what an earlier request did, if this one may not make the call. Returns whether to show the call."""
        approval, once = self._approval, self._resources.once
        if approval.call is None:
            (record,) = await once.read([self._place])
            while record and not (ended := await once.wait(self._place, record)):
                (record,) = await once.read([self._place])
            self._held = record and ended
            return record is not None
        if approval.asked_at and time.time() > approval.asked_at + self._plan.settings.retention:
            # Had it been run, the record of that might have expired.
            (self._held,) = await once.read([self._place])
            if self._held is None:
                message = f"The approval request {quoted(approval.id)} has expired. Have the model ask again."
                raise invalid("input", message, "approval_expired")
        return True

    async def claim(self) -> None:
        if self._held is None:
            self._held = await self._resources.once.claim(self._place, _Outcome(), self._plan.settings.retention)

    def open(self, output: OutputBuilder) -> None:
        self._item = self._approval.open(output)

    async def run(self) -> None:
        while isinstance(self._held, OtherClaim):
            if self._approval.call is None:
                return self._show(self._held.note(_Outcome))
            if record := await self._resources.once.wait(self._place, self._held):
                return self._show(record.note(_Outcome))
            self._held = None
            await self.claim()
        assert self._held is not None
        self.running = self._resources.tasks.spawn(self._call(self._held))
        return await asyncio.shield(self.running)

    async def _call(self, claim: OwnClaim) -> None:
        assert self._approval.call is not None
        claim.outcome = _Outcome()
        try:
            result = await self._approval.call()
        except Exception:
            claim.end()
            raise
        claim.outcome = _Outcome(known=True, result=result if self._plan.options.store else None)
        recording = claim.end()
        self._show(_Outcome(known=True, result=result))
        await asyncio.wait([recording], timeout=PATIENCE_SECONDS)
        if not recording.done():
            raise StoreError("a tool's result could not be recorded")

    def _show(self, outcome: _Outcome) -> None:
        self.has_result = True
        if outcome.result is not None:
            self._item.set_result(outcome.result)
        else:
            self._item.set_notice(_NOT_KEPT if outcome.known else _UNKNOWN, is_error=not outcome.known)

    def close(self) -> None:
        if self.has_result and not self._closed:
            self._closed = True
            self._item.close()

    def release(self) -> None:
        """Gives up the claim, unless the call has been started."""
        if isinstance(self._held, OwnClaim) and not self.running:
            self._held.end()


class ApprovedCalls:
    """The calls that one turn's input approves, and those that it denies too late."""

    def __init__(self, resources: TurnResources, plan: TurnPlan) -> None:
        self._resources = resources
        self._plan = plan
        self._calls: list[ApprovedCall] = []

    @property
    def any_ran(self) -> bool:
        """Whether a call was made, by this turn or by one whose result it shows."""
        return any(call.running or call.has_result for call in self._calls)

    async def open(self, approvals: Sequence[Approval], output: OutputBuilder) -> list[ApprovedCall]:
        """Claims the calls and opens their items. If any claim fails, no item is opened and no call is made."""
        for approval in approvals:
            if await (call := ApprovedCall(self._resources, self._plan, approval)).look_up():
                self._calls.append(call)
        for call in self._calls:
            await call.claim()
        for call in self._calls:
            call.open(output)
        return self._calls.copy()

    def release(self) -> None:
        """Leaves the calls that have not been started to a later request."""
        for call in self._calls:
            call.release()

    async def finish(self) -> None:
        """Waits for the calls that are running."""
        if running := [call.running for call in self._calls if call.running]:
            await asyncio.wait(running)

    def close(self) -> None:
        """Closes the items of the calls that have their result."""
        for call in self._calls:
            call.close()


async def erase_results(resources: TurnResources, tenant: str, items: Iterable[Json | None]) -> None:
    """Erases the recorded results of the approvals that these items are about. That each was run stays on record."""
    if names := {name for item in items if item and (name := resources.registry.approval_of(item))}:
        await resources.once.overwrite([_place(tenant, name) for name in names], _Outcome(known=True))


async def erase_results_in(resources: TurnResources, partition: str, key: str, *, ancestors: bool) -> None:
    """As `erase_results`, for the items in a stored row, and if asked in those before it."""
    tenant = Address.of_row(partition, key).tenant

    async def erase_in(row: Row) -> None:
        with Holding() as held:
            stored = map(bytes, (await RowItems.read(row, held)).items)
            await erase_results(resources, tenant, map(decode, filter(resources.registry.may_hold_approvals, stored)))

    if ancestors:
        with Walk(resources.store.backend, partition, key) as walk:
            async for _, row in walk:
                await erase_in(row)
    else:
        with Holding() as held:
            if only := await read_row(resources.store.backend, partition, key, held):
                await erase_in(only)
