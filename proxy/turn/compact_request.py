"""Compacts a history on request, for `/v1/responses/compact`."""

from msgspec.structs import replace

from proxy.bounds.footprint import parsed_size
from proxy.bounds.memory import reserve
from proxy.history.lasting import SYSTEM_ROLES, brief
from proxy.history.listing import as_listed
from proxy.translation.entries import CompactionTrigger
from proxy.turn.admission import Ticket
from proxy.turn.plan import TurnPlan
from proxy.turn.resources import TurnResources
from proxy.turn.turn import Turn
from proxy.wire.codec import Json, decode, split_array
from proxy.wire.items import fill_type

_CONFIGURING_TYPES = ("additional_tools", "configuration_update")


async def compact_history(resources: TurnResources, plan: TurnPlan, ticket: Ticket) -> Json:
    """Runs the plan as a turn whose input ends in a compaction trigger, and returns the `response.compaction`."""
    triggered = replace(plan.input, transcript=plan.input.transcript.extend([CompactionTrigger()]))
    response = await Turn(resources, replace(plan, input=triggered), ticket).run()
    return {
        "id": response["id"],
        "object": "response.compaction",
        "created_at": response["created_at"],
        "output": [*await _items_still_in_force(resources, plan), *decode(response["output"])],
        "usage": response["usage"],
    }


async def _items_still_in_force(resources: TurnResources, plan: TurnPlan) -> list[Json]:
    """The output replaces the whole history, so it repeats the system messages and the items that configure it."""
    kept = []
    stored = await resources.loader.lasting_items(plan.caller.tenant, plan.history)
    for raw in (*stored, *split_array(plan.input.items)):
        if (about := brief(raw)).type in _CONFIGURING_TYPES or about.role in SYSTEM_ROLES:
            await reserve(parsed_size(bytes(raw)))
            kept.append(item := decode(raw))
            fill_type(item)
    return [as_listed(item, plan.address.locator.id("msg", f"s{index}")) for index, item in enumerate(kept)]
