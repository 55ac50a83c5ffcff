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
    """A content part that holds text or a refusal."""

    text: str | None = None
    refusal: str | None = None


@dataclass(slots=True)
class AgentTextPart:
    """A sub-agent's task. Codex puts it in `encrypted_content`, in the clear, when no server has encrypted it."""

    text: Annotated[str | None, _either("encrypted_content")]


@dataclass(slots=True)
class ImagePart:
    """A content part that holds an image."""

    url: Annotated[str | None, _either(AliasPath("image_url", "url"), "image_url")] = None
    detail: str | None = None
    file_id: str | None = None


@dataclass(slots=True)
class Audio:
    """Audio data in base64, with its format."""

    data: str
    format: str


@dataclass(slots=True)
class AudioPart:
    """A content part that holds audio."""

    input_audio: Audio


@dataclass(slots=True)
class FilePart:
    """A content part that holds a file. `extracted` is filled in with its text once it has been read."""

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
    """A message of any role."""

    role: Literal["user", "assistant", "system", "developer"]
    content: Content = None
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None
    """Chat Completions' way to hold calls. Ignoring it would lose them, so it is refused."""


@dataclass(slots=True)
class AgentMessage:
    """A message from one of Codex's agents to another."""

    content: str | list[AgentPart] | None = None
    author: str | None = None
    recipient: str | None = None


@dataclass(slots=True)
class ReasoningItem:
    """A model's reasoning. `opened` is filled in with the decrypted `encrypted_content`, if that is ours."""

    summary: str | list[TextPart] | None = None
    content: str | list[TextPart] | None = None
    encrypted_content: str | None = None
    opened: bytes | None = field(default=None, init=False)
    has_state: bool = field(default=False, init=False)
    """`opened` is JSON with a provider's state, and not plain text."""


@dataclass(slots=True)
class NamedCall:
    """A call to a function or a custom tool."""

    type: str
    call_id: str
    name: str
    arguments: Payload = None
    input: Payload = None
    namespace: str | None = None
    status: str | None = None


@dataclass(slots=True)
class BuiltinCall:
    """A call to a tool that the API defines and the client runs, such as `shell`."""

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
    """The client's result for a call."""

    type: str
    content: Annotated[Content | Json, _either("output")] = None
    call_id: str | None = None
    id: str | None = None
    name: str | None = None
    status: str | None = None


@dataclass(slots=True)
class CommandResult:
    """What one command of a shell call printed, and how it ended."""

    stdout: str | None = None
    stderr: str | None = None
    outcome: Json | None = None


@dataclass(slots=True)
class ShellOutput:
    """The client's result for a shell call."""

    call_id: str
    output: str | list[CommandResult] | None = None


@dataclass(slots=True)
class ToolSearchOutput:
    """The tools that the client's tool search found."""

    tools: list[ClientTool] | None = None
    call_id: str | None = None
    execution: str | None = None


@dataclass(slots=True)
class AdditionalTools:
    """An item that declares more tools."""

    tools: list[ClientTool] | None = None


@dataclass(slots=True)
class ToolEntry:
    """A tool that an update adds: a new definition, or a reference to one that was declared."""

    definition: ClientTool | None = None
    reference: ToolReference | None = None


@dataclass(slots=True)
class ToolUpdate:
    """Changes to the set of tools."""

    add: list[ToolEntry] | None = None
    remove: list[ToolReference] | None = None
    replace: list[ToolEntry] | None = None


@dataclass(slots=True)
class ConfigurationUpdate:
    """An item that changes the effort, the text format or the tools from there on."""

    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    tools: ToolUpdate | None = None


@dataclass(slots=True)
class Compaction:
    """A sealed summary of earlier history. `opened` is filled in once it has been decrypted."""

    encrypted_content: str
    opened: bytes | None = field(default=None, init=False)


@dataclass(slots=True)
class CompactionTrigger:
    """An item that asks for the history before it to be compacted."""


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


def lacks_content(item: Any) -> bool:
    """Whether it is a message that says nothing because `content` is missing, as when it was given another name.

    Clients echo an empty answer with null for its content, or with only its id and status.
    """
    if fill_type(item) != "message" or item.get("content") is not None or item.get("tool_calls"):
        return False
    return item.get("role") != "assistant" or not item.keys() & {"content", "id", "status"}


def fill_type(item: Any) -> Any:
    """Gives an item the `type` that its keys imply, if it has none, and returns that type."""
    if not isinstance(item, dict):
        return None
    if not item.get("type"):
        item["type"] = next((kind for key, kind in _TYPE_BY_KEY.items() if item.get(key) is not None), None)
    return item["type"]
