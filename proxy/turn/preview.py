"""Rebuilds the prompt of a turn that has run, with the code that built it then."""

from proxy.engines.chat_request import ChatRequest
from proxy.tools.registry import ToolRegistry
from proxy.translation.hosted_items import ItemRole
from proxy.turn.compaction import summary_request
from proxy.turn.plan import TurnPlan
from proxy.turn.prompt import PromptBuilder
from proxy.turn.resources import TurnResources
from proxy.turn.tool_loop import show_to_model
from proxy.wire.codec import Json


async def last_request(resources: TurnResources, plan: TurnPlan, output: list[Json]) -> ChatRequest:
    """The chat request of the last round of the turn that had this plan and this output. Nothing is sent."""
    prompt = PromptBuilder(plan)
    if prompt.transcript.wants_compaction:
        return summary_request(prompt, list(prompt.transcript.entries()))
    await show_to_model(resources, prompt, output[: _last_round_start(resources.registry, output)])
    tools = resources.registry.create(plan.tools.hosted, plan.settings)
    prompt.add_hosted_functions([function for tool in tools for function in tool.functions(prompt.transcript)])
    return prompt.first_request()


def _last_round_start(registry: ToolRegistry, output: list[Json]) -> int:
    """The index of the last round's first item. The gateway compacted, listed or ran what comes just before it."""
    start, previous = 0, None
    for index, item in enumerate(output):
        role = registry.role_of(item)
        if role is ItemRole.SETUP or item["type"] == "compaction":
            start = index + 1
        elif role is None and previous is ItemRole.CALL:
            start = index
        previous = role
    return start
