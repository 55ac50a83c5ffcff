"""Ends a background turn from its log alone, whether or not the replica that ran it is alive."""

from contextlib import suppress
from typing import NamedTuple

from msgspec import Raw

from proxy.store.jobs import Claim, ClaimLost, Jobs
from proxy.store.turns import Address, NewTurn, StoredTurn
from proxy.translation.events import EventBuffer
from proxy.turn.joining import join_what_ran
from proxy.turn.resources import TurnResources
from proxy.wire.codec import encode
from proxy.wire.errors import ApiError
from proxy.wire.events import Event
from proxy.wire.response import failed
from proxy.wire.sse import EventChunk


class TakenTurn(NamedTuple):
    """An unfinished turn that this worker has taken from its owner, with the events that the owner had logged."""

    claim: Claim
    stored: StoredTurn
    events: list[Event]

    @property
    def next_sequence(self) -> int:
        return self.events[-1].sequence_number + 1 if self.events else 0


async def take_over(jobs: Jobs, address: Address) -> TakenTurn | None:
    """Shuts the turn's owner out. Returns None if the turn is over already."""
    if taken := await jobs.take_over(address):
        return TakenTurn(*taken, await jobs.logged_events(taken[0]))
    return None


async def end_turn(resources: TurnResources, address: Address, reason: ApiError) -> None:
    """Ends a turn as cancelled or failed, on whichever replica it runs."""
    if taken := await take_over(resources.store.jobs, address):
        await end_from_log(resources, taken, reason)


async def end_from_log(resources: TurnResources, taken: TakenTurn, reason: ApiError) -> None:
    """Stores the output that the log holds, and closes the log with a terminal event."""
    address, stored, jobs = taken.claim.address, taken.stored, resources.store.jobs
    events = EventBuffer(next_sequence=taken.next_sequence)
    output = resources.new_output(address, events)
    if len(taken.events) == taken.next_sequence:  # Nothing can be rebuilt from a log that has lost its start.
        output.restore(taken.events)
    output.abandon()
    response = failed(stored.response, reason) | {"output": Raw(encode(output.items))}
    events.emit_end(response, reason)
    record = NewTurn(address, taken.claim.owner, response, stored.input, stored.row.parent)
    record, conversation = await join_what_ran(resources, record, output.items, reason)
    with suppress(ClaimLost):
        await jobs.finish(taken.claim, record, EventChunk.of(events.take()), conversation)
        await jobs.release(address)
