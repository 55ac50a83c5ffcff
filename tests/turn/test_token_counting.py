"""/v1/responses/input_tokens, with each way in which an engine can count."""

import pytest

from tests.support.client import WEATHER, after
from tests.support.engine import Answer


def count(asked):
    return 100 * len(asked.get("tools", [])) + len(asked["messages"])


@pytest.mark.parametrize(
    "routes",
    [
        {"/tokenize": lambda asked: {"count": count(asked)}},
        {"/v1/chat/completions/input_tokens": lambda asked: {"input_tokens": count(asked)}},
        {
            "/apply-template": lambda asked: {"prompt": "x" * count(asked)},
            "/tokenize": lambda asked: {"tokens": list(asked.get("content", ""))},
        },
        {},
    ],
    ids=["vllm", "llama.cpp", "older llama.cpp", "no tokenizer route"],
)
async def test_input_tokens_counts_the_whole_prompt_and_generates_only_if_it_must(gateway, engine, routes):
    body = {"model": "m", "input": "b", "instructions": "Rule.", "tools": [WEATHER]}
    body |= after(await gateway.create(input="a"))
    engine.routes = routes
    engine.default = lambda asked: Answer(["x"], "length", {"prompt_tokens": count(asked), "completion_tokens": 1})
    counted = await gateway.ok("POST", "/v1/responses/input_tokens", json=body)
    assert counted == {"object": "response.input_tokens", "input_tokens": 104}
    assert [asked["max_tokens"] for asked in engine.requests[1:]] == ([] if routes else [1])
