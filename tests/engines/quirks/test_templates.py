"""A chat template that opens the block of reasoning by itself."""

import pytest

from tests.support.client import text_of
from tests.support.engine import VLLM_CARD, Answer, Refusal

REPLY = Answer(["A bird", ".", "</think>", "A tern."])


def render(asked):
    thinks = asked.get("chat_template_kwargs", {}).get("enable_thinking", True)
    return f"{asked['messages'][0]['content']}<|assistant|><think>\n" + ("" if thinks else "</think>\n")


def detokenize(asked):
    return "".join(map(chr, asked["tokens"]))


TOKENIZER = {"/tokenize": lambda asked: {"tokens": list(map(ord, render(asked)))}}
VLLM = TOKENIZER | {"/detokenize": lambda asked: {"prompt": detokenize(asked)}}
SGLANG = TOKENIZER | {"/detokenize": lambda a: {"text": detokenize(a) * (a["skip_special_tokens"] is False)}}
OLLAMA = {"/api/version": lambda _: {"version": "1"}}
GO_TEMPLATE = "{{ range .Messages }}{{ .Content }}{{ if $last }}<|assistant|><think>\n{{ end }}{{- end }}"


async def answer(gateway, **body):
    return text_of(await gateway.stream_to_end(input="a secret", **body))


@pytest.mark.parametrize(
    ("owner", "routes"),
    [
        ("vllm", VLLM),
        ("sglang", SGLANG),
        ("llamacpp", {"/apply-template": lambda asked: {"prompt": render(asked)}}),
        ("library", OLLAMA | {"/api/show": lambda _: {"template": GO_TEMPLATE}}),
    ],
)
async def test_the_engine_is_asked_once_whether_its_template_opens_the_block(
    serve_gateway, start_engine, owner, routes
):
    engine, questions = start_engine(card={"owned_by": owner}), []
    engine.default = REPLY
    engine.routes = {path: lambda a, route=route: questions.append(a) or route(a) for path, route in routes.items()}
    gateway = await serve_gateway(engine)
    assert await answer(gateway) == "A tern."
    asked = len(questions)
    assert text_of(await gateway.create(input="b")) == "A tern."
    assert (len(questions), len(engine.requests), "secret" in str(questions)) == (asked, 2, False)


async def test_one_callers_fields_decide_nothing_for_another(serve_gateway, start_engine):
    engine = start_engine(card=VLLM_CARD)
    engine.routes = VLLM
    engine.will(Answer(["Plain."]), REPLY, Answer(["{}"]))
    gateway = await serve_gateway(engine)
    assert await answer(gateway, chat_template_kwargs={"enable_thinking": False}) == "Plain."
    assert await answer(gateway) == "A tern."
    assert await answer(gateway, text={"format": {"type": "json_object"}}) == "{}"


@pytest.mark.parametrize(("status", "asked"), [(404, 1), (503, 1), (429, 2)])
async def test_an_engine_that_cannot_tell_fails_no_turn(serve_gateway, start_engine, status, asked):
    engine = start_engine(card=VLLM_CARD)
    engine.routes["/tokenize"] = lambda _: Refusal(status)
    gateway = await serve_gateway(engine)
    assert [await answer(gateway), await answer(gateway)] == ["ok", "ok"]
    assert engine.paths.count("/tokenize") == asked


@pytest.mark.parametrize(
    ("owner", "routes"),
    [
        ("tests", VLLM),
        ("sglang", SGLANG | {"/server_info": lambda _: {"reasoning_parser": "qwen3"}}),
        ("library", OLLAMA | {"/api/show": lambda _: {"template": GO_TEMPLATE, "capabilities": ["thinking"]}}),
    ],
    ids=["unknown kind", "sglang with a parser", "ollama with a parser"],
)
async def test_other_engines_text_is_text(serve_gateway, start_engine, owner, routes):
    (engine := start_engine(card={"owned_by": owner})).routes = routes
    assert await answer(await serve_gateway(engine)) == "ok"
    assert "/tokenize" not in engine.paths
