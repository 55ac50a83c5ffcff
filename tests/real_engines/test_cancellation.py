"""However a turn is given up, the engine stops working on it."""

import asyncio

from tests.real_engines.steps import ENDLESS, cancel_a_background_turn, expecting_to_stop, hang_up_on_a_stream
from tests.support.client import text_of
from tests.support.processes import until


async def test_a_client_that_leaves_a_stream_stops_the_engine(client, real_engine):
    response = await hang_up_on_a_stream(client, real_engine)

    assert response["status"] == "cancelled" and text_of(response)


async def test_a_client_that_leaves_an_unstreamed_turn_stops_the_engine(client, real_engine):
    async with expecting_to_stop(real_engine), asyncio.TaskGroup() as tasks:
        request = tasks.create_task(client.ask(**ENDLESS))
        await until(real_engine.running_requests)
        request.cancel()


async def test_cancelling_a_background_turn_stops_the_engine(client, real_engine):
    assert (await cancel_a_background_turn(client, real_engine))["status"] == "cancelled"
