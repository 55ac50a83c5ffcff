"""Holding turns for room: what clients and operators see of it, on one replica and on several."""

import asyncio
from contextlib import aclosing
from functools import partial

import pytest

from proxy.engines import ledger_sync, scheduler
from tests.support.api_calls import post_chat
from tests.support.client import KEY, OTHER_KEY, WEATHER, after, function_output, text_of, user
from tests.support.engine import VLLM_CARD, Answer, Refusal, call
from tests.support.metrics import METRICS_KEY, scrape
from tests.support.polling import wait_until_finished
from tests.support.processes import until
from tests.support.websocket import last_frame, open_websocket, send_turn

ROOM = 10_000


def words(word, tokens=6000):
    return f"{word:4.4}" * tokens


def asked(engine):
    return [request["messages"][0]["content"][:4].strip() for request in engine.requests]


def waiting(gateway):
    return len(gateway.scheduler.policy.ledger.waiting)


@pytest.fixture
def serve(serve_gateway, engine, resume_event):
    """Serves a gateway whose engine has room for one large turn, and pauses in its answer to the word `hold`."""

    def answer(request):
        pause = [resume_event] if request["messages"][0]["content"].startswith("hold") else []
        return Answer(["o", *pause, "k"], usage=None)

    engine.default = answer
    yield partial(serve_gateway, engine, kv_cache_tokens=ROOM)
    resume_event.set()


async def fill(gateway, engine, tokens=6000):
    """Takes the room until `resume_event` is set."""
    before = len(engine.requests)
    task = asyncio.create_task(gateway.create(input=words("hold", tokens)))
    await until(lambda: len(engine.requests) > before)
    return task


async def test_a_stream_waits_with_heartbeats_while_a_short_request_passes(serve, engine, resume_event):
    gateway = await serve(heartbeat=0.05, metrics_key=METRICS_KEY)
    holder = await fill(gateway, engine)
    async with aclosing(gateway.events(input=words("next"))) as events:
        kinds = [(await anext(events))["type"] for _ in range(5)]
        assert kinds == ["response.created"] + ["response.in_progress"] * 4
        await gateway.create(input="hi")
        assert asked(engine) == ["hold", "hi"]
        gateway.scheduler.set_gauges()
        shown = await scrape(gateway)
        resume_event.set()
        assert text_of([event async for event in events][-1]["response"]) == "ok"
    await holder
    assert 'rg_waiting_turns{model="m"} 1.0' in shown and 'rg_engines_wanted{model="m"} 1.41' in shown
    assert f'rg_engine_cache_tokens{{engine="{engine.url}"}} 10000.0' in shown
    assert f'rg_engine_threads{{engine="{engine.url}"}} 1.0' in shown
    assert 'rg_wait_seconds_count{model="m",tenant="unnamed"}' in await scrape(gateway)


@pytest.mark.parametrize("settings", [{"kv_cache_tokens": None}, {"max_wait": 0}], ids=["unknown", "off"])
async def test_with_nothing_known_or_no_wait_allowed_none_is_held(serve, engine, resume_event, settings):
    gateway = await serve(**settings)
    holder = await fill(gateway, engine)
    await gateway.create(input=words("next"))
    assert not gateway.scheduler.policy.ledger.threads
    resume_event.set()
    await holder


async def test_a_client_that_leaves_frees_its_place(serve, engine, resume_event):
    gateway = await serve()
    holder = await fill(gateway, engine)
    leaving = asyncio.create_task(gateway.create(input=words("gone")))
    await until(lambda: waiting(gateway))
    leaving.cancel()
    await until(lambda: not waiting(gateway))
    resume_event.set()
    await holder
    assert asked(engine) == ["hold"]


async def test_at_the_limit_a_running_thread_is_sent_and_new_ones_are_refused(serve, engine, resume_event):
    gateway = await serve(max_wait=0.3)
    running = await gateway.create(input=words("runs"))
    holder = await fill(gateway, engine)
    refusal = await gateway.ask(input=words("new"))
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "30")
    assert refusal.json()["error"]["code"] == "server_is_overloaded"
    await gateway.create(input="more", **after(running))
    background = await gateway.create(input=words("back"), background=True)
    assert (await wait_until_finished(gateway, background))["status"] == "completed"
    assert asked(engine) == ["runs", "hold", "runs", "back"]
    resume_event.set()
    await holder


