"""The bounds on turns in flight."""

import asyncio

from tests.support.api_calls import post_chat
from tests.support.engine import Answer
from tests.support.polling import create_when_accepted
from tests.support.streams import start_stream


async def test_turns_in_flight_are_bounded_for_each_tenant_and_overall(serve_gateway, engine, resume_event):
    tenants = {"small": {"keys": ["small"], "max_turns": 1}, "one": {"keys": ["one"]}, "two": {"keys": ["two"]}}
    gateway = await serve_gateway(engine, tenant=tenants, max_tenant_turns=2, max_turns=4)
    small, one, two = map(gateway.with_key, tenants)
    engine.default, held = Answer(["a", resume_event]), []
    for client, room, code in ((small, 1, 429), (one, 2, 429), (two, 1, 503)):
        held += [await start_stream(client, input="a") for _ in range(room)]
        for reply in (
            await client.ask(input="a"),
            await client.ask(input="a", background=True),
            await post_chat(client),
        ):
            assert (reply.status_code, reply.headers["retry-after"]) == (code, "1")
    assert (await gateway.get("/ready")).status_code == 200
    resume_event.set()
    await asyncio.gather(*(rest() for rest in held))
    await create_when_accepted(small, input="a")


async def test_no_way_of_ending_keeps_a_turns_place(serve_gateway, engine, resume_event):
    gateway = await serve_gateway(engine, max_turns=1)
    await gateway.refused(input="a", previous_response_id="resp_unknown")
    await gateway.refused(input=[{"type": "unknown"}], background=True)
    engine.will(Answer(["cut"], finish=None), Answer(["left", resume_event]))
    await gateway.refused(502, input="a")
    await anext(events := gateway.events(input="a"))
    await events.aclose()
    await create_when_accepted(gateway, input="a")
    await gateway.ok("POST", "/v1/responses/input_tokens", json={"model": "m", "input": "a"})
    await gateway.create(input="a")
