"""The model list."""

import pytest

from tests.support.engine import Refusal, ScriptedEngine


async def test_the_model_list_is_also_a_catalogue_with_real_context_lengths(start_gateway):
    with ScriptedEngine(["org/big", "small"], card={"owned_by": "vllm", "max_model_len": 16000}) as engine:
        gateway = start_gateway(engines=[engine])
        listing = await gateway.ok("GET", "/v1/models?client_version=1.0")
        assert [card["id"] for card in listing["data"]] == ["org/big", "small"]
        assert {card["slug"]: card["context_window"] for card in listing["models"]} == {
            "org/big": 16000,
            "small": 16000,
        }
        assert await gateway.ok("GET", "/v1/models/org/big") == listing["data"][0]
        assert (await gateway.get("/v1/models/other")).status_code == 404
        assert (await gateway.refused(input="a", model=None))["param"] == "model"


async def catalogue(gateway, field):
    return {entry["slug"]: entry[field] for entry in (await gateway.ok("GET", "/v1/models"))["models"]}


async def test_aliases_are_listed_and_can_be_retrieved(serve_gateway, start_engine):
    engine = start_engine("qwen:latest", "org/big", card={"max_model_len": 16000})
    alias = {"team/fast": "org/big", "short": "qwen", "any": "unlisted", "gpt-*": "org/big"}
    tables = {"small": {"alias_of": "org/big", "context_length": 4000}, "no-such": {"context_length": 1}}
    gateway = await serve_gateway(engine, alias=alias, model=tables)
    windows = dict.fromkeys(("qwen:latest", "org/big", "team/fast", "short"), 16000) | {"any": None, "small": 4000}
    assert await catalogue(gateway, "context_window") == windows
    async with gateway.sdk() as sdk:
        assert [card.id async for card in sdk.models.list()] == list(windows)
        for name in (*windows, "gpt-4o", "qwen"):
            assert (await sdk.models.retrieve(name)).id == name
    small = await gateway.ok("GET", "/v1/models/small")
    assert small["max_model_len"] == small["context_length"] == 4000
    assert (await gateway.get("/v1/models/no-such")).status_code == 404


async def test_an_alias_that_no_engine_would_take_is_not_listed(serve_gateway, start_engine):
    gateway = await serve_gateway(start_engine("a"), start_engine("b"), alias={"fast": "c"})
    assert list(await catalogue(gateway, "slug")) == ["a", "b"]
    assert (await gateway.get("/v1/models/fast")).status_code == 404


@pytest.mark.parametrize(
    ("kind", "card", "route", "answer", "sees"),
    [
        ("generic", {}, "", None, True),
        ("generic", {"architecture": {"input_modalities": ["text"]}}, "", None, False),
        ("generic", {"input_modalities": ["text", "image"]}, "", None, True),
        ("generic", {"capabilities": {"vision": False}}, "", None, False),
        ("llama.cpp", {}, "/props", {"modalities": {"vision": False}}, False),
        ("llama.cpp", {}, "/props", {"modalities": {"vision": True}}, True),
        ("llama.cpp", {}, "/props", Refusal(503), True),
        ("ollama", {}, "/api/show", {"capabilities": ["completion"]}, False),
        ("ollama", {}, "/api/show", {"capabilities": ["completion", "vision"]}, True),
        ("sglang", {}, "/get_model_info", {"has_image_understanding": False}, False),
        ("vllm", {}, "/tokenize", Refusal(400, "m is not a multimodal model"), False),
        ("vllm", {}, "/tokenize", Refusal(400, "The image is too small."), True),
        ("vllm", {}, "/tokenize", {"count": 70}, True),
    ],
)
async def test_the_catalogue_says_what_a_model_takes(serve_gateway, start_engine, kind, card, route, answer, sees):
    engine = start_engine(card=card)
    engine.routes[route] = lambda _: answer
    tables = {"set": {"alias_of": "m", "input_modalities": ["text", "audio"]}}
    gateway = await serve_gateway(engine, engine_kind=kind, model=tables)
    expected = {"m": ["text", "image"] if sees else ["text"], "set": ["text", "audio"]}
    assert await catalogue(gateway, "input_modalities") == await catalogue(gateway, "input_modalities") == expected
    assert not engine.requests


@pytest.mark.parametrize(
    ("said", "modalities"),
    [
        ("Model only supports text input; received image_url.", ["text"]),
        ("The image cannot be decoded.", ["text", "image"]),
        ("Cannot load the image at 'm is not a multimodal model'", ["text", "image"]),
    ],
)
async def test_only_a_refusal_of_all_images_changes_the_catalogue(serve_gateway, engine, said, modalities):
    gateway = await serve_gateway(engine)
    engine.default, image = Refusal(400, said), {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    await gateway.refused(input=[{"role": "user", "content": [image]}])
    assert await catalogue(gateway, "input_modalities") == {"m": modalities}
