"""The line and the span that each turn leaves, and what neither may hold."""

import json
import os
import pty
import re
import select
import subprocess
import sys
from unittest.mock import ANY

import pytest
from websockets.asyncio.client import connect

from tests.observe.conftest import CALLER_KEY, ENGINE_KEY
from tests.support.client import WEATHER, Client, user
from tests.support.engine import PADDING, RESET, Answer, Refusal, call, thought
from tests.support.processes import free_port, until
from tests.support.subprocess_coverage import CoverageSaver

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


async def test_a_turn_is_one_line_under_the_id_that_caller_and_engine_see(observed_gateway, engine):
    observed_gateway.headers["x-request-id"] = "one-line"
    reply = await observed_gateway.ask(input="a")
    assert reply.headers["x-request-id"] == engine.headers[-1]["x-request-id"] == "one-line"
    assert observed_gateway.lines("one-line") == [
        {
            "time": ANY,
            "level": "info",
            "message": "turn",
            "request_id": "one-line",
            "response_id": reply.json()["id"],
            "tenant": "team",
            "model": "m",
            "transport": "json",
            "status": "completed",
            "error": None,
            "limit": None,
            "engine": engine.url,
            "repairs": None,
            "input_tokens": 10,
            "cached_tokens": 0,
            "recomputed_tokens": None,
            "output_tokens": 5,
            "wait_ms": None,
            "first_token_ms": None,
            "duration_ms": ANY,
        }
    ]


async def test_every_transport_logs_each_turn_once(observed_gateway):
    observed_gateway.headers["x-request-id"] = "each"
    await observed_gateway.stream_to_end(input="a")
    await observed_gateway.stream_to_end(input="a", background=True)
    await observed_gateway.post("/v1/chat/completions", json={"model": "m", "messages": [user("a")]})
    headers = {name: observed_gateway.headers[name] for name in ("authorization", "x-request-id")}
    async with connect(f"ws{observed_gateway.url[4:]}/v1/responses", additional_headers=headers, proxy=None) as socket:
        for _ in range(2):
            await socket.send(json.dumps({"type": "response.create", "model": "m", "input": "a"}))
            while json.loads(await socket.recv())["type"] != "response.completed":
                pass
    await until(lambda: len(observed_gateway.lines("each")) >= 5)
    transports = sorted(line["transport"] for line in observed_gateway.lines("each"))
    assert transports == ["background", "passthrough", "sse", "websocket", "websocket"]


async def test_a_refusal_is_one_line_whether_or_not_it_had_become_a_turn(observed_gateway):
    observed_gateway.headers["x-request-id"] = "refusal"
    await observed_gateway.refused(input="a", temperature="hot")
    await observed_gateway.refused(input="a", previous_response_id="resp_unknown")
    await observed_gateway.post("/v1/responses", headers={"authorization": "Bearer wrong"})
    assert [(line["message"], line["error"]) for line in observed_gateway.lines("refusal")] == [
        ("refused", "invalid_value"),
        ("turn", "previous_response_not_found"),
        ("refused", "invalid_api_key"),
    ]


@pytest.mark.parametrize("given", ['a b", "level": "forged', "x" * 129, ""])
async def test_an_unfit_request_id_is_replaced(observed_gateway, given):
    observed_gateway.headers["x-request-id"] = given
    made = (await observed_gateway.ask(input="a")).headers["x-request-id"]
    assert re.fullmatch("req_[0-9a-f]{24}", made) and len(observed_gateway.lines(made)) == 1


