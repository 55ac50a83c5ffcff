"""The engines are started with `--api-key`, and are the judge of it unless the gateway has keys of its own."""

import pytest

from tests.real_engines.servers import ENGINE_KEY
from tests.real_engines.steps import SHORT
from tests.support.client import Client, text_of
from tests.support.processes import GatewayServer


async def test_a_forwarded_key_lists_the_engines_models(sdk):
    assert [model.id async for model in sdk.models.list()] == ["m"]


@pytest.mark.parametrize("key", ["wrong-key", None])
async def test_a_key_that_the_engine_refuses_opens_nothing(client, key):
    stored = await client.create(**SHORT, input="Hello.")

    async with client.with_key(key) as stranger:
        assert (await stranger.refused(401, input="Hello."))["code"] == "invalid_api_key"
        assert (await stranger.get(f"/v1/responses/{stored['id']}")).status_code == 401


def gateway_with_keys(folder, engine, upstream_key):
    flags = ("--upstream", engine.url, "--api-key", "team:team-key", "--upstream-api-key", upstream_key)
    return GatewayServer(folder, *flags, ready=upstream_key == ENGINE_KEY)


async def test_the_upstream_key_is_sent_in_place_of_the_callers(real_engine, tmp_path):
    with gateway_with_keys(tmp_path, real_engine, ENGINE_KEY) as gateway:
        async with Client(gateway.url, "team-key") as member, Client(gateway.url, ENGINE_KEY) as stranger:
            assert text_of(await member.create(**SHORT, input="Hello."))
            await stranger.refused(401, input="Hello.")


async def test_a_wrong_upstream_key_is_not_blamed_on_the_caller(real_engine, tmp_path):
    with gateway_with_keys(tmp_path, real_engine, "wrong-key") as gateway:
        async with Client(gateway.url, "team-key") as member:
            assert (await member.refused(502, input="Hello."))["code"] == "engine_refused_key"
