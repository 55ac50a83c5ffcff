"""Whatever an engine sends, the client gets a well-formed answer or error, and what was stored stays usable."""

import copy
import json

import pytest

from tests.fuzz.corpus import SCHEMA, TOOLS
from tests.fuzz.engine import ARGUMENTS, Bytes, RawEngine
from tests.fuzz.mutation import NUMBERS, places, written
from tests.fuzz.promises import answer_in, check_usable
from tests.support.client import user
from tests.support.engine import call, thought
from tests.support.processes import until

CHAT = "/v1/chat/completions"
SSE = {"content-type": "text/event-stream"}
USAGE = {
    "prompt_tokens": 9,
    "completion_tokens": 4,
    "total_tokens": 13,
    "input_tokens": 9,
    "reasoning_tokens": 1,
    "prompt_tokens_details": {"cached_tokens": 3},
    "completion_tokens_details": {"reasoning_tokens": 2},
}
TOKEN = {"token": "a", "logprob": -0.5, "bytes": [97]}
NAMES = ("weather", "sql", "crm__weather", "shell", "local_shell", "apply_patch", "tool_search", "unheard_of")
WORDS = [thought("hm"), {"reasoning": "so"}, {"refusal": "no"}]
WORDS += [{"content": text} for text in ("<thi", "nk>a</think>", "b", '{"a":"x"}', "\n")]
ERRORS = [
    {"error": {"message": "boom", "type": "BadRequestError", "param": None, "code": 400}},
    {"error": {"message": "exceeds the available context", "code": 400, "n_prompt_tokens": 90, "n_ctx": 100}},
    {"error": {"message": "maximum context length is 100 tokens. However, you requested 140 (90 in the messages)"}},
    {"object": "error", "message": "At most 1 image(s) may be provided in one prompt", "code": 500},
    {"detail": [{"loc": ["body", "reasoning_effort"], "msg": "Input should be 'low', 'medium' or 'high'"}]},
    {"error": "failed to parse grammar"},
]
ASKS = [
    {},
    {"tools": TOOLS},
    {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    {"tools": TOOLS, "text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}}},
    {"include": ["message.output_text.logprobs"], "top_logprobs": 1, "enable_response_messages": True},
    {"max_output_tokens": 50, "reasoning": {"effort": "xhigh"}, "truncation": "auto"},
]
NOISE = [b": ping\n\n", b"event: error\n", b"data:\n\n", b"data: [DONE]\n\n", b"data: [\n", b"id: 1\r\r", b"\n"]


def _call_deltas(rng, index):
    arguments = rng.encoded(rng.mutated(rng.choice((ARGUMENTS, {"input": "a\né😀"})))).decode(errors="replace")
    cut = rng.randint(0, len(arguments))
    rest = {"tool_calls": [{"index": index, "function": {"arguments": arguments[cut:]}}]}
    return [call(rng.choice(NAMES), arguments[:cut], f"call_{index}", index), rest]


def _usage(rng):
    usage = copy.deepcopy(USAGE)
    for owner, key in rng.some([place for place in places(usage) if type(place[0][place[1]]) is int], 2):
        owner[key] = rng.choice([number for number in NUMBERS if type(number) is int])
    return usage


def _chunk(delta, finish=None, key="delta"):
    logprobs = {"content": [TOKEN | {"top_logprobs": [TOKEN]}]} if "content" in delta else None
    return {"choices": [{"index": 0, key: delta, "finish_reason": finish, "logprobs": logprobs}]}


def _stream(rng):
    deltas = rng.some(WORDS, 4) + [delta for index in range(rng.randint(0, 2)) for delta in _call_deltas(rng, index)]
    if rng.chance(0.2):
        rng.shuffle(deltas)
    finish = rng.choice(("stop", "stop", "tool_calls", "length", "content_filter", "abort"))
    chunks = rng.mutated([*map(_chunk, deltas), _chunk({}, finish), {"choices": [], "usage": _usage(rng)}], ERRORS[:2])
    ending = rng.choice((b"\n\n", b"\r\n\r\n"))
    frames = [b"data: " + written(chunk).encode() + ending for chunk in (chunks if type(chunks) is list else [chunks])]
    for noise in rng.some(NOISE, 1):
        frames.insert(rng.randint(0, len(frames)), noise)
    data = b"".join([*frames, b"data: [DONE]\n\n"])
    data = rng.damaged(data) if rng.chance(0.15) else data
    cut = rng.randint(0, len(data))
    return Bytes([data[:cut], data[cut:]], headers=SSE if rng.chance(0.95) else {}, reset=rng.chance(0.05))


def _whole(rng):
    message = {"role": "assistant"}
    for delta in [*rng.some(WORDS, 3), *rng.some([call(name, ARGUMENTS) for name in NAMES], 1)]:
        message |= delta
    return Bytes([rng.encoded(rng.mutated(_chunk(message, "stop", "message") | {"usage": _usage(rng)}, ERRORS[:2]))])


def _refusal(rng):
    status = rng.choice((200, 201, 204, 304, 400, 400, 400, 401, 404, 413, 422, 429, 500, 503, 599))
    headers = {"content-type": rng.choice(("application/json", "text/html", "text/event-stream"))}
    headers["retry-after"] = rng.choice(("1", "-1", "soon", "é😀", "9" * 400))
    body = [] if status in (204, 304) else [rng.encoded(rng.mutated(rng.choice(ERRORS), ERRORS))]
    return Bytes(body, status, headers)


async def test_turns(fuzzed_gateway, raw_engine, run_fuzz_cases):
    async def case(rng, shown):
        ask = rng.choice(ASKS) | {"stream": rng.chance(0.7)}
        ask["background"] = ask["stream"] and rng.chance(0.1)
        answer = rng.choice((_stream, _stream, _stream, _whole, _refusal))(rng)
        shown += answer, {name: value for name, value in ask.items() if name != "tools"}
        with raw_engine.sending({CHAT: answer}):
            reply = await fuzzed_gateway.ask(input="hello", **ask)
        if response := answer_in(reply, worst=599):
            assert all(0 <= owner[key] < 2**53 for owner, key in places(response["usage"]) if key.endswith("_tokens"))
            await check_usable(fuzzed_gateway, response)

    await run_fuzz_cases(fuzzed_gateway, 200, case)


async def test_passthrough(fuzzed_gateway, raw_engine, run_fuzz_cases):
    async def case(rng, shown):
        shown += rng.choice((CHAT, "/v1/messages")), rng.choice((_stream, _whole, _refusal))(rng)
        path, answer = shown
        answer.reset = False
        ask = {"model": "m", "messages": [user("hi")], "stream": rng.chance(0.5)}
        with raw_engine.sending({path: answer}):
            reply = await fuzzed_gateway.post(path, json=ask | {"stream_options": {"include_usage": True}})
        if answer.status in (304, 401):  # It is not the caller's key that was refused.
            assert answer_in(reply, worst=502) is None
        else:
            assert (reply.status_code, reply.content) == (answer.status, b"".join(answer.pieces))

    await run_fuzz_cases(fuzzed_gateway, 80, case)


@pytest.fixture
def own_raw_engine():
    """An engine for this test alone, since a shared gateway's probes would carry its lists into other tests."""
    with RawEngine() as engine:
        yield engine


@pytest.mark.parametrize("kind", ["vllm", "ollama"])
async def test_model_lists_and_tokenizers(start_gateway, own_raw_engine, run_fuzz_cases, kind):
    gateway = start_gateway(
        "--engine-kind", kind, "--probe-interval", "0.01", "--log-level", "warning", engines=[own_raw_engine]
    )
    own_routes = {
        "/api/ps": {"models": [{"name": "m", "context_length": 100}]},
        "/tokenize": {"count": 3, "tokens": [1, 2, 3]},
        "/apply-template": {"prompt": "hello"},
    }

    async def case(rng, shown):
        card = {"id": "m", "object": "model", "owned_by": kind, "max_model_len": 100, "meta": {"n_ctx": 100}}
        documents = own_routes | {"/v1/models": {"object": "list", "data": [card, {"id": "other"}]}}
        documents |= {path: rng.mutated(documents[path]) for path in rng.sample(list(documents), 3)}
        shown.append({path: Bytes([rng.encoded(document)]) for path, document in documents.items()})
        own_raw_engine.reset()
        with own_raw_engine.sending(shown[0]):
            await until(lambda: own_raw_engine.paths.count("/v1/models") >= 3)
            answer_in(await gateway.get("/v1/models"), worst=503)
            for path in ("/v1/responses", "/v1/responses/input_tokens"):
                answer_in(await gateway.post(path, content=json.dumps({"model": "m", "input": "hi"})), worst=503)
            assert (await gateway.get("/metrics")).status_code == 200

    async with gateway:
        await run_fuzz_cases(gateway, 10, case)
