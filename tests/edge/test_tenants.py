"""What a tenant may use, and who a sign-on proxy may speak for."""

import pytest

from tests.support.api_calls import get_status, model_names, post_chat
from tests.support.client import after
from tests.support.engine import Answer
from tests.support.polling import create_when_accepted, wait_until_finished
from tests.support.processes import until


def team(**policy):
    return {"team": {"keys": ["test-key"], **policy}, "free": {"keys": ["free"]}}


async def test_a_tenant_sees_and_uses_only_its_models(serve_gateway, start_engine):
    engine = start_engine("m", "m-large", "secret")
    gateway = await serve_gateway(engine, tenant=team(models=["m*"]), alias=["mask=secret"])
    assert await model_names(gateway) == {"m", "m-large"}
    for model in ("secret", "mask", "m-unlisted"):
        assert "secret" not in (await gateway.refused(404, model=model, input="a"))["message"].split("These")[1]
        assert (await post_chat(gateway, model=model)).status_code == 404
    assert not engine.requests
    await gateway.create(model="m-large", input="a")
    await gateway.with_key("free").create(model="secret", input="a")


async def test_no_second_spelling_of_model_reaches_the_engine(serve_gateway, start_engine):
    """Go's JSON decoder, and so Ollama, takes `Model` for `model`."""
    engine = start_engine("m", "secret")
    await post_chat(await serve_gateway(engine, tenant=team(models=["m"])), Model="secret")
    assert "secret" not in str(engine.requests)


async def test_a_form_cannot_hide_its_model(serve_gateway, start_engine):
    engine, forms = start_engine("m", "secret"), []
    engine.routes["/v1/audio/transcriptions"] = lambda form: forms.append(form) or {"text": "a"}
    gateway = await serve_gateway(engine, tenant=team(models=["m"]))
    for parameters, model in (('name="model"', "m"), ('name="model"', "secret"), ('x=y; name="model"', "secret")):
        form = f"--b\r\nContent-Disposition: form-data; {parameters}\r\n\r\n{model}\r\n--b--\r\n"
        headers = {"content-type": "multipart/form-data; boundary=b"}
        await gateway.post("/v1/audio/transcriptions", content=form, headers=headers)
    assert [b"secret" in form for form in forms] == [False]


async def test_a_tenant_gets_no_sooner_priority_than_its_own(serve_gateway, engine):
    gateway = await serve_gateway(engine, tenant=team(priority=5))
    assert (await gateway.refused(input="a", priority=4))["param"] == "priority"
    assert (
        (await post_chat(gateway, priority=4)).status_code
        == (await post_chat(gateway, priority="4")).status_code
        == 400
    )
    for asked in ({"priority": 9}, {}):
        await gateway.create(input="a", **asked)
        await post_chat(gateway, **asked)
    assert [request.get("priority") for request in engine.requests] == [9, 9, 5, 5]


async def in_background(client):
    await wait_until_finished(client, await client.create(input="a", background=True))


async def charged(client):
    """An answer waits only briefly for its count to be stored. A warm-up spends nothing."""

    async def is_refused():
        return (await client.ask(input="a", generate=False, store=False)).status_code == 429

    await until(is_refused)


SPENDERS = {
    "json": lambda client: client.create(input="a", store=False),
    "sse": lambda client: client.stream_to_end(input="a"),
    "background": in_background,
    "chat": post_chat,
    "chat stream": lambda client: post_chat(client, stream=True),
    "embeddings": lambda client: client.post("/v1/embeddings", json={"model": "m", "input": "a"}),
}


@pytest.mark.parametrize("spender", SPENDERS)
async def test_tokens_per_minute_are_counted_across_replicas(serve_gateway, engine, store_url, spender):
    one, two = [await serve_gateway(engine, store=store_url, tenant=team(tokens_per_minute=100)) for _ in range(2)]
    engine.default = Answer(["ok"], usage={"prompt_tokens": 60, "completion_tokens": 10})
    engine.routes["/v1/embeddings"] = lambda _: {"data": [], "usage": {"prompt_tokens": 70, "total_tokens": 70}}
    for replica in (one, two):
        await SPENDERS[spender](replica)
    await charged(one)
    for reply in (await one.ask(input="a"), await post_chat(two)):
        assert reply.status_code == 429 and 1 <= int(reply.headers["retry-after"]) <= 60
    await one.with_key("free").create(input="a")


async def test_a_stream_that_is_left_before_its_usage_is_still_counted(serve_gateway, engine, resume_event):
    gateway = await serve_gateway(engine, tenant=team(tokens_per_minute=100))
    engine.will(Answer(["a", resume_event]))
    response = (await anext(events := gateway.events(input="word " * 1000)))["response"]
    await events.aclose()
    await wait_until_finished(gateway, response, through_errors=True)
    await charged(gateway)
    await gateway.refused(429, input="a")


async def test_the_usage_chunk_reaches_only_a_client_that_asked_for_it(serve_gateway, engine):
    gateway = await serve_gateway(engine, tenant=team(tokens_per_minute=1000))
    assert "usage" not in (await post_chat(gateway, stream=True)).text
    assert "usage" in (await post_chat(gateway, stream=True, stream_options={"include_usage": True})).text


async def test_the_sign_on_header_is_believed_only_from_the_proxy(serve_gateway, engine):
    gateway = await serve_gateway(engine, tenant=team(sign_on_proxy=True), tenant_header="X-User")

    def signed_on(key, name, token="first"):
        client = gateway.with_key(token)
        client.headers.update({"x-api-key": key, "x-user": name})
        return client

    response = await signed_on("test-key", "ada").create(input="a")
    await signed_on("test-key", "ada", "refreshed").create(input="b", **after(response))
    path = f"/v1/responses/{response['id']}"
    others = [signed_on("test-key", "bob"), signed_on("free", "ada"), signed_on("wrong", "ada"), gateway]
    assert [await get_status(client, path) for client in others] == [404, 404, 401, 401]
    assert (await gateway.get(path, headers=[("x-user", "ada"), ("x-user", "bob")])).status_code == 401
    free = await signed_on("free", "ada").create(input="a")
    assert await gateway.with_key("free").retrieve(free) == free
    assert not {"authorization", "x-api-key", "x-user"} & {name.lower() for name in engine.headers[-1]}


async def test_a_wrong_key_learns_no_model_names_from_a_locked_engine(serve_gateway, start_engine):
    one, two = start_engine("hidden-one"), start_engine("hidden-two")
    one.keys = two.keys = ["test-key"]
    gateway = await serve_gateway(one, two)
    await create_when_accepted(gateway, model="hidden-two", input="a")
    assert (len(one.requests), len(two.requests)) == (0, 1)
    stranger = gateway.with_key("wrong")
    for reply in (await stranger.get("/v1/models"), await stranger.ask(model="guess", input="a")):
        assert "hidden" not in reply.text
