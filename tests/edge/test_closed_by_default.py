"""What a stranger, or a page that has pointed its own name at the gateway, can read."""

import re

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from proxy import Settings
from proxy.edge.endpoint import WEBSOCKET
from proxy.edge.origins import OriginPolicy
from proxy.edge.routes import STANDALONE
from proxy.wire.errors import ApiError
from tests.support.client import KEY

LOOPBACK, POD = "127.0.0.1", "10.0.0.7"
CURL = {"user-agent": "curl/8"}
NODE = {"user-agent": "node", "accept-language": "*", "sec-fetch-mode": "cors"}
PAGE = {"user-agent": "Mozilla/5.0", "accept-language": "en"}
SECURE_PAGE = PAGE | {"sec-fetch-site": "same-origin", "sec-fetch-mode": "cors"}
PROXY = {"x-forwarded-for": "203.0.113.9", "x-forwarded-proto": "https"}
DISGUISED_PAGE = CURL | {"accept-language": ""} | PROXY


def is_served(host, address, headers, has_keys=False, **settings):
    sent = {name.encode(): value.encode() for name, value in (headers | {"host": host}).items()}
    try:
        OriginPolicy(Settings(**settings), has_keys=has_keys).check_host({"server": (address, 8088)}, sent)
    except ApiError:
        return False
    return True


@pytest.mark.parametrize(
    ("host", "address", "headers"),
    [
        ("localhost:8088", LOOPBACK, SECURE_PAGE),
        ("LOCALHOST.", LOOPBACK, SECURE_PAGE),
        ("[::1]:8088", "::1", SECURE_PAGE),
        ("192.168.1.4:8088", POD, PAGE),
        ("", LOOPBACK, CURL),
        ("gateway:8088", POD, NODE),
        ("workstation:8088", LOOPBACK, CURL),
        ("host.docker.internal:8088", LOOPBACK, CURL),
        ("responses-gateway.llm.svc.cluster.local", POD, CURL),
        ("gpu.corp.example.com:8088", POD, CURL),
        ("llm.example.com", LOOPBACK, NODE | PROXY),
        ("llm.example.com", LOOPBACK, SECURE_PAGE | PROXY),
    ],
)
def test_ordinary_uses_need_no_flag(host, address, headers):
    assert is_served(host, address, headers)


@pytest.mark.parametrize("address", [LOOPBACK, POD])
@pytest.mark.parametrize("headers", [PAGE, SECURE_PAGE, DISGUISED_PAGE])
@pytest.mark.parametrize("host", ["page.example:8088", "127.0.0.1.page.example", "page-localhost", "page.local"])
def test_a_page_under_its_own_name_is_refused_unless_it_is_allowed_or_needs_a_key(host, address, headers):
    assert not is_served(host, address, headers, allow_origin=["https://other.example"])
    assert is_served(host, address, headers, has_keys=True)
    assert is_served(host, address, headers, allow_origin=[f"http://{host}"])
    assert is_served(host, address, headers, allow_origin=["*"])


async def test_a_rebound_page_reads_no_route(gateway, engine):
    for route in (route for route in STANDALONE if route.method != WEBSOCKET):
        reply = await gateway.request(route.method, re.sub(r"{.*?}", "m", route.path), headers={"host": "page.example"})
        assert (reply.status_code, reply.json()["error"]["code"]) == (403, "host_not_allowed"), route
    port = gateway.base_url.port
    for origin in (None, "http://page.example"):
        with pytest.raises(InvalidStatus, match="403"):
            await connect("ws://page.example/v1/responses", host=LOOPBACK, port=port, origin=origin, proxy=None)
    assert not engine.requests


async def test_with_keys_the_metrics_are_closed_even_to_a_tenant(serve_gateway, engine):
    gateway = await serve_gateway(engine, api_key=[f"team:{KEY}"])
    for client in (gateway, gateway.with_key(None)):
        reply = await client.get("/metrics")
        assert reply.status_code == 401 and "--metrics-key" in reply.text


async def test_with_no_keys_the_metrics_hold_no_tokens_and_no_engines(gateway, engine):
    await gateway.create(input="a")
    samples = [line for line in (await gateway.get("/metrics")).text.splitlines() if not line.startswith("#")]
    assert any(line.startswith("rg_turns_total") for line in samples)
    assert not [line for line in samples if "rg_tokens" in line or engine.url.removeprefix("http://") in line]
