"""Many turns over one socket."""

import json
import threading

import pytest
from websockets.exceptions import InvalidStatus

from proxy.edge.unstored import MAX_UNSTORED
from tests.support.client import after, function_output, text_of
from tests.support.engine import Answer, Refusal
from tests.support.processes import until
from tests.support.shapes import TERMINAL, final_response
from tests.support.websocket import last_frame, open_websocket, send_turn


class Socket:
    def __init__(self, gateway, **options):
        self._opening = open_websocket(gateway, **options)

    async def __aenter__(self):
        self.raw = await self._opening
        return self

    async def __aexit__(self, *_):
        await self.raw.close()

    async def send(self, **body):
        await send_turn(self.raw, **{"store": False} | body)

    async def events(self):
        """Up to the next end of a turn."""
        events = []
        while not events or events[-1]["type"] not in (*TERMINAL, "error", "response.steer.failed"):
            events.append(json.loads(await self.raw.recv()))
        return events

    async def create(self, **body):
        await self.send(**body)
        return final_response(await self.events())

    async def refused(self, **body):
        await self.send(**body)
        (frame,) = await self.events()
        return frame.get("status"), frame["error"]["code"]


NOT_FOUND = (400, "previous_response_not_found")


@pytest.fixture
async def websocket(gateway):
    """An open WebSocket to the shared gateway."""
    async with Socket(gateway) as socket:
        yield socket


@pytest.mark.parametrize("opening", [[], [{"role": "developer", "content": "Rule."}]], ids=["empty", "rules"])
async def test_a_warm_up_starts_an_unstored_chain(websocket, engine, opening):
    warm = await websocket.create(input=opening, generate=False)
    assert (warm["output"], engine.requests) == ([], [])
    first = await websocket.create(input="a", stream=True, **after(warm))
    await websocket.create(input="b", **after(first))
    assert engine.said == [("system", "Rule.")] * len(opening) + [("user", "a"), ("assistant", "ok"), ("user", "b")]


async def test_an_unstored_turn_lives_on_its_connection_alone(websocket, gateway):
    link = after(await websocket.create(input="a"))
    async with Socket(gateway) as other:
        assert await other.refused(input="b", **link) == NOT_FOUND
    assert (await gateway.refused(input="b", **link))["code"] == NOT_FOUND[1]
    assert await websocket.refused(input="b", store=True, **link) == NOT_FOUND


async def test_stored_turns_cross_transports_and_a_deletion_reaches_the_socket(websocket, gateway, engine):
    root = await gateway.create(input="a")
    unstored = await websocket.create(input="c", **after(await websocket.create(input="b", store=True, **after(root))))
    assert [text for role, text in engine.said if role == "user"] == ["a", "b", "c"]
    await gateway.ok("DELETE", f"/v1/responses/{root['id']}")
    assert await websocket.refused(input="d", **after(unstored)) == NOT_FOUND


async def test_unstored_turns_are_bounded_but_a_chain_keeps_its_whole_history(websocket, engine):
    oldest = newest = await websocket.create(input="first", generate=False)
    for _ in range(MAX_UNSTORED):
        newest = await websocket.create(input=[], generate=False, **after(newest))
    assert await websocket.refused(input="b", **after(oldest)) == NOT_FOUND
    await websocket.create(input="b", **after(newest))
    assert engine.said == [("user", "first\n\nb")]


@pytest.mark.parametrize("failing", [{"input": [function_output("c9")]}, {"input": "b"}], ids=["gateway", "engine"])
async def test_a_failed_continuation_evicts_its_parent(websocket, engine, failing):
    link = after(await websocket.create(input="a"))
    engine.will(Refusal(400))
    assert (await websocket.refused(**failing, **link))[0] == 400
    assert await websocket.refused(input="b", **link) == NOT_FOUND


async def test_errors_carry_a_code_and_leave_the_socket_open(websocket, engine):
    for frame in ("{", "[]", b"\xff", ""):
        await websocket.raw.send(frame)
        assert (await websocket.events())[0]["error"]["code"] == "invalid_json"
    assert await websocket.refused(type="response.dance") == (400, "unsupported_frame")
    assert await websocket.refused(input="a", stream_id=5) == (400, "invalid_value")
    assert await websocket.refused(input="a", background=True, store=True) == (400, "unsupported_parameter")
    assert await websocket.refused(type="response.steer", input="left") == (None, "steering_not_supported")
    engine.will(Answer(["Half"], finish=None))
    assert (await websocket.create(input="a"))["status"] == "failed"
    assert text_of(await websocket.create(input="a")) == "ok"


async def test_a_lane_keeps_its_order_and_holds_up_no_other(websocket, engine):
    release = threading.Event()
    engine.default = lambda asked: Answer([release] * (said := asked["messages"][-1]["content"]).count("slow") + [said])
    for lane, text in (("x", "slow"), ("x", "queued"), ("y", "quick")):
        await websocket.send(input=text, stream_id=lane)
    turns = [await websocket.events()]
    release.set()
    turns += [await websocket.events(), await websocket.events()]
    seen = [({event["stream_id"] for event in events}, text_of(final_response(events))) for events in turns]
    assert seen == [({"y"}, "quick"), ({"x"}, "slow"), ({"x"}, "queued")]


async def test_closing_the_socket_stops_the_engine(gateway, engine):
    engine.will(Answer(["Half", threading.Event()]))
    async with Socket(gateway) as socket:
        await socket.send(input="a")
        await socket.raw.recv()
    await until(lambda: engine.abandoned)


async def test_keys_origins_and_sizes_are_those_of_http(start_gateway):
    gateway = start_gateway("--api-key", "team:test-key", "--max-body", "1000")
    for status, socket in ((401, Socket(gateway.with_key("no"))), (403, Socket(gateway, origin="https://a.example"))):
        with pytest.raises(InvalidStatus, match=str(status)):
            await socket.__aenter__()
    async with Socket(gateway) as socket:
        assert await socket.refused(input="a" * 1000) == (413, "request_too_large")
        assert text_of(await socket.create(input="a")) == "ok"


async def test_streams_that_continue_one_history_reserve_it_once(serve_gateway, engine):
    gateway, link = await serve_gateway(engine), {}
    async with open_websocket(gateway) as socket:
        for number in range(12):
            await send_turn(socket, input="a" if link else "x" * 2**20, store=False, stream_id=str(number), **link)
            link = after((await last_frame(socket))["response"])
        await until(lambda: gateway.memory.limit.used < 6 * 2**20, seconds=3)
