"""What a team is charged, and for how long that counts."""

import asyncio
import base64
import time
from functools import partial
from types import SimpleNamespace

import pytest
from aiohttp import web

from proxy.engines import estimates
from proxy.store import quota
from tests.support import engine as engine_module
from tests.support.api_calls import post_chat
from tests.support.client import user
from tests.support.engine import Answer, Refusal
from tests.support.processes import until
from tests.support.store_spies import intercept_store
from tests.support.streams import start_stream
from tests.support.teams import serve_teams, teams, tokens_charged

TEXT = "word" * 1000
"""About 1,000 tokens."""
MEGABYTE = base64.b64encode(bytes(10**6)).decode()


@pytest.fixture
def serve(serve_app, engine, sqlite_url):
    return partial(serve_teams, serve_app, engine, sqlite_url, teams(tokens_per_minute=10**6))


async def charge(gateway):
    await until(partial(tokens_charged, gateway))  # This count is wrong if the charge lands while it is taken.
    return await tokens_charged(gateway)


WAYS = {
    "json": lambda client: client.ask(input=TEXT),
    "sse": lambda client: client.ask(input=TEXT, stream=True),
    "chat": lambda client: post_chat(client, messages=[user(TEXT)]),
    "chat stream": lambda client: post_chat(client, messages=[user(TEXT)], stream=True),
}
each_way = pytest.mark.parametrize("ask", WAYS.values(), ids=WAYS)


@each_way
async def test_a_client_that_leaves_before_any_token_is_charged(serve, engine, resume_event, ask):
    gateway, engine.default = await serve(), Answer([resume_event])
    asking = asyncio.create_task(ask(gateway))
    await until(lambda: engine.requests)
    asking.cancel()
    assert 1000 <= await charge(gateway) < 1500


@each_way
async def test_a_turn_that_times_out_is_charged(serve, engine, resume_event, ask):
    gateway, engine.default = await serve(answer_timeout=0.1, first_token_timeout=0.1), Answer([resume_event])
    await ask(gateway)
    assert 1000 <= await charge(gateway) < 1500


@each_way
async def test_a_reply_without_usage_is_charged_and_a_refusal_is_not(serve, engine, ask):
    gateway = await serve()
    engine.will(Refusal(400), Refusal(503), Answer([TEXT], usage=None))
    assert [(await ask(gateway)).status_code for _ in range(3)] == [400, 503, 200]
    assert 2000 <= await charge(gateway) < 2200


@each_way
async def test_reported_usage_is_charged_exactly(serve, ask):
    await ask(gateway := await serve())
    assert await charge(gateway) == 15


@pytest.mark.parametrize(
    ("path", "sent", "reply", "tokens"),
    [
        ("/v1/embeddings", {"json": {"model": "m", "input": TEXT}}, {"data": [{"embedding": [0.125] * 9000}]}, 1000),
        ("/v1/audio/speech", {"json": {"model": "m", "input": TEXT}}, (bytes(500_000), "audio/mpeg"), 1500),
        ("/v1/audio/transcriptions", {"files": {"file": bytes(10**6)}}, {"text": TEXT}, 2000),
        ("/v1/audio/translations", {"files": {"file": bytes(10**6)}}, (TEXT.encode(), "text/plain"), 2000),
    ],
    ids=["vectors", "speech", "transcript", "plain transcript"],
)
async def test_other_routes_are_charged_by_what_they_carry(serve, engine, monkeypatch, path, sent, reply, tokens):
    gateway, as_json = await serve(), engine_module._json
    monkeypatch.setattr(engine_module, "_json", lambda a: a if isinstance(a, web.Response) else as_json(a))
    engine.routes[path] = lambda _: reply if type(reply) is dict else web.Response(body=reply[0], content_type=reply[1])
    assert (await gateway.post(path, **sent)).status_code == 200
    assert tokens <= await charge(gateway) < tokens + 50


@pytest.mark.parametrize(
    ("part", "tokens"),
    [
        ('{"image_url":{"url":"data:image/webp;base64,%s"}}', 1000),
        ('{"source": {"data": "iVBOR%s%s", "media_type": "image/png"}}', 1000),
        ('{"input_audio":{"data":"%s%s"}}', 2000),
        ('{"content":"%s"}', len(MEGABYTE) // 4),
    ],
    ids=["data URL", "bare image", "audio", "text"],
)
def test_media_does_not_count_as_text(part, tokens):
    assert tokens <= estimates.prompt_tokens([part.replace("%s", MEGABYTE).encode()]) < tokens + 50


async def test_tokens_count_for_a_minute_and_retry_after_is_true(serve_app, engine, store_url, monkeypatch):
    gateway = await serve_teams(serve_app, engine, store_url, teams(tokens_per_minute=100))
    start = time.time() // 60 * 60 + 47.5

    async def at(second, *charges):
        monkeypatch.setattr(quota, "time", SimpleNamespace(time=lambda: start + second))
        for tokens in charges:
            await quota.spend(gateway.store.backend, "team", tokens)
        return (await gateway.ask(input="a", generate=False)).headers.get("retry-after")

    assert [await at(0, 10**6), await at(30), await at(59), await at(60)] == ["60", "30", "1", None]
    assert [await at(61, 60), await at(63, 30), await at(80, 10), await at(81, 60)] == [None, None, "41", "42"]
    assert [await at(122), await at(123)] == ["1", None]


async def test_a_charge_that_is_sent_twice_counts_once(serve_app, engine, store_url):
    gateway = await serve_teams(serve_app, engine, store_url, teams(tokens_per_minute=100))

    def twice(_, apply):
        async def repeated(*arguments):
            await apply(*arguments)
            return await apply(*arguments)

        return repeated

    intercept_store(gateway, twice, "apply")
    await quota.spend(gateway.store.backend, "team", 15)
    assert await tokens_charged(gateway) == 15


async def test_a_burst_cannot_all_start_on_one_allowance(serve, engine, resume_event, monkeypatch):
    gateway = await serve()
    engine.will(Answer(["ok"], usage={"prompt_tokens": 10, "completion_tokens": 400_000}))
    await gateway.create(input="a")
    engine.default = Answer(["a", resume_event])
    held = [await start_stream(gateway, input="a") for _ in range(3)]
    assert "likely" in (await gateway.refused(429, input="a"))["message"]
    monkeypatch.setattr(quota, "WINDOW_SECONDS", 0)  # Those three are now long turns, which spend slowly.
    held.append(await start_stream(gateway, input="a"))
    resume_event.set()
    await asyncio.gather(*(rest() for rest in held))