async def test_a_terminal_gets_a_readable_line(engine, tmp_path):
    ours, theirs = pty.openpty()
    port, shown = free_port(), bytearray()

    def has_shown(pattern):
        if select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 65536))
        return re.search(pattern, shown.decode())

    flags = ["--port", str(port), "--upstream", engine.url, "--store", f"sqlite:///{tmp_path}/store.db"]
    command = [sys.executable, "-W", "error", "-m", "proxy", *flags]
    coverage = CoverageSaver(tmp_path / "coverage")
    with subprocess.Popen(command, stderr=theirs, env=os.environ | coverage.env) as process:  # noqa: ASYNC220
        try:
            await until(lambda: has_shown("is up"))
            response = await Client(f"http://127.0.0.1:{port}").create(input="a")
            line = (await until(lambda: has_shown(r"\d\d:\d\d:\d\d turn (.*)\r\n")))[1]
            coverage.save()
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    fields = dict(pair.split("=") for pair in line.split())
    assert (fields["response_id"], fields["status"], fields["output_tokens"]) == (response["id"], "completed", "5")


async def test_the_span_stands_between_the_caller_and_the_engine(observed_gateway, engine):
    observed_gateway.headers.update({"x-request-id": "traced", "traceparent": TRACEPARENT, "tracestate": "shop=1"})
    response = await observed_gateway.stream_to_end(input="a")
    span, attributes = await observed_gateway.span("traced")
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == ("chat m", TRACE, PARENT)
    assert engine.headers[-1]["traceparent"] == f"00-{TRACE}-{span.span_id.hex()}-01"
    assert engine.headers[-1]["tracestate"] == "shop=1"
    assert {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.response.id": response["id"],
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
    }.items() <= attributes.items()


async def test_a_failed_turn_is_a_warning_and_an_error_span(observed_gateway, engine):
    observed_gateway.headers.update({"x-request-id": "failing", "traceparent": "nonsense"})
    engine.will(Answer(["a", PADDING, RESET]))
    await observed_gateway.stream_to_end(input="a")
    span, attributes = await observed_gateway.span("failing")
    assert (span.status.code, attributes["error.type"]) == (span.status.STATUS_CODE_ERROR, "engine_error")
    assert [(line["level"], line["error"]) for line in observed_gateway.lines("failing")] == [
        ("warning", "engine_error")
    ]


async def test_a_collector_that_refuses_is_logged_and_costs_no_turn(start_gateway, engine):
    client = start_gateway("--otlp-endpoint", f"{engine.url}/no-collector", env={"OTEL_BSP_SCHEDULE_DELAY": "20"})
    await client.create(input="a")
    await until(lambda: re.search('"level":"error".*export', client.server.log))


async def test_traceparent_reaches_the_engine_with_tracing_off(gateway, engine):
    gateway.headers["traceparent"] = TRACEPARENT
    await gateway.create(input="a")
    await gateway.post("/v1/chat/completions", json={"model": "m", "messages": [user("a")]})
    assert [headers["traceparent"] for headers in engine.headers] == [TRACEPARENT] * 2


async def test_no_prompt_or_key_is_in_any_of_them(observed_gateway, engine):
    private = "private-words"
    quoting = {"error": {"message": f"{private} {ENGINE_KEY}", "code": private, "type": private}}
    engine.will(Answer([thought(private), private, call(private, {private: private})]))
    engine.will(Refusal(400, quoting), Refusal(500, quoting), Answer([private.encode().join([b"data: ", b"\n\n"])]))
    asked = {"input": private, "instructions": private, "user": private, "metadata": {private: private}}
    await observed_gateway.stream_to_end(tools=[WEATHER | {"name": private}], **asked)
    await observed_gateway.ask(**asked)
    await observed_gateway.post("/v1/chat/completions", params={"key": private}, json={"messages": [user(private)]})
    await observed_gateway.ask(stream=True, **asked)
    await observed_gateway.refused(input=[{"type": private}], model=private, previous_response_id=private)
    await observed_gateway.post("/v1/responses", content=f"{{{private}")
    await observed_gateway.with_key(private).refused(401, input="a")
    observed_gateway.headers["x-request-id"] = "last"
    await observed_gateway.create(input="a")
    await observed_gateway.span("last")
    seen = (
        observed_gateway.server.log
        + await observed_gateway.scrape()
        + b"".join(observed_gateway.exports).decode("latin-1")
    )
    assert [secret for secret in (private, CALLER_KEY, ENGINE_KEY) if secret in seen] == []
