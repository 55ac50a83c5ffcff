"""A made-up coding session of any length, served by the scripted engine with a pretend prefix cache."""

import json
from itertools import cycle

from tests.support.client import after, function_output, items_of, user
from tests.support.engine import Answer, call, thought

MODEL = "qwen3-coder"
INSTRUCTIONS = (
    "You are a coding agent in a Python repository. Read before you edit, and run the tests after each change."
)
TOOLS = [
    {"type": "function", "name": name, "parameters": {"type": "object", "properties": {field: {"type": "string"}}}}
    for name, field in (("search", "pattern"), ("read_file", "path"), ("edit_file", "path"), ("run", "command"))
]
# What the model says, and what comes back to it.
ROUNDS = [
    (
        [thought("Find where the total is computed."), call("search", {"pattern": "def total"})],
        "billing/invoice.py:41:    def total(self):",
    ),
    (
        [call("read_file", {"path": "billing/invoice.py", "lines": "41-42"})],
        "def total(self):\n    return sum(round(line.net * self.rate, 2) for line in self.lines)",
    ),
    (
        [
            thought("Each line is rounded before the sum, so the errors add up. Round once, at the end."),
            "Tax is rounded on every line. I will round the total instead.",
            call("edit_file", {"path": "billing/invoice.py", "line": 42, "text": "return round(net * self.rate, 2)"}),
        ],
        "1 line changed",
    ),
    (
        [call("run", {"command": "pytest -q tests/billing"})],
        "........................  [100%]\n24 passed in 0.61s",
    ),
    (
        ["Fixed: the total is now rounded once, and all 24 billing tests pass."],
        "Some invoices are a cent off. Find out why, and fix it.",
    ),
]


def shared_length(first, second):
    """The length of the prefix that two strings share."""
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


async def run_session(client, engine, turns, *, new_instructions_at=None):
    """Returns the responses, oldest first."""
    responses, cached, instructions, given = [], "", INSTRUCTIONS, user(ROUNDS[-1][1])

    def answer(request):
        nonlocal cached
        prompt = json.dumps([request["tools"], request["messages"]])
        hit, cached = shared_length(cached, prompt), prompt
        usage = {"prompt_tokens": len(prompt) // 4, "completion_tokens": len(json.dumps(steps)) // 4}
        return Answer(steps, usage=usage | {"prompt_tokens_details": {"cached_tokens": hit // 4}})

    for number, (steps, reply) in zip(range(1, turns + 1), cycle(ROUNDS)):
        for made in (made for step in steps if "tool_calls" in step for made in step["tool_calls"]):
            made["id"] = f"call_{number:04}"
        if number == new_instructions_at:
            instructions += " Keep your answers short."
        engine.will(answer)
        parent = after(responses[-1]) if responses else {}
        responses.append(
            await client.create(model=MODEL, instructions=instructions, tools=TOOLS, input=[given], **parent)
        )
        calls = items_of(responses[-1], "function_call")
        given = function_output(calls[0]["call_id"], reply) if calls else user(reply)
    return responses
