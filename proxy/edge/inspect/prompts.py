"""The chat request that a stored turn became. The turn is planned again, and its prompt built without being sent."""

from contextlib import suppress
from itertools import takewhile

from proxy.bounds.footprint import parsed_size
from proxy.bounds.memory import reserve
from proxy.edge.gateway import Gateway
from proxy.engines import quirks
from proxy.engines.chat_request import ChatRequest
from proxy.engines.router import ModelRoute
from proxy.history.input import TurnInput
from proxy.history.loaded import NO_HISTORY
from proxy.history.transcribing import is_in_conversation
from proxy.store.reading import Walk
from proxy.store.turns import DELETED, Address, StoredTurn, status_of
from proxy.translation.entries import SetAside
from proxy.turn.plan import TurnPlan
from proxy.turn.preview import last_request
from proxy.wire.caller import Caller
from proxy.wire.codec import Json, decode, encode, split_object
from proxy.wire.errors import ApiError
from proxy.wire.request import parse_request

_ECHOED = ("model", "instructions", "tools", "tool_choice", "text", "reasoning", "max_tool_calls")
# A Response echoes defaults for the sampling fields, so it cannot tell which of those the engine was sent.
_KNOWN_FIELDS = ("model", "tool_choice", "response_format", "reasoning_effort")


async def prompt_view(gateway: Gateway, caller: Caller, address: Address) -> Json | None:
    """A turn's chat request, and how it compares with that of the turn before. None if the turn is not there."""
    if (turn := await gateway.store.turns.get(address, with_input=True)) is None:
        return None
    plan = await _plan_of(gateway, caller, address, turn)
    request = await _chat_request(gateway, plan, turn)
    view = {name: request.fields[name] for name in _KNOWN_FIELDS if name in request.fields}
    view |= {
        "tools": request.tools or request.allowed_tools.declarations,
        "messages": plan.shown_messages(request.prompt),
    }
    with suppress(ApiError):
        earlier = await _earlier(gateway, address.partition, turn.row.parent)
        if earlier and (earlier_turn := await gateway.store.turns.get(earlier, with_input=True)):
            before = await _chat_request(gateway, await _plan_of(gateway, caller, earlier, earlier_turn), earlier_turn)
            return {"request": view, "before": {"id": earlier.locator.id("resp")} | _comparison(before, request)}
    return {"request": view, "before": None}


def _comparison(before: ChatRequest, request: ChatRequest) -> Json:
    """`shared` is how many messages both start with, which is what a prefix cache can reuse."""
    pairs = zip(before.prompt.messages, request.prompt.messages, strict=False)
    return {
        "messages": len(before.prompt.messages),
        "shared": sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)),
        "same_tools": before.allowed_tools.encoded == request.allowed_tools.encoded,
    }


async def _earlier(gateway: Gateway, partition: str, parent: str) -> Address | None:
    """The nearest turn from `parent` back that has not been deleted."""
    with Walk(gateway.store.backend, partition, parent, with_input=False) as walk:
        async for key, row in walk:
            if status_of(row) != DELETED:
                return Address.of_row(partition, key)
    return None


async def _chat_request(gateway: Gateway, plan: TurnPlan, turn: StoredTurn) -> ChatRequest:
    request = await last_request(gateway.resources, plan, decode(turn.response["output"]))
    await reserve(sum(len(run) + parsed_size(run) for run in request.prompt.encoded))  # It is decoded, and sent.
    serving = gateway.fleet.engines_for(plan.route.model) or gateway.fleet.engines
    return quirks.fit(request, serving[0], plan.caller) if serving else request


async def _plan_of(gateway: Gateway, caller: Caller, address: Address, turn: StoredTurn) -> TurnPlan:
    """The plan of a stored turn, from what its Response echoes of its request."""
    request = parse_request(split_object(encode({name: turn.response[name] for name in _ECHOED})))
    parent = turn.row.parent
    if (
        history := await gateway.loader.uncached(caller.tenant, address.partition, parent) if parent else NO_HISTORY
    ) is None:
        raise ApiError(404, "not_found", "The store has lost the start of this history, so it cannot be translated.")
    await reserve(history.footprint + parsed_size(turn.input) + parsed_size(bytes(turn.response["output"])))
    entries = await gateway.resources.reader.stored_entries(caller.tenant, decode(turn.input))
    entries += [SetAside()] if is_in_conversation(address.response, parent) else []
    turn_input = TurnInput(history.transcript.extend(entries), turn.input)
    route = ModelRoute(gateway.router.resolve(request.options.model), listed=True)
    return gateway.planner.assemble(caller, request, route, history, turn_input, address.locator)
