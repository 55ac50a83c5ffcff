"""The examples of docs/long-work.md run as they stand."""

import asyncio
import re
from pathlib import Path

from tests.support.engine import Answer
from tests.support.mcp_server import calls

PAGE = Path(__file__).parents[2] / "docs/long-work.md"
EXAMPLES = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))


def answer(request):
    last = request["messages"][-1]
    if last["role"] == "tool":
        return Answer([f"It is {last['content']}."])
    if request.get("tools"):
        return calls(("add", {"a": 1200, "b": 34}))
    return Answer([60] if "million" in last["content"] else ["A story.\n"])


async def test_the_examples_run(one, engine, desk, monkeypatch, capsys):
    engine.default = answer
    given = {
        "OPENAI_BASE_URL": f"{one.url}/v1",
        "OPENAI_API_KEY": one.key,
        "MCP_URL": desk.allowed,
        "MCP_TOKEN": "t0ken",
    }
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    await asyncio.to_thread(exec, EXAMPLES, {})
    printed = r"completed A story.\s+A story.\s+cancelled\s+(message msg_\w+\s+){3}It is 1234.\s+"
    assert re.fullmatch(printed, capsys.readouterr().out)
