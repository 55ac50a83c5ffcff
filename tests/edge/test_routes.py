"""The route table: every route is closed unless it says otherwise, in both modes."""

import re
from functools import partial

import pytest
from starlette.responses import PlainTextResponse
from websockets.exceptions import InvalidStatus

from proxy import ResponsesMiddleware, Settings
from proxy.edge.app import GatewayApp
from proxy.edge.endpoint import WEBSOCKET, Route
from proxy.edge.gateway import Gateway
from proxy.edge.routes import RESPONSES_API, STANDALONE
from tests.support.client import KEY
from tests.support.websocket import open_websocket

OPEN = re.compile(r"/health|/ready|/inspect(/\w+\.(css|js))?")


async def status_of(client, route):
    if route.method == WEBSOCKET:
        with pytest.raises(InvalidStatus) as refusal:
            await open_websocket(client)
        return refusal.value.response.status_code
    body = {"json": {"model": "m", "input": "a", "messages": []}} if route.method == "POST" else {}
    return (await client.request(route.method, re.sub(r"{.*?}", "m", route.path), **body)).status_code


async def test_without_a_key_only_the_probes_and_the_inspectors_files_answer(serve_gateway, engine):
    gateway = await serve_gateway(engine, api_key=[f"team:{KEY}"], metrics_key="metrics")
    for route in STANDALONE:
        assert await status_of(gateway.with_key(None), route) == (200 if OPEN.fullmatch(route.path) else 401), route
    assert not engine.requests


async def test_as_middleware_every_route_is_closed_to_whom_the_app_refuses(serve_app, sqlite_url):
    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            for stage in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{stage}.complete"})
        else:
            await PlainTextResponse("", 401 if scope["path"] == "/v1/chat/completions" else 418)(scope, receive, send)

    client = await serve_app(ResponsesMiddleware(app, store=sqlite_url))
    for route in STANDALONE:
        if route.path != "/v1/chat/completions":
            assert await status_of(client, route) == (401 if route in RESPONSES_API else 418), route


async def test_a_route_that_declares_nothing_has_the_engine_check_the_key_first(serve_app, engine, sqlite_url):
    async def secret(request, gateway):
        return PlainTextResponse("secret")

    engine.keys, settings = [KEY], Settings(upstream=[engine.url], store=sqlite_url)
    client = await serve_app(GatewayApp(partial(Gateway, settings), [Route("GET", "/new", secret)]))
    assert (await client.with_key("wrong").get("/new")).status_code == 401
    assert (await client.get("/new")).text == "secret"
