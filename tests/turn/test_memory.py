"""A finished turn is freed at once. The cycle collector seldom runs, so a cycle would keep its prompt for long."""

import gc

import pytest

from proxy.edge.request import Request
from proxy.turn.plan import TurnPlan
from proxy.turn.turn import Turn
from tests.support.api_calls import post_chat
from tests.support.engine import PADDING, RESET, Answer, Refusal
from tests.support.polling import wait_until_finished
from tests.support.processes import until
from tests.support.websocket import last_frame, open_websocket, send_turn


@pytest.fixture
def no_cycle_collector():
    """Leaves freeing to reference counts, for the length of the test."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


async def test_no_way_in_leaves_a_turn_in_a_reference_cycle(serve_gateway, engine, no_cycle_collector):
    gateway = await serve_gateway(engine)
    await gateway.create(input="a")
    await gateway.stream_to_end(input="a")
    await wait_until_finished(gateway, await gateway.create(input="a", background=True))
    async with open_websocket(gateway) as socket:
        await send_turn(socket, input="a", store=False)
        await last_frame(socket)
    await until(lambda: not any(type(thing) in (Turn, TurnPlan) for thing in gc.get_objects()))


async def test_nor_does_a_failure(serve_gateway, engine, no_cycle_collector):
    gateway = await serve_gateway(engine)
    await gateway.refused(input="a", previous_response_id="resp_unknown")
    engine.will(Answer(["so", PADDING, RESET]))
    await gateway.stream_to_end(input="a")
    engine.default = Refusal(400, "maximum context length")
    for stream in (False, True):
        await gateway.refused(input="a", stream=stream)
    await post_chat(gateway)
    async with open_websocket(gateway) as socket:
        await send_turn(socket, input="a", store=False)
        await last_frame(socket)
    await until(lambda: not any(type(thing) in (Turn, TurnPlan, Request) for thing in gc.get_objects()), 5)
