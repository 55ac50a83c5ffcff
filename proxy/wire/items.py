"""Input items, in every form that clients send or echo back. Unknown keys are ignored, and null means absent."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, Field

from proxy.wire.codec import Json
from proxy.wire.request import ReasoningOptions, TextOptions
from proxy.wire.tagged import tagged
from proxy.wire.tools import ClientTool, ToolReference


def _either(*names: str | AliasPath) -> Any:
    return Field(validation_alias=AliasChoices(*names))


@dataclass(slots=True)
class TextPart:
    text: str | None = None
    refusal: str | None = None


@dataclass(slots=True)
class AgentTextPart:
    """Codex puts a sub-agent's task here, in the clear, when the server has not encrypted it."""

    text: Annotated[str | None, _either("encrypted_content")]


@dataclass(slots=True)
class ImagePart:
    url: Annotated[str | None, _either(AliasPath("image_url", "url"), "image_url")] = None
    detail: str | None = None
    file_id: str | None = None


@dataclass(slots=True)
class Audio:
    data: str
    format: str


@dataclass(slots=True)
class AudioPart:
    input_audio: Audio


@dataclass(slots=True)
class FilePart:
    filename: str | None = None
    file_data: str | None = None
    file_id: str | None = None
    file_url: str | None = None
    extracted: str = field(default="", init=False)


def _guess_part(part: Json) -> str | None:
    keys = {"text": "text", "refusal": "refusal", "image_url": "input_image", "file_data": "input_file"}
    return next((kind for key, kind in keys.items() if part.get(key) is not None), None)


_TEXT_PARTS = dict.fromkeys(("input_text", "output_text", "text", "summary_text", "reasoning_text"), TextPart)
_PARTS = _TEXT_PARTS | {
    "refusal": TextPart,
    "input_image": ImagePart,
    "image_url": ImagePart,
    "input_audio": AudioPart,
    "input_file": FilePart,
}

if TYPE_CHECKING:
    Part = TextPart | AgentTextPart | ImagePart | AudioPart | FilePart
    AgentPart = Part
else:
    Part = tagged(_PARTS, _guess_part)
    AgentPart = tagged(_PARTS | {"encrypted_content": AgentTextPart}, _guess_part)

Content = str | list[Part] | None
Payload = str | Json | None


@dataclass(slots=True)
class Message:
    role: Literal["user", "assistant", "system", "developer"]
    content: Content = None
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None
    """Chat Completions' way to hold calls. Ignoring it would lose them, so it is refused."""


@dataclass(slots=True)
class AgentMessage:
    content: str | list[AgentPart] | None = None
    author: str | None = None
    recipient: str | None = None


@dataclass(slots=True)
class ReasoningItem:
    summary: str | list[TextPart] | None = None
    content: str | list[TextPart] | None = None
    encrypted_content: str | None = None
    opened: bytes | None = field(default=None, init=False)


@dataclass(slots=True)
class NamedCall:
    type: str
    call_id: str
    name: str
    arguments: Payload = None
    input: Payload = None
    namespace: str | None = None
    status: str | None = None


@dataclass(slots=True)
class BuiltinCall:
    type: str
    action: Payload = None
    operation: Payload = None
    arguments: Payload = None
    call_id: str | None = None
    id: str | None = None
    status: str | None = None
    execution: str | None = None


@dataclass(slots=True)
class ToolOutput:
    type: str
    content: Annotated[Content | Json, _either("output")] = None
    call_id: str | None = None
    id: str | None = None
    name: str | None = None
    status: str | None = None


@dataclass(slots=True)
class CommandResult:
    stdout: str | None = None
    stderr: str | None = None
    outcome: Json | None = None


@dataclass(slots=True)
class ShellOutput:
    call_id: str
    output: str | list[CommandResult] | None = None


@dataclass(slots=True)
class ToolSearchOutput:
    tools: list[ClientTool] | None = None
    call_id: str | None = None
    execution: str | None = None


@dataclass(slots=True)
class AdditionalTools:
    tools: list[ClientTool] | None = None


@dataclass(slots=True)
class ToolEntry:
    definition: ClientTool | None = None
    reference: ToolReference | None = None


@dataclass(slots=True)
class ToolUpdate:
    add: list[ToolEntry] | None = None
    remove: list[ToolReference] | None = None
    replace: list[ToolEntry] | None = None


@dataclass(slots=True)
class ConfigurationUpdate:
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    tools: ToolUpdate | None = None


@dataclass(slots=True)
class Compaction:
    encrypted_content: str
    opened: bytes | None = field(default=None, init=False)


@dataclass(slots=True)
class CompactionTrigger:
    pass


@dataclass(slots=True)
class ForeignCall:
    """What a hosted tool of another provider did. No model here can use it, so it adds nothing to the prompt."""


# Registering a hosted tool for one of these types takes that type off the list.
_FOREIGN_CALLS = """
    clock_call clock_call_output code_interpreter_call computer_call computer_call_output current_time_reminder
    file_search_call image_generation_call program program_output reasoning_deadline video_metadata_call
    video_metadata_call_output video_read_call video_read_call_output web_search_call
    """
_OUTPUTS = ("function_call_output", "custom_tool_call_output", "local_shell_call_output", "apply_patch_call_output")
ITEM_TYPES = {
    "message": Message,
    "agent_message": AgentMessage,
    "reasoning": ReasoningItem,
    **dict.fromkeys(("function_call", "custom_tool_call"), NamedCall),
    **dict.fromkeys(("shell_call", "local_shell_call", "apply_patch_call", "tool_search_call"), BuiltinCall),
    **dict.fromkeys(_OUTPUTS, ToolOutput),
    "shell_call_output": ShellOutput,
    "tool_search_output": ToolSearchOutput,
    "additional_tools": AdditionalTools,
    "configuration_update": ConfigurationUpdate,
    "compaction": Compaction,
    "compaction_trigger": CompactionTrigger,
    **dict.fromkeys(_FOREIGN_CALLS.split(), ForeignCall),
}
"""The class of each item `type`, but for those that hosted tools register."""

type Item = (
    Message
    | AgentMessage
    | ReasoningItem
    | NamedCall
    | BuiltinCall
    | ToolOutput
    | ShellOutput
    | ToolSearchOutput
    | AdditionalTools
    | ConfigurationUpdate
    | Compaction
    | CompactionTrigger
    | ForeignCall
)

_TYPE_BY_KEY = {
    "role": "message",
    "arguments": "function_call",
    "output": "function_call_output",
    "input": "custom_tool_call",
    "summary": "reasoning",
    "encrypted_content": "reasoning",
    "content": "message",
    "id": "item_reference",
}


def fill_type(item: Any) -> Any:
    """Gives an item the `type` that its keys imply, if it has none, and returns that type."""
    if not isinstance(item, dict):
        return None
    if not item.get("type"):
        item["type"] = next((kind for key, kind in _TYPE_BY_KEY.items() if item.get(key) is not None), None)
    return item["type"]
