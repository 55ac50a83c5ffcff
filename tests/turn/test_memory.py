"""A finished turn is freed at once. The cycle collector seldom runs, so a cycle would keep its prompt for long."""

import gc

import pytest

from proxy.turn.plan import TurnPlan
from proxy.turn.turn import Turn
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