async def test_an_unstreamed_turn_has_a_shorter_limit(serve, engine, resume_event, monkeypatch):
    monkeypatch.setattr(scheduler, "LONGEST_UNSTREAMED_WAIT", 0.1)
    gateway = await serve()
    holder = await fill(gateway, engine)
    stream = asyncio.create_task(gateway.stream_to_end(input=words("sse")))
    await until(lambda: waiting(gateway))
    await gateway.refused(503, input=words("json"))
    resume_event.set()
    assert [text_of(response) for response in await asyncio.gather(holder, stream)] == ["ok", "ok"]


async def test_flex_and_background_turns_yield_and_say_so(serve, engine, resume_event):
    gateway = await serve()
    tasks = [await fill(gateway, engine)]
    queued = await gateway.create(input=words("back", 5000), background=True)
    for word, tier in (("flex", "flex"), ("auto", "auto")):
        tasks.append(asyncio.create_task(gateway.create(input=words(word), service_tier=tier)))
        await until(lambda: waiting(gateway) == len(tasks))
    resume_event.set()
    responses = [*await asyncio.gather(*tasks), await wait_until_finished(gateway, queued)]
    assert [response["service_tier"] for response in responses] == ["default", "flex", "default", "flex"]
    assert asked(engine) == ["hold", "auto", "back", "flex"]


async def test_the_team_that_holds_less_for_its_weight_goes_first(serve, engine, resume_event):
    gateway = await serve(tenant={"team": {"keys": [KEY], "weight": 10}, "others": {"keys": [OTHER_KEY]}})
    others, staying = gateway.with_key(OTHER_KEY), type(resume_event)()
    engine.will(Answer([staying]), Answer([staying]))
    tasks = [await fill(gateway, engine, 2000), await fill(others, engine, 1000), await fill(others, engine, 5000)]
    for number, (client, word) in enumerate([(others, "less"), (gateway, "more")], 1):
        tasks.append(asyncio.create_task(client.create(input=words(word, 4000))))
        await until(lambda number=number: waiting(gateway) == number)
    resume_event.set()
    await until(lambda: len(engine.requests) == 5)
    staying.set()
    await asyncio.gather(*tasks)
    assert asked(engine)[3:] == ["more", "less"]


async def test_a_key_that_the_engine_refuses_gets_no_place_in_the_queue(serve, engine, resume_event):
    gateway = await serve()
    holder = await fill(gateway, engine)
    engine.keys = [KEY]
    await gateway.with_key("made up").refused(401, input=words("next"))
    resume_event.set()
    await holder


@pytest.mark.parametrize(
    ("path", "beat"), [("/v1/chat/completions", b": keep-alive\n\n"), ("/v1/messages", b"event: ping\n")]
)
@pytest.mark.parametrize("fails", [False, True])
async def test_a_passthrough_stream_waits_with_heartbeats(serve, engine, resume_event, path, beat, fails):
    gateway = await serve(heartbeat=0.05)
    holder = await fill(gateway, engine)
    engine.routes["/v1/messages"] = lambda _: Refusal(400, "not so") if fails else {"content": "k"}
    engine.script = [Refusal(400, "not so")] * fails
    body = {"model": "m", "stream": True, "messages": [user(words("chat"))]}
    async with gateway.stream("POST", path, json=body) as reply:
        pieces, seen = reply.aiter_bytes(), b""
        while seen.count(beat) < 2:
            seen += await anext(pieces)
        resume_event.set()
        seen += b"".join([piece async for piece in pieces])
    await holder
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert (b"not so" if fails else b'"content": "k"') in seen and seen.endswith(b"\n\n")


