"""Serves recorded engine replies to a real gateway: `python .ci/recorded.py DIR`.

DIR holds NAME.sse (a stream) or NAME.json (an answer or an error), with its status and request in requests/NAME.json.
What the gateway should make of a reply is read here from the reply itself, with none of the gateway's own code.
"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.client import Client, items_of, text_of
from tests.support.engine import Answer, Refusal, ScriptedEngine
from tests.support.processes import GatewayServer

CHAT = "/v1/chat/completions"
STATUSES = {"stop": "completed", "tool_calls": "completed", "length": "incomplete", None: "failed"}


def request_for(chat):
    """The parts of the recorded request that bear on how its reply is read."""
    content = "a"
    if "image_url" in json.dumps(chat.get("messages")):
        content = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
    tools = [{"type": "function", **tool["function"]} for tool in chat.get("tools", [])]
    return {"input": [{"role": "user", "content": content}], "tools": tools, "top_logprobs": chat.get("top_logprobs")}


def recorded_facts(chunks):
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    deltas = [choice.get("delta") or choice.get("message") or {} for choice in choices]
    calls = []
    for part in (part for delta in deltas for part in delta.get("tool_calls", [])):
        if part.get("id"):
            calls.append([part["id"], part["function"]["name"], ""])
        calls[-1][2] += part["function"].get("arguments", "")
    usage = chunks[-1].get("usage", {})
    return {
        "status": STATUSES[choices[-1]["finish_reason"]],
        "text": "".join(delta.get("content") or "" for delta in deltas).strip(),
        "reasoning": "".join(delta.get("reasoning_content") or delta.get("reasoning") or "" for delta in deltas),
        "calls": calls,
        "logprobs": sum(len((choice.get("logprobs") or {}).get("content", [])) for choice in choices),
        "tokens": [usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)],
    }


def delivered_facts(response):
    return {
        "status": response["status"],
        "text": text_of(response).strip(),
        "reasoning": "".join(item["summary"][0]["text"] for item in items_of(response, "reasoning")),
        "calls": [[item["call_id"], item["name"], item["arguments"]] for item in items_of(response, "function_call")],
        "logprobs": sum(len(part["logprobs"]) for item in items_of(response, "message") for part in item["content"]),
        "tokens": [response["usage"]["input_tokens"], response["usage"]["output_tokens"]],
    }


async def check_error(gateway, engine, status, body, request):
    error = body["error"]
    engine.default = Refusal(status, body)
    code = {400: "engine_refused", 404: "model_not_found", 500: "engine_error"}[status]
    if error["type"] == "exceed_context_size_error":
        code = "context_length_exceeded"
    elif "image" in error["message"]:
        status, code = 400, "invalid_image"
    elif "parse tool call" in error["message"]:
        status, code = 502, "malformed_tool_call"
    for stream in (False, True):
        given = await gateway.refused(status, stream=stream, **request)
        assert given["code"] == code and error["message"] in given["message"], given


async def check(gateway, engine, path):
    record = path.parent / "requests" / f"{path.stem}.json"
    exchange = json.loads(record.read_bytes()) if record.exists() else {"status": 200, "request": {}}
    request, data = request_for(exchange["request"]), path.read_bytes()
    engine.reset()
    if path.suffix == ".sse":
        engine.default = Answer([data], finish=None)
        chunks = [json.loads(line[5:]) for line in data.split(b"\n") if line.startswith(b"data: {")]
    elif "error" in (body := json.loads(data)):
        await check_error(gateway, engine, exchange["status"], body, request)
        return
    else:
        engine.routes[CHAT], chunks = lambda _: body, [body]
    expected = recorded_facts(chunks)
    if expected["status"] == "failed" and not (expected["text"] or expected["reasoning"] or expected["calls"]):
        await gateway.refused(502, stream=True, **request)
    else:
        delivered = delivered_facts(await gateway.stream_to_end(**request))
        assert delivered == expected, f"{delivered} is not {expected}"


async def main(folder):
    paths, failures = sorted([*folder.glob("*.sse"), *folder.glob("*.json")]), 0
    with (
        tempfile.TemporaryDirectory() as scratch,
        ScriptedEngine() as engine,
        GatewayServer(Path(scratch), "--upstream", engine.url, "--store", "sqlite:///store.db") as server,
    ):
        async with Client(server.url) as gateway:
            for path in paths:
                try:
                    await check(gateway, engine, path)
                except (AssertionError, ValueError) as failure:
                    failures += 1
                    print(f"{path.name}: {str(failure)[:1000]}")
    print(f"{len(paths) - failures} of {len(paths)} recorded replies gave a well-formed stream or the right error")
    return bool(failures) or not paths


if __name__ == "__main__":
    sys.exit(asyncio.run(main(Path(sys.argv[1]))) if len(sys.argv) == 2 else __doc__)
