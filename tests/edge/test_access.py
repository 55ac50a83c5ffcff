"""Keys, tenants and origins."""

import pytest

from tests.support.client import after
from tests.support.metrics import METRICS_FLAGS, scrape

PAGE = "https://chat.example"


async def assert_hidden(response, stranger):
    path = f"/v1/responses/{response['id']}"
    for method, route in (("GET", path), ("GET", f"{path}/input_items"), ("DELETE", path), ("POST", f"{path}/cancel")):
        assert (await stranger.request(method, route)).status_code == 404
    assert (await stranger.refused(input="b", **after(response)))["code"] == "previous_response_not_found"
    assert (await stranger.refused(input=[{"id": response["output"][0]["id"]}]))["code"] == "item_not_found"


async def test_without_keys_each_credential_is_a_tenant(gateway, engine):
    response = await gateway.create(input="private")
    await gateway.create(input="warm the caches", **after(response))
    assert engine.headers[0]["authorization"] == f"Bearer {gateway.key}"
    for key in ("another", None):
        await assert_hidden(response, gateway.with_key(key))
    assert await gateway.retrieve(response) == response


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/v1/responses", {"input": "a"}),
        ("POST", "/v1/responses", {"input": "a", "generate": False}),
        ("POST", "/v1/responses/input_tokens", {"input": "a"}),
        ("GET", "/v1/responses/resp_" + "0" * 48, None),
        ("POST", "/v1/embeddings", {"input": "a"}),
    ],
)
async def test_without_keys_the_engine_judges_every_route(gateway, engine, method, path, body):
    engine.keys = [gateway.key]
    assert (await gateway.with_key("wrong").request(method, path, json=body)).status_code == 401


async def test_with_keys_a_tenant_is_a_name_and_its_key_goes_no_further(start_gateway, engine):
    keys = [word for pair in ("a:old-key", "a:new-key", "b:other-key") for word in ("--api-key", pair)]
    gateway = start_gateway(*keys, "--upstream-api-key", "engine-key", "--log-level", "debug", *METRICS_FLAGS)
    response = await gateway.with_key("old-key").create(input="a private prompt")
    rotated = await gateway.with_key(None).ok(
        "GET", f"/v1/responses/{response['id']}", headers={"x-api-key": "new-key"}
    )
    assert rotated == response
    await assert_hidden(response, gateway.with_key("other-key"))

    for key in (None, "old", "a:old-key", "engine-key"):
        stranger = gateway.with_key(key)
        assert (await stranger.refused(401, input="a"))["code"] == "invalid_api_key"
        paths = ("/v1/models", "/health", "/ready")
        assert [(await stranger.get(path)).status_code for path in paths] == [401, 200, 200]
    assert [headers["authorization"] for headers in engine.headers] == ["Bearer engine-key"]
    told = gateway.server.log + await scrape(gateway)
    assert not any(secret in told for secret in ("old-key", "new-key", "engine-key", "private prompt"))


@pytest.mark.parametrize("origin", [PAGE, "null", "http://127.0.0.1:1"])
async def test_a_foreign_page_is_refused(gateway, engine, origin):
    for method in ("POST", "OPTIONS"):
        reply = await gateway.request(method, "/v1/responses", json={"input": "a"}, headers={"origin": origin})
        assert (reply.status_code, reply.headers.get("access-control-allow-origin")) == (403, None)
    assert not engine.requests


async def test_an_allowed_page_passes_its_preflight_and_can_read_errors(start_gateway):
    gateway = start_gateway("--allow-origin", f"{PAGE}/", "--api-key", "team:test-key")
    asking = {"origin": PAGE, "access-control-request-headers": "authorization, x-stainless-os"}
    preflight = await gateway.with_key(None).options("/v1/responses", headers=asking)
    assert preflight.headers["access-control-allow-headers"] == asking["access-control-request-headers"]
    assert preflight.is_success and "POST" in preflight.headers["access-control-allow-methods"]
    for body, status in (({"input": "a", "stream": True}, 200), ({}, 400)):
        reply = await gateway.post("/v1/responses", json=body, headers={"origin": PAGE})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, PAGE)
    assert (await gateway.get("/v1/models", headers={"origin": f"{PAGE}.other.example"})).status_code == 403


async def test_a_wrong_key_never_reaches_an_mcp_server_however_the_tool_is_spelled(start_gateway, engine):
    engine.keys = ["right"]
    gateway = start_gateway("--mcp-allow", f"{engine.url}/mcp").with_key("wrong")
    tool = f'{{"type": "\\u006dcp", "server_label": "s", "server_url": "{engine.url}/mcp"}}'
    reply = await gateway.post("/v1/responses", content=f'{{"model": "m", "input": "a", "tools": [{tool}]}}')
    assert reply.status_code == 401
    assert "/mcp" not in engine.paths