async def test_a_passthrough_agent_keeps_its_room_between_calls(serve, engine):
    gateway = await serve()
    engine.will(Answer(["calling"], finish="tool_calls", usage={"prompt_tokens": 700, "completion_tokens": 9}))
    await post_chat(gateway, messages=[user("a")], stream=True, stream_options={"include_usage": True})
    await post_chat(gateway, messages=[user("b")])
    assert gateway.scheduler.policy.ledger.engines[engine.url].held == 709


async def test_tokens_that_are_computed_again_are_counted(serve, engine):
    gateway = await serve(metrics_key=METRICS_KEY)

    async def counted():
        lines = (await scrape(gateway)).splitlines()
        return sum(float(line.split()[1]) for line in lines if line.startswith("rg_recomputed_tokens_total"))

    before, link = await counted(), {}
    for prompt, cached in ((1000, 0), (1010, 1000), (1020, 10)):
        engine.will(Answer(["ok"], usage={"prompt_tokens": prompt, "prompt_tokens_details": {"cached_tokens": cached}}))
        link = after(await gateway.create(input="more" if link else words("long", 1000), **link))
    assert await counted() - before == pytest.approx(1000, abs=5)


async def test_waiting_turns_outlast_their_engines_restart(serve_gateway, start_engine, resume_event):
    engine = start_engine()
    engine.default = Answer([resume_event])
    gateway = await serve_gateway(engine, kv_cache_tokens=ROOM, api_key=[f"team:{KEY}"], probe_interval=0.05)
    holder = asyncio.create_task(gateway.ask(input=words("hold")))
    await until(lambda: engine.requests)
    waiter = asyncio.create_task(gateway.create(input=words("next")))
    await until(lambda: waiting(gateway))
    engine.close()
    await holder
    await until(lambda: not gateway.fleet.engines[0].healthy)
    start_engine(port=engine.port)
    assert text_of(await waiter) == "ok"


async def test_replicas_share_the_room(serve, engine, resume_event, store_url):
    one, two = await serve(store=store_url), await serve(store=store_url)
    holder = await fill(one, engine)
    await until(lambda: one.store.backend.read_log(ledger_sync.PARTITION, "log0", 0, 1))
    waiter = asyncio.create_task(two.create(input=words("next")))
    await until(lambda: waiting(one) and waiting(two))
    resume_event.set()
    await asyncio.gather(holder, waiter)


async def test_the_room_of_a_killed_replica_comes_back(serve, start_gateway, engine, store_url, monkeypatch):
    monkeypatch.setattr(ledger_sync, "LOST_AFTER_SECONDS", 3)
    doomed, other = start_gateway("--kv-cache-tokens", ROOM, store=store_url), await serve(store=store_url)
    holder = await fill(doomed, engine)
    await until(lambda: other.store.backend.read_log(ledger_sync.PARTITION, "log0", 0, 1))
    waiter = asyncio.create_task(other.create(input=words("next")))
    await until(lambda: waiting(other))
    doomed.server.kill()
    assert text_of(await waiter) == "ok"
    await asyncio.gather(holder, return_exceptions=True)


async def test_the_room_of_a_turn_whose_end_was_never_written_comes_back(
    serve, engine, resume_event, sqlite_url, monkeypatch
):
    one, two = await serve(store=sqlite_url), await serve(store=sqlite_url)
    holder = await fill(one, engine)
    await until(lambda: one.store.backend.read_log(ledger_sync.PARTITION, "log0", 0, 1))
    waiter = asyncio.create_task(two.create(input=words("next")))
    await until(lambda: waiting(two))
    with monkeypatch.context() as lossy:
        lossy.setattr(one.scheduler._sync, "note", lambda _: None)
        resume_event.set()
        await holder
    while not (await asyncio.wait([waiter], timeout=0.2))[0]:
        await one.create(input="Its replica lives on.")
    assert text_of(waiter.result()) == "ok"


