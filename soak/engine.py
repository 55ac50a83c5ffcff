"""A Chat Completions engine that answers as `soak.script` says: `python -m soak.engine PORT`."""

import asyncio
import secrets
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import uvloop
from aiohttp import web
from msgspec import json

from soak.script import MODEL, USAGE, Order, Passage, answer_to, pause_for

type Json = dict[str, Any]


class Reply(NamedTuple):
    deltas: list[Json]
    pause: float = 0
    """Seconds before each delta."""
    finish: str | None = "stop"


def _reply_to(chat: Json) -> Reply:
    # The gateway joins neighbours of one role with a blank line.
    heard = [Passage(each["role"], text) for each in chat["messages"] for text in each["content"].split("\n\n")]
    if (first := Order.in_text(heard[0].text)) is None:
        return Reply([{"content": token} for token in answer_to(heard)], pause_for(heard[-1]))
    if (order := Order.in_text(heard[-1].text)) and chat.get("tools") and chat.get("tool_choice") != "none":
        arguments = json.encode({"invoice": order.invoice, "seconds": order.tool_seconds}).decode()
        function = {"name": chat["tools"][0]["function"]["name"], "arguments": arguments}
        call = {"index": 0, "id": f"call_{secrets.token_hex(8)}", "type": "function", "function": function}
        return Reply([{"tool_calls": [call]}], finish="tool_calls")
    quoted = " ".join([first.tenant, "heard", *(passage.text for passage in heard if passage.role == "tool")])
    fails = first.engine_fails and heard[-1].role == "tool"
    return Reply([{"content": quoted}], first.engine_seconds, None if fails else "stop")


def _event(delta: Json, finish: str | None = None) -> bytes:
    chunk = {"choices": [{"delta": delta, "finish_reason": finish}], "usage": USAGE if finish else None}
    return b"data: %b\n\n" % json.encode(chunk)


async def complete(request: web.Request) -> web.StreamResponse:
    chat = json.decode(await request.read())
    deltas, pause, finish = _reply_to(chat)
    if not chat.get("stream"):
        await asyncio.sleep(pause * len(deltas))
        message = deltas[0] | {"role": "assistant", "content": "".join(delta.get("content", "") for delta in deltas)}
        body = json.encode({"choices": [{"message": message, "finish_reason": finish}], "usage": USAGE})
        return web.Response(body=body, content_type="application/json")
    events = [*map(_event, deltas), _event({}, finish) + (b"data: [DONE]\n\n" if finish else b"")]
    if not pause:
        return web.Response(body=b"".join(events), content_type="text/event-stream")
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    with suppress(ConnectionError):
        await response.prepare(request)
        for event in events:
            await asyncio.sleep(pause)
            await response.write(event)
    return response


async def list_models(_: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [{"id": MODEL, "object": "model"}]})


if __name__ == "__main__":
    app = web.Application(client_max_size=2**26)
    app.add_routes([web.post("/v1/chat/completions", complete), web.get("/v1/models", list_models)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, loop=uvloop.new_event_loop())
