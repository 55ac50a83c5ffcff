"""The ways to reach a server: its URL, its key's header, a proxy, and its names for models."""

import base64
import logging

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from proxy.settings import SettingsError, load_settings
from tests.support.api_calls import post_chat
from tests.support.client import text_of
from tests.support.processes import free_port

ANSWER = {"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}]}
AZURE = "/openai/deployments/d"


class Server(TestServer):
    """Serves the API beneath `root`. As a proxy, it answers for whichever host a request names."""

    def __init__(self, root, *, lists=True, status=200):
        self.requests = []

        async def handle(request):
            self.requests.append(request)
            routes = {f"{root}/chat/completions": ANSWER} | ({f"{root}/models": [{"id": "m"}]} if lists else {})
            return web.json_response(routes.get(request.path), status=status if request.path in routes else 404)

        app = web.Application()
        app.router.add_route("*", "/{path:.*}", handle)
        super().__init__(app)

    def at(self, path=""):
        return f"http://127.0.0.1:{self.port}{path}"


@pytest.mark.parametrize(
    ("given", "root", "lists"),
    [
        ("", "/v1", False),
        ("/v1/chat/completions", "/v1", False),
        ("/prefix", "/prefix/v1", False),
        ("/openai/v1/", "/openai/v1", False),
        ("/api/paas/v4", "/api/paas/v4", False),
        ("/v1beta/openai/chat/completions", "/v1beta/openai", False),
        ("/v2/models/x/v1", "/v2/models/x/v1", False),
        ("/chat/completions", "", False),
        ("/chat/completions", "/v1", True),
        ("/v2/team", "/v2/team/v1", True),
        ("/inference", "/inference", True),
    ],
)
async def test_the_api_is_found_beneath_any_base_url(serve_gateway, given, root, lists):
    async with Server(root, lists=lists) as server:
        gateway = await serve_gateway(server.at(given))
        assert text_of(await gateway.create(input="a")) == "ok"
        assert (await post_chat(gateway)).json() == ANSWER


@pytest.mark.parametrize("own_key", [None, "k"])
async def test_an_azure_deployment_gets_its_query_and_header(serve_gateway, caplog, own_key):
    caplog.set_level(logging.INFO, "responses_gateway")
    async with Server(AZURE, lists=False) as server:
        url = server.at(f"{AZURE}/chat/completions?api-version=2024-10-21&code=s3cret")
        gateway = (await serve_gateway(url, upstream_api_key=own_key)).with_key("k")
        await gateway.create(input="a")
        assert dict(server.requests[-1].query) == {"api-version": "2024-10-21", "code": "s3cret"}
        assert server.requests[-1].headers["api-key"] == "k"
        await gateway.ok("POST", "/v1/chat/completions?beta=1", json={"model": "m"})
        assert list(server.requests[-1].query) == ["beta", "api-version", "code"]
        told = caplog.text + (await gateway.get("/metrics")).text
        assert AZURE in told and "s3cret" not in told


async def test_a_key_in_x_api_key_reaches_an_engine_that_takes_only_a_bearers(serve_gateway, engine):
    engine.keys = ["k"]
    gateway = await serve_gateway(engine)
    del gateway.headers["authorization"]
    for key, status in (("wrong", 401), ("k", 200)):
        gateway.headers["x-api-key"] = key
        assert [(await gateway.ask(input="a")).status_code, (await post_chat(gateway)).status_code] == [status] * 2


async def test_an_engine_is_reached_through_its_own_proxy(serve_gateway, engine):
    async with Server("/v1") as proxy:
        login = proxy.at().replace("//", "//ada:p%40ss@")
        gateway = await serve_gateway(engine=[{"url": engine.url, "proxy": login}])
        assert text_of(await gateway.create(input="a")) == "ok"
        assert proxy.requests[-1].headers["proxy-authorization"] == f"Basic {base64.b64encode(b'ada:p@ss').decode()}"
        assert (str(proxy.requests[-1].url), engine.paths) == (f"{engine.url}/v1/chat/completions", [])


@pytest.mark.parametrize(("scheme", "is_up"), [("http", True), ("https", True), ("http", False)])
async def test_a_proxy_that_fails_is_named_without_its_password(serve_gateway, caplog, scheme, is_up):
    async with Server("/v1", status=407) as proxy:
        login = f"http://ada:s3cret@127.0.0.1:{proxy.port if is_up else free_port()}"
        gateway = await serve_gateway(engine=[{"url": f"{scheme}://127.0.0.1:{proxy.port}", "proxy": login}])
        message = (await gateway.refused(503, input="a"))["message"]
        assert "its proxy" in message and "s3cret" not in message + caplog.text + repr(gateway.fleet.settings)


@pytest.mark.parametrize("proxy", ["socks5://ada:s3cret@proxy:1", "http://ada:s3cret/x@proxy:1"])
def test_a_bad_proxy_is_refused_without_its_password(proxy):
    with pytest.raises(SettingsError, match="give a URL such as") as refusal:
        load_settings({"engine": [{"url": "a:1", "proxy": proxy}]})
    assert "s3cret" not in str(refusal.value)


async def test_ollamas_latest_tag_is_implied_in_a_mixed_fleet(serve_gateway, engine, start_engine):
    ollama = start_engine("llama3:latest", "phi:mini")
    ollama.routes["/api/version"] = lambda _: {"version": "0.24.0"}
    gateway = await serve_gateway(engine, ollama)
    assert (await gateway.create(model="llama3", input="a"))["model"] == ollama.last["model"] == "llama3"
    await gateway.refused(404, model="phi", input="a")
