"""A tool that is only registered works everywhere. The tool is the example of docs/architecture.md."""

import re
import runpy
from functools import partial
from pathlib import Path

import pytest

from proxy import Settings
from proxy.edge.app import GatewayApp
from proxy.edge.gateway import Gateway
from proxy.tools.mcp.tool import McpTool
from proxy.tools.registry import ToolRegistry
from tests.support.client import after, text_of, user
from tests.support.engine import Answer, call
from tests.support.polling import wait_until_finished

PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
TOOLS = [{"type": "word_count"}]
COUNTS = Answer([call("count_words", {"text": "one two three"})], "tool_calls")


@pytest.fixture
def example_tool(tmp_path):
    """The class that the page defines."""
    (source := tmp_path / "word_count.py").write_text(re.search(r"\n```python\n(.*?)```", PAGE, re.DOTALL)[1])
    return runpy.run_path(str(source))["WordCountTool"]


@pytest.fixture
def serve_with_tool(serve_app, engine, sqlite_url):
    """Serves a gateway whose registry has one more tool."""
    settings = Settings(upstream=[engine.url], store=sqlite_url)
    return lambda tool: serve_app(GatewayApp(partial(Gateway, settings, registry=ToolRegistry(McpTool, tool))))


@pytest.mark.parametrize("way", [{}, {"stream": True}, {"background": True}], ids=["json", "sse", "background"])
async def test_its_result_reaches_the_model_now_and_in_later_turns(serve_with_tool, example_tool, engine, way):
    gateway = await serve_with_tool(example_tool)
    engine.will(COUNTS, Answer(["Three."]))
    body = {"input": "Count.", "tools": TOOLS, **way}
    response = (await gateway.all_events(**body))[-1]["response"] if "stream" in way else await gateway.create(**body)
    response = await wait_until_finished(gateway, response)
    assert (response["output"][0]["output"], text_of(response), response["tools"]) == ("3 words", "Three.", TOOLS)
    sent = engine.last
    assert engine.said[-1] == ("tool", "3 words")
    shown = (await gateway.ok("GET", f"/inspect/responses/{response['id']}/prompt"))["request"]
    assert (shown["messages"], shown["tools"]) == (sent["messages"], sent["tools"])

    await gateway.create(input="Thanks.", **after(response))
    await gateway.create(input=[user("Count."), *response["output"], user("Thanks.")])
    chained, replayed = (request["messages"] for request in engine.requests[-2:])
    assert chained == replayed and chained[:3] == sent["messages"]


async def test_it_obeys_tool_choice_and_max_tool_calls(serve_with_tool, example_tool, engine):
    gateway = await serve_with_tool(example_tool)
    engine.will(COUNTS, COUNTS)
    await gateway.create(input="Count.", tools=TOOLS, tool_choice=TOOLS[0], max_tool_calls=2)
    offered = [(request.get("tool_choice"), "tools" in request) for request in engine.requests]
    assert offered == [("required", True), (None, True), (None, False)]


async def test_a_tool_that_does_not_register_its_item_fails_the_turn_before_it_runs(
    serve_with_tool, example_tool, engine
):
    gateway = await serve_with_tool(type("Unregistered", (example_tool,), {"item_types": {}}))
    engine.default = COUNTS
    assert (await gateway.refused(500, input="Count.", tools=TOOLS))["code"] == "internal_error"
    assert len(engine.requests) == 1


async def test_a_tool_that_is_not_registered_is_refused_by_name(gateway):
    assert "word_count" in (await gateway.refused(input="Count.", tools=TOOLS))["message"]
