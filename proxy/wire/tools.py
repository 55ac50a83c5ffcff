"""Tool declarations and `tool_choice`, as clients send them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from proxy.wire.codec import Json
from proxy.wire.tagged import tagged

MAX_GROUP_NAME = 1024

Name = Annotated[str, Field(min_length=1)]
GroupName = Annotated[str, Field(min_length=1, max_length=MAX_GROUP_NAME)]
"""The name of a namespace or a server. It is bounded, since each of the group's tools repeats it."""

WEB_SEARCH = ("web_search", "web_search_2025_08_26", "web_search_preview", "web_search_preview_2025_03_11")


@dataclass(slots=True)
class FunctionTool:
    """A function that the client runs."""

    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


@dataclass(slots=True)
class Grammar:
    """The grammar that a custom tool's input must match."""

    syntax: str | None = None
    definition: str | None = None


@dataclass(slots=True)
class CustomTool:
    """A tool that the client runs, whose input is free text."""

    name: Name
    description: str | None = None
    format: Grammar | None = None
    defer_loading: bool | None = None


if TYPE_CHECKING:
    NamedTool = FunctionTool | CustomTool
else:
    NamedTool = tagged({"function": FunctionTool, "custom": CustomTool}, lambda _: "function")


@dataclass(slots=True)
class Namespace:
    """A named group of functions and custom tools."""

    name: GroupName
    tools: list[NamedTool]
    description: str | None = None


@dataclass(slots=True)
class Environment:
    """Where a shell tool runs. Only the client's own machine is supported."""

    type: Literal["local"]
    skills: list[Json] | None = None


@dataclass(slots=True)
class BuiltinTool:
    """A tool that the API defines and the client runs."""

    type: Literal["shell", "local_shell", "apply_patch"]
    environment: Environment | None = None


@dataclass(slots=True)
class ToolSearch:
    """A tool with which the model asks the client for more tools."""

    execution: Literal["client"]
    description: str | None = None
    parameters: Json | None = None


@dataclass(slots=True)
class WebSearch:
    """A web search tool. Stock clients send it unasked, so it is accepted and left out."""


class HostedDeclaration:
    """The base of an entry of `tools` that the gateway runs itself."""

    __slots__ = ()

    @property
    def holds_credentials(self) -> bool:
        """Whether it has a secret of the caller's, which must not outlive the turn."""
        return False

    def redactions(self) -> Json:
        """The fields that the Response echoes in place of those that were sent."""
        return {}


CLIENT_TOOL_TYPES = {
    "function": FunctionTool,
    "custom": CustomTool,
    "namespace": Namespace,
    "tool_search": ToolSearch,
    **dict.fromkeys(("shell", "local_shell", "apply_patch"), BuiltinTool),
    **dict.fromkeys(WEB_SEARCH, WebSearch),
}

# Input items are stored and a hosted tool may hold credentials, so only the request's own `tools` may declare one.
if TYPE_CHECKING:
    ClientTool = FunctionTool | CustomTool | Namespace | BuiltinTool | ToolSearch | WebSearch
else:
    ClientTool = tagged(CLIENT_TOOL_TYPES, lambda _: "function")

type RequestTool = ClientTool | HostedDeclaration


@dataclass(slots=True)
class ToolReference:
    """Names a tool, or all the tools of a namespace or a server."""

    type: str
    name: str | None = None
    namespace: str | None = None
    server_label: str | None = None


@dataclass(slots=True)
class ToolChoice(ToolReference):
    """A `tool_choice` that is an object: one tool, or a list of `allowed_tools`."""

    mode: Literal["auto", "required", "none"] | None = None
    tools: list[ToolReference] | None = None


def echoed_tools(sent: list[Json], parsed: list[RequestTool]) -> list[Json]:
    """`tools` as a Response shows them: with every required key, and with no credential."""
    shown = []
    for fields, tool in zip(sent, parsed, strict=True):
        changes: Json = {}
        match tool:
            case WebSearch():
                continue
            case FunctionTool():
                changes = {"type": "function"} | {
                    key: fields.get(key) for key in ("description", "parameters", "strict")
                }
            case Namespace():
                changes = {"tools": [child | {"type": child.get("type") or "function"} for child in fields["tools"]]}
            case HostedDeclaration():
                changes = tool.redactions()
        shown.append(fields | changes)
    return shown


def echoed_choice(choice: str | ToolReference) -> str | Json:
    """`tool_choice` as a Response shows it.

    It has only the keys that the gateway reads, since some clients name a server by its whole declaration, credentials
    and all.
    """
    if isinstance(choice, str):
        return choice
    shown = {key: value for key in ("type", "name", "namespace", "server_label") if (value := getattr(choice, key))}
    if isinstance(choice, ToolChoice) and choice.type == "allowed_tools":
        shown |= {"mode": choice.mode or "auto", "tools": [echoed_choice(tool) for tool in choice.tools or ()]}
    return shown
