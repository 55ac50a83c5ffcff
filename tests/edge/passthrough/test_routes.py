"""Which of the engine's other routes are served, and that they pass through unchanged."""

import json

import pytest

from proxy.edge.passthrough.relay import ROUTES
from tests.support.client import user
from tests.support.engine import PADDING, RESET, Answer, Refusal, sse

CHAT = {"model": "m", "messages": [user("a")], "stream": True}


@pytest.mark.parametrize("path", ROUTES)
async def test_inference_routes_pass_through_with_their_errors(gateway, engine, path):
    body = {"model": "m", "unknown": [1, None]}
    engine.routes[path] = lambda asked: {"got": asked}
    assert await gateway.ok("POST", path, json=body) == {"got": body}
    engine.routes[path] = lambda _: Refusal(422, {"detail": "its own words"})
    reply = await gateway.post(path, json=body)
    assert (reply.status_code, reply.json()) == (422, {"detail": "its own words"})


async def test_an_upload_passes_through_byte_for_byte(gateway, engine):
    sound = bytes(range(256))
    engine.routes["/v1/audio/transcriptions"] = lambda form: {"text": str(sound in form)}
    reply = await gateway.ok("POST", "/v1/audio/transcriptions", data={"model": "m"}, files={"file": ("a.wav", sound)})
    assert reply == {"text": "True"}


async def test_a_stream_passes_through_unchanged(gateway, engine):
    engine.will(Answer(["a\u2028", b": ping\n\n"]))
    reply = await gateway.post("/v1/chat/completions", json=CHAT)
    assert reply.content.endswith(sse({"content": "a\u2028"}) + b": ping\n\n" + sse({}, "stop") + b"data: [DONE]\n\n")
    asked_for_usage = {"stream_options": {"include_usage": True}}
    assert (engine.last, reply.headers["content-type"]) == (CHAT | asked_for_usage, "text/event-stream")


async def test_a_passed_stream_that_breaks_ends_in_an_error(gateway, engine):
    engine.will(Answer(["Half", PADDING, RESET]))
    reply = await gateway.post("/v1/chat/completions", json=CHAT)
    assert json.loads(reply.text.rpartition("data: ")[2])["error"]["code"] == "engine_error"


@pytest.mark.parametrize("path", ["/v1/load_lora_adapter", "/tokenize", "/api/pull", "/v1/embeddings/%2e%2e/sleep"])
async def test_the_engines_other_routes_are_not_served(gateway, engine, path):
    assert (await gateway.post(path, json={"model": "m"})).status_code == 404
    assert set(engine.paths) <= {"/v1/models", "/api/version"}
