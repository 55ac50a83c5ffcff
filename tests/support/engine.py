"""A Chat Completions server that answers from a script. It runs on its own thread, so any kind of test can use it."""

import asyncio
import json
import threading
from dataclasses import dataclass, field
from enum import Enum

from aiohttp import web

from tests.support.processes import free_port

RESET = Enum("Step", "RESET").RESET
"""A step that drops the connection."""
PADDING = b": %b\n\n" % (b"." * 2**21)
"""A step that is more than the gateway buffers, so it handles the steps before this one before it sees those after."""
VLLM_CARD = {"owned_by": "vllm"}
"""The part of a model card by which the gateway knows vLLM."""


@dataclass
class Answer:
    """Each step is text, a delta, raw bytes, seconds to wait, a `threading.Event` to wait for, or RESET."""

    steps: list
    finish: str | None = "stop"
    usage: dict | None = field(default_factory=lambda: {"prompt_tokens": 10, "completion_tokens": 5})


@dataclass
class Refusal:
    status: int
    message: str | dict = "refused"
    headers: dict = field(default_factory=dict)


def thought(text):
    return {"reasoning_content": text}


def call(name, arguments="{}", call_id="call_1", index=0):
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
    function = {"name": name, "arguments": arguments}
    return {"tool_calls": [{"index": index, "id": call_id, "type": "function", "function": function}]}


def sse(delta=None, finish=None, **more):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices}
    return b"data: %b\n\n" % json.dumps(chunk | more, ensure_ascii=False).encode()


class ScriptedEngine:
    """Gives the answers in `script` in order, and then `default`. An answer may be a function of the request.

    `routes` maps other paths to functions from a request's JSON (or raw bytes) to a JSON answer, bytes or a Refusal.
    """

    def __init__(self, models=("m",), *, card=None, host="127.0.0.1", port=None, ssl_context=None):
        self.models, self.card = list(models), card or {}
        self.reset()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.port = port or free_port()
        asyncio.run_coroutine_threadsafe(self._listen(host, ssl_context), self._loop).result()
        self.url = f"{'https' if ssl_context else 'http'}://{host}:{self.port}"

    def reset(self):
        self.script, self.default, self.routes, self.keys = [], Answer(["ok"]), {}, None
        self.requests, self.headers, self.paths, self.abandoned = [], [], [], 0

    def will(self, *answers):
        self.script += answers

    @property
    def last(self):
        return self.requests[-1]

    @property
    def said(self):
        """The last request's messages, as (role, content)."""
        return [(message["role"], message["content"]) for message in self.last["messages"]]

    def close(self):
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._stop_listening(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    async def _listen(self, host, ssl_context):
        app = web.Application(client_max_size=2**30)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        self._server = await self._loop.create_server(
            self._runner.server, host, self.port, ssl=ssl_context, backlog=1024
        )

    async def _stop_listening(self):
        """Returns once every socket is closed. aiohttp alone leaves those whose peer has yet to read or answer."""
        # asyncio leaks a connection that it has accepted, if the server closes before that has its transport.
        for listener in self._server.sockets:
            self._loop.remove_reader(listener.fileno())
        await asyncio.sleep(0)
        self._server.close()
        await self._runner.cleanup()
        self._server.abort_clients()
        await self._server.wait_closed()

    async def _handle(self, request):
        body = await request.read()
        self.paths.append(request.path)
        if self.keys and request.headers.get("authorization", "").removeprefix("Bearer ") not in self.keys:
            return _json(Refusal(401, "wrong key"))
        if request.path in self.routes:
            return _json(self.routes[request.path](json.loads(body) if body.startswith(b"{") else body))
        if request.path == "/v1/models":
            cards = [{"id": name, "object": "model", "created": 1, "owned_by": "tests"} for name in self.models]
            return _json({"object": "list", "data": [card | self.card for card in cards]})
        if request.path != "/v1/chat/completions":
            return _json(Refusal(404, "no such route"))
        if "messages" not in (asked := json.loads(body)):
            return _json(Refusal(400, "messages is required"))
        self.requests.append(asked)
        self.headers.append(request.headers)
        answer = self.script.pop(0) if self.script else self.default
        answer = answer(asked) if callable(answer) else answer
        if isinstance(answer, Refusal):
            return _json(answer)
        try:
            return await (_stream if asked.get("stream") else _whole)(request, asked, answer)
        except (asyncio.CancelledError, ConnectionError):
            self.abandoned += RESET not in answer.steps
            raise asyncio.CancelledError from None


def _json(answer):
    if isinstance(answer, bytes):
        return web.Response(body=answer)
    if not isinstance(answer, Refusal):
        return web.json_response(answer)
    body = answer.message if isinstance(answer.message, dict) else {"error": {"message": answer.message}}
    return web.json_response(body, status=answer.status, headers=answer.headers)


async def _deltas(request, answer):
    for step in answer.steps:
        if step is RESET:
            request.transport.abort()
            raise ConnectionResetError
        if isinstance(step, threading.Event):
            while not step.is_set():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        elif isinstance(step, int | float):
            await asyncio.sleep(step)
        else:
            yield {"content": step} if isinstance(step, str) else step


async def _stream(request, asked, answer):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    await response.write(sse({"role": "assistant", "content": ""}))
    async for delta in _deltas(request, answer):
        await response.write(delta if isinstance(delta, bytes) else sse(delta))
    if answer.finish:
        wants_usage = answer.usage and asked.get("stream_options", {}).get("include_usage")
        usage = sse(usage=answer.usage) if wants_usage else b""
        await response.write(sse({}, answer.finish) + usage + b"data: [DONE]\n\n")
    return response


async def _whole(request, _, answer):
    message, calls = {"role": "assistant"}, {}
    async for delta in _deltas(request, answer):
        for name, value in delta.items() if isinstance(delta, dict) else ():
            if name != "tool_calls":
                message[name] = message.get(name, "") + (value or "")
                continue
            for part in value:
                made = calls.setdefault(part["index"], {"id": part.get("id"), "type": "function", "function": {}})
                for key, text in part["function"].items():
                    made["function"][key] = made["function"].get(key, "") + text
    if calls:
        message["tool_calls"] = list(calls.values())
    choice = {"index": 0, "message": message, "finish_reason": answer.finish}
    return _json({"id": "chatcmpl-1", "object": "chat.completion", "choices": [choice], "usage": answer.usage})


def script_paused_answer(engine, *before, then=("done",)):
    """Scripts an answer that stops halfway. Returns the event that lets it go on."""
    resume = threading.Event()
    engine.will(Answer([*before, resume, *then]))
    return resume
