"""A worker's one budget for memory, as clients meet it."""

import asyncio
import contextlib
import gc
import gzip
import json
import sys
import threading
import weakref
import zlib

import pytest
from compression import zstd
from websockets.exceptions import ConnectionClosed

from proxy import memory_plan
from proxy.bounds import memory
from proxy.server import garbage
from proxy.settings import MIB, SettingsError, load_settings
from tests.support.api_calls import incompressible_text
from tests.support.client import KEY, OTHER_KEY, TENANT_FLAGS, after, user
from tests.support.engine import Answer, Refusal, script_paused_answer
from tests.support.processes import until
from tests.support.websocket import last_frame, open_websocket, send_turn

SMALL = 296 * MIB
"""A budget that leaves 96 MiB for requests, of which one tenant gets 84."""
TEAMS = [f"team:{KEY}", f"others:{OTHER_KEY}"]
CODINGS = {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def unstored(size):
    return {"input": "x" * size, "store": False}


async def post(gateway, body, coding):
    return await gateway.post("/v1/responses", content=body, headers={"content-encoding": coding})


def post_head(key, length):
    lines = (
        "POST /v1/responses HTTP/1.1",
        "host: localhost",
        f"authorization: Bearer {key}",
        f"content-length: {length}",
    )
    return "\r\n".join([*lines, "", ""]).encode()


async def paused_turn(gateway, engine, **body):
    """Starts a turn that stays at the engine. Returns its task, and the event that lets it end."""
    seen, resume = len(engine.requests), script_paused_answer(engine)
    turn = asyncio.create_task(gateway.create(**body))
    await until(lambda: len(engine.requests) > seen)
    return turn, resume


@contextlib.asynccontextmanager
async def raw_connections(port, count, data):
    """Opens connections that each send `data` and then wait. Gives their readers."""
    with contextlib.ExitStack() as stack:
        readers = []
        for _ in range(count):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            stack.callback(writer.close)
            writer.write(data)
            with contextlib.suppress(ConnectionError):
                await writer.drain()
            readers.append(reader)
        yield readers


@on_linux
@pytest.mark.parametrize("coding", CODINGS)
async def test_a_flood_of_large_bodies_stays_within_the_bound(start_gateway, engine, coding):
    gateway = start_gateway("--max-memory", SMALL)
    engine.default = Answer([0.2, "ok"])
    body = CODINGS[coding](json.dumps({"model": "m", **unstored(12 * MIB)}).encode())
    replies = await asyncio.gather(*(post(gateway, body, coding) for _ in range(16)))
    refused = [reply for reply in replies if reply.status_code != 200]
    assert len(refused) < 15 and all(r.status_code in (429, 503) and r.headers["retry-after"] for r in refused)
    assert gateway.server.peak_memory() < SMALL


@on_linux
async def test_garbage_in_reference_cycles_is_collected_by_its_size():
    class Cycle:
        pass

    def leave_garbage():
        cycle = Cycle()
        cycle.held = (cycle, b"x" * 64 * MIB)
        return weakref.ref(cycle)

    garbage.collect_when_needed(lambda: 0)
    gc.disable()
    try:
        alive = leave_garbage()
        await until(lambda: alive() is None)
    finally:
        gc.enable()


@on_linux
async def test_small_bodies_of_many_values_stay_within_the_bound(start_gateway):
    gateway = start_gateway("--max-memory", SMALL)
    message = user([{"type": "input_file", "file_data": "YQ=="}] * 60) | {"unknown": [{}] * 150_000}
    body = json.dumps({"model": "m", "input": [message], "store": False}).encode()
    replies = await asyncio.gather(*(post(gateway, body, "identity") for _ in range(32)))
    assert 200 in {reply.status_code for reply in replies} and gateway.server.peak_memory() < SMALL


@pytest.mark.parametrize("mark", ["", "—", "😀"])
async def test_a_chain_stops_growing_while_it_can_still_be_compacted(serve_gateway, engine, mark):
    gateway, last = await serve_gateway(engine, max_memory=memory_plan.LEAST_MEMORY), {}
    while (reply := await gateway.ask(input="word " * 50_000 + mark, **last)).status_code == 200:
        last, engine.requests = after(reply.json()), []
    assert reply.json()["error"]["code"] == "context_length_exceeded"
    managed = await gateway.create(input="word " * 50_000 + mark, context_management=[{"type": "compaction"}], **last)
    assert managed["output"][0]["type"] == "compaction"
    await gateway.create(input="word " * 50_000 + mark, **after(managed))


async def test_a_request_waits_for_memory_and_all_of_it_comes_back(serve_gateway, engine, monkeypatch):
    monkeypatch.setattr(memory, "WAIT_SECONDS", 60)
    gateway = await serve_gateway(engine, max_memory=SMALL)
    first, resume = await paused_turn(gateway, engine, **unstored(12 * MIB))
    second = asyncio.create_task(gateway.create(**unstored(12 * MIB)))
    await until(lambda: gateway.memory._waiting)
    assert len(engine.requests) == 1
    resume.set()
    assert [turn["status"] for turn in await asyncio.gather(first, second)] == ["completed"] * 2
    await until(lambda: gateway.memory.limit.used == 0)


async def test_one_team_cannot_take_all_the_memory(serve_gateway, engine, monkeypatch):
    monkeypatch.setattr(memory, "WAIT_SECONDS", 0.05)
    gateway = await serve_gateway(engine, max_memory=SMALL, api_key=TEAMS)
    holding, resume = await paused_turn(gateway, engine, **unstored(16 * MIB))
    for size, status in ((2 * MIB, 429), (4 * MIB, 503)):
        refusal = await gateway.ask(**unstored(size))
        assert (refusal.status_code, refusal.headers["retry-after"]) == (status, "1")
    async with gateway.with_key(OTHER_KEY) as other:
        await other.create(**unstored(2 * MIB))
    assert (await gateway.get("/health")).status_code == 200
    resume.set()
    await holding


async def test_requests_that_each_need_more_do_not_wait_for_one_another(serve_gateway, engine, monkeypatch):
    """Each fits until it turns out to be stored and wide, and then only one does."""
    monkeypatch.setattr(memory, "WAIT_SECONDS", 60)
    gateway = await serve_gateway(engine, max_memory=SMALL)
    replies = await asyncio.gather(*(gateway.ask(input="x" * 5 * MIB + "😀") for _ in range(3)))
    assert 200 in {reply.status_code for reply in replies} <= {200, 429, 503}


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/conversations"])
async def test_a_body_that_could_never_fit_is_refused_before_it_is_parsed(serve_gateway, engine, path):
    gateway = await serve_gateway(engine, max_memory=SMALL)
    reply = await gateway.post(path, json={"model": "m", "input": "a", "metadata": [[]] * 1_000_000})
    assert reply.status_code == 413 and "--max-memory" in reply.text


async def test_a_small_body_of_large_schemas_reserves_what_it_holds(serve_gateway, engine):
    gateway = await serve_gateway(engine)
    tool = {"type": "function", "name": "f", "parameters": {"x": [{"a": []}] * 50_000}}
    declaring = [{"type": "additional_tools", "tools": [tool]}, user("a")]
    running, resume = await paused_turn(gateway, engine, input=declaring, store=False)
    assert gateway.memory.limit.used > 12 * MIB
    resume.set()
    await running


async def test_a_long_stream_counts_what_it_has_gathered(serve_gateway, engine):
    gateway, resume = await serve_gateway(engine), script_paused_answer(engine, *["x" * 100_000] * 20)
    streaming = asyncio.create_task(gateway.stream_to_end(input="a"))
    await until(lambda: gateway.memory.limit.used > 4 * MIB)
    resume.set()
    await streaming


async def test_a_pdf_is_not_read_for_a_key_that_the_engine_refuses(serve_gateway, engine):
    gateway, engine.keys = await serve_gateway(engine), ["another"]
    await gateway.refused(401, input=[user([{"type": "input_file", "file_data": "data:,%25PDF-1.4 broken"}])])


async def test_a_large_reply_counts_too(serve_gateway, engine):
    gateway = await serve_gateway(engine, max_memory=SMALL)
    engine.routes["/v1/embeddings"] = lambda asked: {"data": "x" * asked["size"]}
    for size, status in ((MIB, 200), (40 * MIB, 413)):
        assert (await gateway.post("/v1/embeddings", json={"model": "m", "size": size})).status_code == status


async def test_a_key_is_checked_before_a_large_body_is_read(start_gateway, engine):
    gateway, engine.keys = start_gateway(), ["another"]
    async with raw_connections(gateway.server.port, 1, post_head("wrong", 9 * MIB)) as (reader,):
        assert b" 401 " in await reader.readline()


async def test_a_large_body_goes_through_to_an_engine_that_cannot_judge_a_key_alone(serve_gateway, engine):
    answer = {"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}]}
    engine.routes["/v1/chat/completions"] = lambda asked: answer if asked else Refusal(500)
    assert (await (await serve_gateway(engine)).create(**unstored(2 * MIB)))["status"] == "completed"


async def test_a_teams_limits_are_checked_before_a_large_body_is_inflated(serve_gateway, engine):
    gateway = await serve_gateway(engine, tenant={"team": {"keys": [KEY], "max_turns": 1}})
    running, resume = await paused_turn(gateway, engine, input="a")
    assert (await post(gateway, gzip.compress(b"not JSON " * MIB), "gzip")).status_code == 429
    resume.set()
    await running


async def test_made_up_keys_share_one_small_part(start_gateway, engine):
    gateway, engine.keys = start_gateway("--max-memory", SMALL), [KEY]
    async with contextlib.AsyncExitStack() as stack:
        for number in range(60):
            await stack.enter_async_context(raw_connections(gateway.server.port, 1, post_head(number, MIB)))
        await gateway.create(**unstored(15 * MIB))


@on_linux
@pytest.mark.parametrize(
    "sent",
    [
        b"GET /health HTTP/1.1\r\nx: " + b"a" * 1_000_000,
        b"GET /health HTTP/1.1\r\nx: " + b"a" * 1_000_000 + b"\r\n\r\n",
        b"GET /health HTTP/1.1\r\n" + b"a:\r\n" * 20_000,
    ],
    ids=["half a head", "a whole head", "tiny headers"],
)
async def test_connections_with_no_key_are_bounded_and_shut_nobody_out(start_gateway, sent):
    gateway = start_gateway("--max-memory", SMALL, *TENANT_FLAGS)
    before = gateway.server.peak_memory()
    async with raw_connections(gateway.server.port, 80, sent):
        await gateway.create(input="a")
    assert gateway.server.peak_memory() - before < 30 * MIB


async def test_the_longest_idle_connection_makes_room_for_a_new_one(start_gateway):
    gateway = start_gateway("--max-memory", memory_plan.LEAST_MEMORY)
    async with raw_connections(gateway.server.port, 450, b"") as readers:
        await gateway.create(input="a")
        assert (await readers[0].read()).startswith(b"HTTP/1.1 503") and not readers[-1].at_eof()


async def test_idle_websockets_keep_their_newest_turns_and_no_more_than_the_cache_holds(serve_gateway, engine):
    gateway = await serve_gateway(engine, cache_size=4 * MIB)
    async with contextlib.AsyncExitStack() as stack:
        newest = {}
        for _ in range(6):
            socket = await stack.enter_async_context(open_websocket(gateway))
            for step in range(10):
                await send_turn(socket, input=[user(incompressible_text(step, 100_000))], store=False)
                newest[socket] = (await last_frame(socket))["response"]
        await until(lambda: gateway.memory.limit.used < 6 * 500_000)
        assert gateway.memory.limit.used > 6 * 100_000 and gateway.cache.size <= 4 * MIB
        for socket, response in newest.items():
            await send_turn(socket, input="b", store=False, **after(response))
            assert (await last_frame(socket))["type"] == "response.completed"
    await until(lambda: gateway.memory.limit.used == 0)


async def test_a_websocket_message_waits_for_memory_as_it_arrives(start_gateway, engine):
    gateway = start_gateway("--max-memory", SMALL)
    holding, resume = await paused_turn(gateway, engine, **unstored(14 * MIB))
    async with open_websocket(gateway) as socket:
        with pytest.raises(ConnectionClosed, match="1013"):
            await send_turn(socket, **unstored(2 * MIB))
            await last_frame(socket)
    async with open_websocket(gateway) as socket:
        sending = asyncio.create_task(send_turn(socket, **unstored(8 * MIB)))
        await gateway.get("/health")
        resume.set()
        await asyncio.gather(sending, holding)
        assert (await last_frame(socket))["type"] == "response.completed"


@pytest.mark.parametrize(("limit", "workers", "bound"), [("max", 1, 1000), (2**33, 2, 1000), (1000 * MIB, 2, 450)])
def test_the_default_bound_follows_the_container(tmp_path, monkeypatch, limit, workers, bound):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr(memory_plan, "_CONTAINER_LIMITS", [tmp_path / "absent", tmp_path / "memory.max"])
    monkeypatch.setattr(memory_plan, "_default_memory", memory_plan._default_memory.__wrapped__)
    assert sum(load_settings({"workers": workers}).memory_plan()) == (bound - 168) * MIB


def test_a_large_cache_raises_the_default_bound_but_not_one_that_is_given():
    assert load_settings({"cache_size": 2**32}).memory_plan().requests == load_settings({}).memory_plan().requests
    with pytest.raises(SettingsError, match="--max-memory"):
        load_settings({"cache_size": 2**32, "max_memory": 2**30})


@pytest.mark.parametrize(("method", "path"), [("POST", "/cancel"), ("DELETE", "")])
async def test_a_tenant_whose_queue_holds_its_memory_can_stop_a_turn(serve_gateway, engine, monkeypatch, method, path):
    monkeypatch.setattr(memory, "WAIT_SECONDS", 0.1)
    gateway = await serve_gateway(engine, max_memory=memory_plan.LEAST_MEMORY, max_background=1)
    engine.default, queued = Answer([threading.Event()]), []
    for size in (1_000_000, 100_000, 10):
        while (reply := await gateway.ask(input=incompressible_text(0, size), background=True)).status_code == 200:
            queued.append(reply.json())
    for response in queued[:2]:
        await gateway.ok(method, f"/v1/responses/{response['id']}{path}")
    await gateway.create(input="a", background=True)
    assert not gateway.memory.overdraft.locked()
