"""The bounds on turns in flight, and how a refusal is reported."""

import asyncio

from proxy.edge.websocket import MAX_WAITING
from tests.support.api_calls import post_chat
from tests.support.engine import Answer, Refusal
from tests.support.polling import create_when_accepted
from tests.support.processes import logged_turns, until
from tests.support.streams import start_stream, wait_until_logged
from tests.support.websocket import last_frame, open_websocket, send_turn


async def test_turns_in_flight_are_bounded_for_each_tenant_and_overall(serve_gateway, engine, resume_event):
    tenants = {"small": {"keys": ["small"], "max_turns": 1}, "one": {"keys": ["one"]}, "two": {"keys": ["two"]}}
    gateway = await serve_gateway(engine, tenant=tenants, max_tenant_turns=2, max_turns=4)
    small, one, two = map(gateway.with_key, tenants)
    engine.default, held = Answer(["a", resume_event]), []
    for client, room, code in ((small, 1, 429), (one, 2, 429), (two, 1, 503)):
        held += [await start_stream(client, input="a") for _ in range(room)]
        for reply in (
            await client.ask(input="a"),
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


async def test_a_refusal_for_load_is_logged_under_its_model_with_its_limit(
    start_gateway, engine, resume_event, tmp_path
):
    (settings := tmp_path / "gateway.toml").write_text("""
        alias = {"gpt-*" = "m"}
        max_tenant_turns = 2
        max_background = 1
        max_queued = 0
        tenant.plain.keys = ["plain"]
        tenant.small = {keys = ["small"], max_turns = 1}
        tenant.metered = {keys = ["metered"], tokens_per_minute = 1}
    """)
    gateway = start_gateway("--config", settings)
    plain, small, metered = map(gateway.with_key, ("plain", "small", "metered"))

    async def logged(reply):
        assert reply.status_code == 429
        request_id = reply.headers["x-request-id"]
        (line,) = await until(lambda: [t for t in logged_turns(gateway.server) if t["request_id"] == request_id])
        assert line["status"] == "refused"
        return line["model"], line["limit"]

    engine.will(Refusal(429))
    assert await logged(await plain.ask(input="a")) == ("m", "engine")
    await metered.create(input="a")
    await wait_for_refusal(metered)
    assert await logged(await metered.ask(input="a")) == ("m", "tenant.tokens_per_minute")

    engine.default = Answer(["a", resume_event])
    await wait_until_logged(small, await small.create(input="a", background=True))
    body = {"model": "m", "input": "a"}
    for reply in (
        await small.ask(input="a", stream=True),
        await small.ask(input="a", model="gpt-5"),
        await small.ask(input="a", model=None),
        await small.post("/v1/responses/compact", json=body),
        await small.post("/v1/responses/input_tokens", json=body),
        await post_chat(small),
    ):
        assert await logged(reply) == ("m", "tenant.max_turns")
    assert await logged(await small.ask(input="a", model="made-up")) == ("other", "tenant.max_turns")
    assert await logged(await plain.ask(input="a", background=True)) == ("m", "max_queued")

    async with open_websocket(plain) as socket:
        for _ in range(MAX_WAITING + 2):
            await send_turn(socket, input="a")
        assert (await last_frame(socket))["status"] == 429
        assert ("m", "websocket_queue") in [(line["model"], line["limit"]) for line in logged_turns(gateway.server)]
        rest = await start_stream(plain, input="a")
        assert await logged(await plain.ask(input="a")) == ("m", "max_tenant_turns")
    resume_event.set()
    await rest()


async def wait_for_refusal(client):
    async def is_refused():
        return (await client.ask(input="a")).status_code == 429

    await until(is_refused)