async def test_no_other_models_engine_answers_a_turn_whose_own_has_left(serve, engine, resume_event, start_engine):
    other = start_engine("other")
    gateway = await serve(other, max_wait=1)
    holder = await fill(gateway, engine)
    waiter = asyncio.create_task(gateway.refused(503, input=words("next")))
    await until(lambda: waiting(gateway))
    own = gateway.fleet.engines.pop(0)
    assert ((await waiter)["code"], other.requests) == ("model_unavailable", [])
    gateway.fleet.engines.append(own)
    resume_event.set()
    await holder


@pytest.mark.parametrize("way", ["text", "call", "websocket"])
async def test_threads_that_open_alike_each_go_on_where_they_were(serve_gateway, three_engines, resume_event, way):
    gateway = await serve_gateway(*three_engines)
    for number, engine in enumerate(three_engines):
        engine.will(Answer([resume_event, call("weather", "{}", f"c{number}") if way == "call" else f'{number} "É']))

    async def thread(number):
        if way == "websocket":
            async with open_websocket(gateway) as socket:
                await send_turn(socket, input="same", store=False)
                first = (await last_frame(socket))["response"]
                await asyncio.sleep(0.05 * number)
                await send_turn(socket, input="more", store=False, **after(first))
                return await last_frame(socket)
        first = await gateway.create(input="same", tools=[WEATHER])
        more = [function_output(first["output"][0]["call_id"])] if way == "call" else "more"
        await asyncio.sleep(0.05 * number)
        return await gateway.create(input=more, tools=[WEATHER], **after(first))

    threads = asyncio.gather(*map(thread, range(3)))
    await until(lambda: all(engine.requests for engine in three_engines))
    resume_event.set()
    await threads
    for number, engine in enumerate(three_engines):
        assert len(engine.requests) == 2 and str(number) in str(engine.last["messages"][1])


async def test_without_the_store_a_replica_schedules_alone(serve, engine, resume_event, volatile_redis):
    gateway = await serve(store=volatile_redis.url)
    volatile_redis.kill()
    tasks = [asyncio.create_task(gateway.create(input=words("hold"), store=False))]
    await until(lambda: engine.requests)
    tasks.append(asyncio.create_task(gateway.create(input=words("next"), store=False)))
    await until(lambda: waiting(gateway))
    resume_event.set()
    assert [text_of(response) for response in await asyncio.gather(*tasks)] == ["ok", "ok"]


def vllm_metrics(*ranks):
    labels = (",".join(f'{name}="{value}"' for name, value in rank.items()) for rank in ranks)
    return "\n".join(["# TYPE x gauge", *(f"vllm:cache_config_info{{{text}}} 1.0" for text in labels)]).encode()


BLOCKS = {"block_size": 16, "num_gpu_blocks": 100}
SGLANG, LLAMA = {"owned_by": "sglang"}, {"owned_by": "llamacpp"}


@pytest.mark.parametrize(
    ("card", "path", "reply", "tokens"),
    [
        (VLLM_CARD, "/metrics", vllm_metrics(BLOCKS | {"kv_cache_size_tokens": None}), 1600),
        (VLLM_CARD, "/metrics", vllm_metrics(*[BLOCKS | {"kv_cache_size_tokens": 300}] * 2), 600),
        (VLLM_CARD, "/metrics", vllm_metrics(BLOCKS | {"enable_prefix_caching": False}), None),
        (VLLM_CARD, "/metrics", vllm_metrics(), None),
        (VLLM_CARD, "/metrics", Refusal(404), None),
        (SGLANG, "/server_info", {"max_total_num_tokens": 500, "dp_size": 2}, 1000),
        (SGLANG, "/server_info", {"max_total_num_tokens": 500, "disable_radix_cache": True}, None),
        (SGLANG, "/server_info", [], None),
        (LLAMA, "/props", {"default_generation_settings": {"n_ctx": 4096}, "total_slots": 4}, 16384),
        (LLAMA, "/props", b"<html>", None),
    ],
)
async def test_an_engine_tells_its_room(serve_gateway, start_engine, card, path, reply, tokens):
    engine = start_engine(card=card)
    engine.routes[path] = lambda _: reply
    assert (await serve_gateway(engine)).fleet.engines[0].cache_tokens == tokens
