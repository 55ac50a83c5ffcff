"""What a model is told when it has to be asked again, and what the client is told if it slips once more."""

from typing import NamedTuple

from proxy.translation.repair.slips import Slip
from proxy.translation.tool_kinds import object_schema
from proxy.translation.toolset import AllowedTools, Tool
from proxy.wire.codec import Json
from proxy.wire.errors import ApiError


class Correction(NamedTuple):
    """A note that ends one prompt, and the error for a reply that is no better."""

    note: str
    code: str
    failure: str


_CORRECTIONS = {
    Slip.INVALID_ARGUMENTS: Correction(
        "The arguments of your call were wrong: {detail}.",
        "invalid_tool_call",
        "The model twice gave a call invalid arguments: {detail}.",
    ),
    Slip.UNREADABLE_CALL: Correction(
        "Your tool call could not be parsed. Make it again, in exactly the format that you were shown.",
        "malformed_tool_call",
        "The model twice wrote a tool call that cannot be parsed. Check the engine's tool parser. {detail}",
    ),
    Slip.UNKNOWN_TOOL: Correction(
        "The tool that you called does not exist. {tools}",
        "invalid_tool_call",
        "The model twice called a tool that does not exist.",
    ),
    Slip.FORBIDDEN_CALL: Correction(
        "{tools}",
        "tool_choice_not_honoured",
        "The engine ignored 'tool_choice' twice: the model only made calls that it forbids.",
    ),
    Slip.MISSING_CALL: Correction(
        "",
        "tool_choice_not_honoured",
        "The engine ignored 'tool_choice' twice: the model made none of the calls that it requires.",
    ),
    Slip.NO_ANSWER: Correction(
        "You gave no answer. Go on with the task, or give your final answer now.",
        "no_answer",
        "The model was asked twice, and gave neither an answer nor a tool call.",
    ),
}


def note_for(slip: Slip, allowed: AllowedTools, detail: str = "") -> str:
    tools = "No tool can be called now. Answer in words."
    if allowed.tools:
        tools = f"The only tools that you may call now are: {', '.join(allowed.tools)}."
    return _CORRECTIONS[slip].note.format(tools=tools, detail=detail)


def failure_for(slip: Slip, detail: str = "") -> ApiError:
    correction = _CORRECTIONS[slip]
    return ApiError(502, correction.code, correction.failure.format(detail=detail).strip())


def call_as_json(tools: dict[str, Tool]) -> tuple[str, Json]:
    """How to ask for a call to one of these tools as a JSON answer, and the `response_format` that enforces it."""
    (name, tool), *others = tools.items()
    note, schema = f"Call the tool {name} now: give its arguments as a JSON object and nothing else.", tool.schema
    if others:
        note = 'Call one of the tools now: give {"name": ..., "arguments": {...}} as JSON and nothing else.'
        schema = object_schema(["name", "arguments"], name={"enum": list(tools)}, arguments={"type": "object"})
    return note, {"type": "json_schema", "json_schema": {"name": "call", "schema": schema}}
