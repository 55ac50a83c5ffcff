"""What cannot be delivered is refused by name, before any engine is asked."""

import gzip
import json
import zlib

import pytest
from compression import zstd

from tests.support.client import WEATHER, function_call, function_output, user

BAD = [
    ("temperature", {"temperature": "warm"}),
    ("top_p", {"top_p": 2}),
    ("max_output_tokens", {"max_output_tokens": 0}),
    ("model", {"model": ["m"]}),
    ("instructions", {"instructions": [user("a")]}),
    ("truncation", {"truncation": "middle"}),
    ("metadata", {"metadata": dict.fromkeys("abcdefghijklmnopq", "v")}),
    ("metadata.k", {"metadata": {"k": "v" * 513}}),
    ("reasoning.effort", {"reasoning": {"effort": "hihg"}}),
    ("text.format.type", {"text": {"format": {"type": "yaml"}}}),
    ("text.format.schema", {"text": {"format": {"type": "json_schema", "name": "n"}}}),
    ("prompt", {"prompt": {"id": "pmpt_1"}}),
    ("moderation", {"moderation": {"model": "any"}}),
    ("conversation", {"conversation": "conv_1", "previous_response_id": "resp_1"}),
    ("previous_response_id", {"previous_response_id": "resp_" + "0" * 48}),
    ("previous_response_id", {"previous_response_id": "../" * 1000}),
    ("input", {"input": None}),
    ("input", {"input": user("a")}),
    ("input", {"input": [user("a"), function_call("c9")]}),
    ("input[0]", {"input": ["a"]}),
    ("input[0].type", {"input": [{"type": "hologram"}]}),
    ("input[0].role", {"input": [{"role": "tool", "content": "a"}]}),
    ("input[0].id", {"input": [{"type": "item_reference", "id": "msg_unknown"}]}),
    ("input[0].tool_calls", {"input": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}),
    ("input[0].call_id", {"input": [function_call(None)]}),
    ("input[0].output", {"input": [function_output("1", 5)]}),
    ("input[700].content", {"input": [*[user("a")] * 700, user(5)]}),
    ("input[0].content[0].type", {"input": [user([{"type": "input_video"}])]}),
    ("input[0].content[0].file_id", {"input": [user([{"type": "input_image", "file_id": "file_1"}])]}),
    ("input[0].encrypted_content", {"input": [{"type": "compaction", "encrypted_content": "foreign"}]}),
    ("tools", {"tools": WEATHER}),
    ("tools[1].type", {"tools": [WEATHER, {"type": "file_search"}]}),
    ("tools[0].name", {"tools": [{"type": "function", "function": WEATHER}]}),
    ("tools[0].parameters", {"tools": [WEATHER | {"parameters": "{}"}]}),
    ("tools[0].execution", {"tools": [{"type": "tool_search", "execution": "server"}]}),
    ("tools[0].environment.type", {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}),
    ("tool_choice", {"tool_choice": "any", "tools": [WEATHER]}),
    ("tool_choice", {"tool_choice": "required", "tools": [{"type": "web_search"}]}),
    ("tool_choice", {"tool_choice": {"type": "web_search"}, "tools": [WEATHER, {"type": "web_search"}]}),
    ("tool_choice", {"tool_choice": {"type": "function", "name": "other"}, "tools": [WEATHER]}),
    ("tool_choice.name", {"tool_choice": {"type": "function"}, "tools": [WEATHER]}),
]


@pytest.mark.parametrize(("param", "body"), BAD, ids=[param for param, _ in BAD])
async def test_bad_input_is_a_400_that_names_its_place(gateway, engine, param, body):
    error = await gateway.refused(**{"input": "a", "stream": True} | body)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert error["code"] and len(error["message"]) < 400 and not engine.requests


@pytest.mark.parametrize(
    "body",
    [
        b'{"input": "a"',
        b'["a"]',
        b'{"input": "a", "temperature": NaN}',
        b'{"input": "\xff"}',
        b'{"input": %b}' % (b"[" * 100_000 + b"]" * 100_000),
        b'{"input": "a", "tools": [{"name": "f", "parameters": %b1%b}]}' % (b'{"a":' * 500, b"}" * 500),
    ],
    ids=["cut off", "array", "nan", "not utf-8", "deep input", "deep schema"],
)
async def test_a_body_that_cannot_be_read_is_a_400(gateway, body):
    reply = await gateway.post("/v1/responses", content=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_json")


async def test_a_lone_surrogate_is_replaced_wherever_it_stands(gateway, engine):
    half = "cut \ud83d"
    tools = [WEATHER | {"description": half}]
    response = await gateway.create(input=[user(half)], instructions=half, tools=tools, metadata={"k": half})
    texts = [*dict(engine.said).values(), engine.last["tools"][0]["function"]["description"], response["metadata"]["k"]]
    assert texts == ["cut \ufffd"] * 4


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("POST", "/responses", 404),
        ("PUT", "/v1/responses", 405),
        ("GET", "/v1/responses/nonsense", 404),
        ("DELETE", "/v1/responses/resp_" + "0" * 48, 404),
        ("GET", "/v1/responses/resp_" + "1" * 48 + "/input_items", 404),
    ],
)
async def test_a_wrong_route_gets_the_same_envelope(gateway, method, path, status):
    reply = await gateway.request(method, path)
    assert (reply.status_code, reply.json()["error"].keys()) == (status, {"message", "type", "param", "code"})


async def test_limits_count_what_a_body_unpacks_to(start_gateway, engine):
    gateway = start_gateway("--max-body", "2000", "--max-items", "3")

    async def status(body, coding):
        return (await gateway.post("/v1/responses", content=body, headers={"content-encoding": coding})).status_code

    fits, too_large = (json.dumps({"input": "a" * size}).encode() for size in (1987, 1988))
    packers = {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}
    for coding, pack in packers.items():
        bodies = (pack(fits), pack(too_large), pack(fits)[:12], b"not packed")
        assert [await status(body, coding) for body in bodies] == [200, 413, 400, 400], coding
    assert await status(fits, "br") == 415
    assert (await gateway.refused(input=[user("a")] * 4))["code"] == "too_many_items"
    assert len(engine.requests) == len(packers)
