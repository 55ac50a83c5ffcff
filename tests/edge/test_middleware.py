"""The gateway inside another app: as middleware around a chat route, or mounted under a prefix."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import Mount, Route
from starlette.testclient import TestClient
from websockets.exceptions import InvalidStatus

from proxy import ResponsesMiddleware, Settings, create_app
from tests.support.api_calls import get_status, model_names, post_chat
from tests.support.chat_relay_app import chat_app
from tests.support.client import Client, after, text_of
from tests.support.engine import Answer
from tests.support.polling import wait_until_finished
from tests.support.processes import until
from tests.support.streams import start_stream
from tests.support.websocket import last_frame, open_websocket, send_turn


@pytest.fixture
def relay_app(engine):
    """A chat app that relays to the scripted engine, without the middleware."""
    return chat_app(engine.url)


@pytest.fixture
def serve_with_middleware(serve_app, sqlite_url):
    """Adds the middleware to an app and serves it. Returns its client."""

    async def start(app, **settings):
        app.add_middleware(ResponsesMiddleware, store=sqlite_url, **settings)
        return await serve_app(app)

    return start


def app_of(endpoint, **options):
    return Starlette(routes=[Route("/v1/chat/completions", endpoint, methods=["POST"])], **options)


async def plain_answer(request):
    if "messages" not in await request.json():
        return JSONResponse({}, 400)
    return JSONResponse({"choices": [{"message": {"content": "plain"}, "finish_reason": "stop"}]})


async def test_tokens_stream_as_they_come_and_chains_work(relay_app, serve_with_middleware, engine, resume_event):
    relay_app.add_middleware(GZipMiddleware, minimum_size=1)
    client = await serve_with_middleware(relay_app)
    engine.will(Answer(["one", resume_event, " two"]))
    rest = await start_stream(client, input="a")
    resume_event.set()
    await client.create(input="b", **after(await rest()))
    assert engine.said == [("user", "a"), ("assistant", "one two"), ("user", "b")]


async def test_a_disconnect_cancels_the_inner_request(serve_with_middleware):
    states = []

    async def never_answers(_):
        states.append("started")
        try:
            await asyncio.Event().wait()
        finally:
            states.append("cancelled")

    asking = asyncio.create_task((await serve_with_middleware(app_of(never_answers))).ask(input="a", stream=True))
    await until(lambda: states)
    asking.cancel()
    await until(lambda: states == ["started", "cancelled"])


async def test_the_apps_other_routes_are_untouched(relay_app, serve_with_middleware):
    for path in ("/health", "/v1/responses-archive"):
        relay_app.add_route(path, lambda _: PlainTextResponse("the app's own"))
    client = await serve_with_middleware(relay_app)
    assert {(await client.get(path)).text for path in ("/health", "/v1/responses-archive")} == {"the app's own"}
    assert (await post_chat(client)).json()["id"] == "chatcmpl-1"
    assert await get_status(client, "/metrics") == 404


async def test_background_turns_finish_before_the_apps_lifespan_ends(serve_with_middleware):
    order = []

    @asynccontextmanager
    async def lifespan(_):
        order.append("start")
        yield {"model": "loaded"}
        order.append("end")

    async def slow(request):
        if "messages" in await request.json():
            await asyncio.sleep(0.7)
            order.append(request.state.model)
        return await plain_answer(request)

    client = await serve_with_middleware(app_of(slow, lifespan=lifespan))
    response = await client.create(input="a", background=True)
    await client.stop()
    assert order == ["start", "loaded", "end"]
    assert text_of(await (await serve_with_middleware(app_of(slow))).retrieve(response)) == "plain"


@pytest.fixture(params=["auth inside", "auth outside"])
async def app_with_auth(request, relay_app, serve_app, sqlite_url):
    """An app whose HTTP middleware takes the keys in `keys`."""
    keys = {"ada", "bob"}

    async def auth(request, call_next):
        known = request.headers.get("authorization", "").removeprefix("Bearer ") in keys
        return await call_next(request) if known else JSONResponse({"error": "Unauthorized"}, 401)

    layers = [(BaseHTTPMiddleware, {"dispatch": auth}), (ResponsesMiddleware, {"store": sqlite_url})]
    for layer, options in layers if request.param == "auth inside" else reversed(layers):
        relay_app.add_middleware(layer, **options)
    client = await serve_app(relay_app)
    client.keys = keys
    return client


async def test_the_apps_auth_guards_every_turn_and_stored_response(app_with_auth, engine):
    ada = app_with_auth.with_key("ada")
    response = await ada.stream_to_end(input="a")
    path = f"/v1/responses/{response['id']}"
    assert (await get_status(ada, path), await get_status(app_with_auth.with_key("bob"), path)) == (200, 404)
    app_with_auth.keys.remove("ada")
    for stranger in (ada, app_with_auth.with_key(None)):
        for body in ({}, {"stream": True}, {"background": True}, after(response)):
            assert (await stranger.ask(input="b", **body)).status_code == 401
        for method, target in (("GET", path), ("DELETE", path), ("POST", "/v1/conversations")):
            assert (await stranger.request(method, target)).status_code == 401
    assert len(engine.requests) == 1


async def test_the_apps_auth_guards_websockets(app_with_auth, engine):
    with pytest.raises(InvalidStatus, match="401"):
        await open_websocket(app_with_auth.with_key("wrong"))
    async with open_websocket(app_with_auth.with_key("ada")) as socket:
        await send_turn(socket, input="a")
        assert text_of((await last_frame(socket))["response"]) == "ok"
        app_with_auth.keys.remove("ada")
        await send_turn(socket, input="b")
        assert (await last_frame(socket))["status"] == 401


async def test_background_turns_and_disconnects_work_beside_the_apps_auth(app_with_auth, engine, resume_event):
    ada = app_with_auth.with_key("ada")
    assert text_of(await wait_until_finished(ada, await ada.create(input="a", background=True))) == "ok"
    engine.will(Answer(["one", resume_event]))
    events = ada.events(input="a")
    response = (await anext(events))["response"]
    await events.aclose()
    await until(lambda: engine.abandoned)
    assert (await wait_until_finished(ada, response, through_errors=True))["status"] == "cancelled"


async def test_a_cookie_names_a_tenant(relay_app, serve_with_middleware):
    ada = await serve_with_middleware(relay_app)
    ada.headers["cookie"] = "session=ada"
    path = f"/v1/responses/{(await ada.create(input='a'))['id']}"
    assert (await ada.get(path, headers={"cookie": "session=bob"})).status_code == 404


async def test_the_app_can_name_the_tenant(relay_app, serve_with_middleware):
    client = await serve_with_middleware(
        relay_app, tenant=lambda scope: dict(scope["headers"]).get(b"x-user", b"").decode()
    )
    await client.refused(401, input="a")
    client.headers["x-user"] = "ada"
    path = f"/v1/responses/{(await client.create(input='a'))['id']}"
    assert (await client.get(path, headers={"authorization": "Bearer refreshed"})).status_code == 200
    assert (await client.get(path, headers={"x-user": "bob"})).status_code == 404


async def test_with_no_arguments_it_reads_the_environment(
    relay_app, serve_app, sqlite_url, monkeypatch, tmp_path, engine
):
    monkeypatch.setenv("RG_STORE", sqlite_url)
    monkeypatch.setenv("RG_ALIAS", "codex-*=m")
    relay_app.add_middleware(ResponsesMiddleware)
    await (await serve_app(relay_app)).create(model="codex-auto-review", input="a")
    assert engine.last["model"] == "m" and (tmp_path / "store.db").exists()


async def test_an_app_that_raises_fails_one_turn(serve_with_middleware):
    async def fragile(request):
        if b"poison" in await request.body():
            raise RuntimeError("a secret")
        return await plain_answer(request)

    client = await serve_with_middleware(app_of(fragile))
    reply = await client.ask(input="poison")
    assert reply.status_code >= 500 and "secret" not in reply.text and "--upstream" not in reply.text
    assert text_of(await client.stream_to_end(input="a")) == "plain"


def test_it_works_under_a_test_client_that_starts_a_loop_for_each_request(sqlite_url):
    app = app_of(plain_answer)
    app.add_middleware(ResponsesMiddleware, store=sqlite_url)
    client = TestClient(app)
    first = client.post("/v1/responses", json={"model": "m", "input": "a"}).json()
    assert client.get(f"/v1/responses/{first['id']}").json() == first
    assert text_of(client.post("/v1/responses", json={"model": "m", "input": "b", **after(first)}).json()) == "plain"


async def test_a_wrapped_app_works_under_a_prefix(serve_app, sqlite_url):
    wrapped = ResponsesMiddleware(app_of(plain_answer), store=sqlite_url)
    client = Client((await serve_app(Starlette(routes=[Mount("/llm", wrapped)]))).url + "/llm")
    assert text_of(await client.retrieve(await client.create(input="a"))) == "plain"


@pytest.mark.parametrize("with_lifespan", [True, False])
async def test_create_app_works_under_a_prefix(serve_app, engine, sqlite_url, with_lifespan):
    gateway = create_app(Settings(upstream=[engine.url], store=sqlite_url))
    outer = Starlette(routes=[Mount("/llm", gateway)], lifespan=gateway.lifespan if with_lifespan else None)
    client = Client((await serve_app(outer)).url + "/llm")
    first = await client.stream_to_end(input="a")
    assert await client.retrieve(first) == first
    assert (await model_names(client), (await post_chat(client)).status_code) == ({"m"}, 200)
    async with open_websocket(client) as socket:
        await send_turn(socket, input="b", **after(first))
        assert (await last_frame(socket))["type"] == "response.completed"
    await gateway.aclose()
