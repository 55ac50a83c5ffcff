"""Which engine serves which model."""

import socket

import pytest

from tests.support.api_calls import model_names, post_chat
from tests.support.engine import Refusal
from tests.support.polling import create_when_accepted, wait_for_status
from tests.support.processes import free_port, until


async def test_models_are_the_union_and_requests_go_where_theirs_is(serve_gateway, start_engine):
    small, large = start_engine("m", "both"), start_engine("org/large:8b", "both")
    gateway = await serve_gateway(small, large)
    assert await model_names(gateway) == {"m", "both", "org/large:8b"}
    for number in range(5):
        await gateway.create(model="org/large:8b", input=str(number))
        await post_chat(gateway, model="org/large:8b", prompt_cache_key=str(number))
    assert (len(small.requests), len(large.requests)) == (0, 10)
    assert (await gateway.refused(404, model="absent", input="a"))["code"] == "model_not_found"
    assert (await post_chat(gateway, model="absent")).status_code == 404


async def test_a_model_that_was_just_loaded_is_found_at_once(serve_gateway, start_engine):
    one, two = start_engine("m"), start_engine("other")
    gateway = await serve_gateway(one, two, probe_interval=600)
    two.models.append("adapter")
    await gateway.create(model="adapter", input="a")
    assert two.last["model"] == "adapter"


async def test_any_name_goes_when_all_engines_serve_the_same(serve_gateway, three_engines):
    await (await serve_gateway(*three_engines)).create(model="whatever", input="a")
    assert [request["model"] for engine in three_engines for request in engine.requests] == ["whatever"]


async def test_aliases_map_names_and_a_wildcard_does_not_hide_a_served_model(serve_gateway, start_engine):
    engine = start_engine("m", "gpt-oss")
    gateway = await serve_gateway(engine, alias=["codex-auto-review=m", "gpt-*=m"])
    for name, served in (("codex-auto-review", "m"), ("gpt-5.1", "m"), ("gpt-oss", "gpt-oss")):
        await gateway.create(model=name, input="a")
        await post_chat(gateway, model=name)
        assert [request["model"] for request in engine.requests[-2:]] == [served, served]
    assert await model_names(gateway) == {"m", "gpt-oss", "codex-auto-review"}


async def test_a_known_model_whose_engines_are_away_is_a_503(serve_gateway, start_engine):
    stays, leaves = start_engine("m"), start_engine("seen")
    absent = [{"url": f"http://127.0.0.1:{free_port()}", "models": ["declared"]}]
    gateway = await serve_gateway(stays, leaves, engine=absent)
    leaves.close()
    for model in ("seen", "declared") * 2:
        for reply in (await gateway.ask(model=model, input="a"), await post_chat(gateway, model=model)):
            assert (reply.status_code, "retry-after" in reply.headers) == (503, True)
    assert not stays.requests


async def test_it_starts_before_its_engine(serve_gateway, start_engine):
    port = free_port()
    gateway = await serve_gateway(f"127.0.0.1:{port}")
    await wait_for_status(gateway, "/health", 200)
    await wait_for_status(gateway, "/ready", 503)
    await gateway.refused(503, input="a")
    start_engine(port=port)
    await wait_for_status(gateway, "/ready", 200)
    await gateway.create(input="a")


async def test_each_engine_has_its_own_key_and_ca_bundle(serve_gateway, start_engine, certificate):
    secure, plain = start_engine("secure", ssl_context=certificate.server_context()), start_engine("plain")
    secure.keys, plain.keys = ["own"], ["shared"]
    trusting = [{"url": secure.url, "api_key": "own", "ca_bundle": certificate.ca}]
    gateway = await serve_gateway(plain, engine=trusting, upstream_api_key="shared")
    for model in ("secure", "plain"):
        await gateway.create(model=model, input="a")
    await (await serve_gateway(secure, upstream_api_key="own")).refused(503, model="secure", input="a")
    assert len(secure.requests) == 1


async def test_an_engines_cookie_is_not_passed_to_the_next_caller(serve_gateway, engine):
    gateway = await serve_gateway(f"http://localhost:{engine.port}")
    engine.will(Refusal(400, headers={"set-cookie": "session=first"}))
    await gateway.refused(400, input="a")
    await gateway.create(input="a")
    assert "cookie" not in engine.headers[-1]


@pytest.fixture
def pool_addresses(monkeypatch):
    """The loopback addresses that `pool.test` resolves to."""
    addresses, real = [], socket.getaddrinfo

    def resolve(host, *more, **options):
        if host != "pool.test":
            return real(host, *more, **options)
        if not addresses:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [entry for address in addresses for entry in real(address, *more, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return addresses


async def test_a_pool_follows_dns(serve_gateway, start_engine, pool_addresses):
    first = start_engine()
    second = start_engine(host="127.0.0.2", port=first.port)
    gateway = await serve_gateway(f"dns+http://pool.test:{first.port}", probe_interval=0.05)
    await gateway.refused(503, input="a")

    async def served_by(*addresses):
        pool_addresses[:] = addresses
        names = [f"http://{address}:{first.port}" for address in addresses]
        await until(lambda: [engine.name for engine in gateway.fleet.engines if engine.healthy] == names)
        first.reset(), second.reset()
        for number in range(24):
            await gateway.create(input=str(number), store=False)
        return bool(first.requests), bool(second.requests)

    assert await served_by("127.0.0.1") == (True, False)
    assert await served_by("127.0.0.1", "127.0.0.2") == (True, True)
    assert await served_by("127.0.0.2") == (False, True)
    assert second.headers[-1]["host"] == f"pool.test:{first.port}"


async def test_a_dns_outage_does_not_empty_the_pool(serve_gateway, engine, pool_addresses):
    pool_addresses.append("127.0.0.1")
    gateway = await serve_gateway(f"dns+http://pool.test:{engine.port}", probe_interval=0.02)
    pool_addresses.clear()
    probes = len(engine.paths)
    await until(lambda: len(engine.paths) > probes + 5)
    await gateway.create(input="a")


async def test_a_pool_over_tls_checks_the_name(serve_gateway, start_engine, certificate):
    engine = start_engine(ssl_context=certificate.server_context())
    gateway = await serve_gateway(engine=[{"url": f"dns+https://localhost:{engine.port}", "ca_bundle": certificate.ca}])
    await create_when_accepted(gateway, input="a")
    assert engine.headers[-1]["host"] == f"localhost:{engine.port}"


async def test_a_probe_is_not_charged_to_the_request_that_began_it(serve_gateway, start_engine):
    adapters = start_engine(*(f"lora{number}" for number in range(300)), card={"root": "x" * 600})
    gateway = await serve_gateway(adapters, start_engine("other"), api_key=["team:test-key"])
    gateway.memory.limit.add("team", gateway.memory.limit.most_for_one - 200_000)
    assert (await gateway.refused(404, input="a", model="unknown"))["code"] == "model_not_found"
