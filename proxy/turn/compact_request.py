"""Compacts a history on request, for `/v1/responses/compact`."""

from msgspec.structs import replace

from proxy.history.listing import as_listed
from proxy.history.listing_cache import ListingCache
from proxy.translation.entries import CompactionTrigger
from proxy.turn.admission import Ticket
from proxy.turn.plan import TurnPlan
from proxy.turn.resources import TurnResources
from proxy.turn.turn import Turn
from proxy.wire.codec import Json, decode
from proxy.wire.items import fill_type

_CONFIGURING_TYPES = ("additional_tools", "configuration_update")


async def compact_history(resources: TurnResources, listings: ListingCache, plan: TurnPlan, ticket: Ticket) -> Json:
    """Runs the plan as a turn whose input ends in a compaction trigger, and returns the `response.compaction`."""
    triggered = replace(plan.input, transcript=plan.input.transcript.extend([CompactionTrigger()]))
    response = await Turn(resources, replace(plan, input=triggered), ticket).run()
    return {
        "id": response["id"],
        "object": "response.compaction",
        "created_at": response["created_at"],
        "output": [*await _items_still_in_force(listings, plan), *decode(response["output"])],
        "usage": response["usage"],
    }


async def _items_still_in_force(listings: ListingCache, plan: TurnPlan) -> list[Json]:
    """The output replaces the whole history, so it repeats the system messages and the items that configure it."""
    items, history = decode(plan.input.items), plan.history
    if history.partition and (listing := await listings.up_to(history.partition, history.key)):
        items[:0] = [listed.item for listed in listing.entries]
    kept = [
        item for item in items if fill_type(item) in _CONFIGURING_TYPES or item.get("role") in ("system", "developer")
    ]
    return [as_listed(item, plan.address.locator.id("msg", f"s{index}")) for index, item in enumerate(kept)]
