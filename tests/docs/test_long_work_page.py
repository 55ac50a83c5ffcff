"""The examples of docs/long-work.md run as they stand."""

import asyncio
import re
from pathlib import Path

from tests.support.engine import Answer
from tests.support.mcp_server import mcp_calls

PAGE = Path(__file__).parents[2] / "docs/long-work.md"
EXAMPLES = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))


def answer(request):
    last = request["messages"][-1]
    if last["role"] == "tool":
        return Answer([f"It is {last['content']}."])
    if request.get("tools"):
        return mcp_calls(("add", {"a": 1200, "b": 34}))
    return Answer([60] if "million" in last["content"] else ["A story.\n"])


async def test_the_examples_run(replica_a, engine, mcp_server, monkeypatch, capsys):
    engine.default = answer
    given = {
        "OPENAI_BASE_URL": f"{replica_a.url}/v1",
        "OPENAI_API_KEY": replica_a.key,
        "MCP_URL": mcp_server.allowed,
        "MCP_TOKEN": "t0ken",
    }
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    await asyncio.to_thread(exec, EXAMPLES, {})
    printed = r"completed A story.\s+A story.\s+cancelled\s+(message msg_\w+\s+){3}It is 1234.\s+"
    assert re.fullmatch(printed, capsys.readouterr().out)
