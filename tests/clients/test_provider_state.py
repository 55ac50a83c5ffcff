"""Real clients return a provider's state, wherever in the reply it came."""

import pytest

from tests.clients.page import EXAMPLES
from tests.clients.test_libraries import TOOL_LOOPS
from tests.support.engine import Answer, call


def signature(name):
    return {"extra_content": {"google": {"thought_signature": name}}}


def signed_rounds(name, arguments):
    """A signed call, then an answer that is signed in its last chunk. Neither has any reasoning."""
    made = call(name, arguments)["tool_calls"][0] | signature("call")
    return Answer([{"tool_calls": [made]}], "tool_calls"), Answer(["Done.", signature("text")])


def signatures_in(request):
    messages = [message for message in request["messages"] if message["role"] == "assistant"]
    holders = [holder for message in messages for holder in (message, *message.get("tool_calls", ()))]
    return [holder["extra_content"]["google"]["thought_signature"] for holder in holders if "extra_content" in holder]


@pytest.mark.parametrize("title", TOOL_LOOPS)
def test_a_library_returns_thought_signatures(workspace, engine, title):
    engine.will(*signed_rounds("weather", {"city": "Oslo"}), Answer(["Again."]))

    assert workspace.run(EXAMPLES[title]) == "Done.Again."

    assert [signatures_in(request) for request in engine.requests] == [[], ["call"], ["call", "text"]]


def test_codex_returns_thought_signatures(workspace, engine):
    engine.will(*signed_rounds("exec_command", {"cmd": "true"}))

    items = workspace.codex(EXAMPLES["Codex"], "Run it.")

    assert [item["text"] for item in items if item["type"] == "agent_message"] == ["Done."]
    assert signatures_in(engine.last) == ["call"]
