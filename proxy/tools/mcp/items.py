"""The items of MCP in a history, and what the model is shown of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, override

from proxy.translation.channels import Channel
from proxy.translation.entries import ControlItem, Entry, ToolCall, ToolKey, ToolResult
from proxy.translation.hosted_items import HostedItem, ItemRole
from proxy.translation.tool_kinds import as_arguments
from proxy.wire.codec import Json, encode

ARGUMENTS = Channel("response.mcp_call_arguments.delta", "arguments")


def tool_key(server_label: str, name: str) -> ToolKey:
    return ToolKey("mcp", server_label, name)


@dataclass(slots=True)
class ListedTool:
    """One tool that a server offers."""

    name: str
    input_schema: Json | None = None
    description: str | None = None
    annotations: Json | None = None


@dataclass(slots=True)
class McpListing(HostedItem):
    """An `mcp_list_tools` item: the tools that a server offered. Later turns use it and do not ask again."""

    item_role = ItemRole.SETUP
    progress_event = "response.mcp_list_tools"
    when_cut_off: ClassVar[Json] = {"error": "The listing was cut off."}

    server_label: str
    tools: list[ListedTool] | None = None
    id: str | None = None
    error: Any = None

    @override
    def entries(self) -> Sequence[Entry]:
        return [ControlItem(self)]


@dataclass(slots=True)
class McpCall(HostedItem):
    """An `mcp_call` item: a call that the gateway made, with its output or its error."""

    item_role = ItemRole.CALL
    channels = (ARGUMENTS,)
    progress_event = "response.mcp_call"
    approval_field = "approval_request_id"

    server_label: str
    name: str
    arguments: str | None = None
    id: str | None = None
    output: str | None = None
    error: Any = None
    approval_request_id: str | None = None

    @override
    def entries(self) -> Sequence[Entry]:
        call = ToolCall(self.id or "mcp_call", tool_key(self.server_label, self.name), as_arguments(self.arguments))
        text = f"Error: {_error_text(self.error)}" if self.error else self.output
        result = ToolResult(
            call.call_id, ["The call was cut off; it may or may not have run." if text is None else text]
        )
        return [ControlItem(self), call, result] if self.approval_request_id else [call, result]


@dataclass(slots=True)
class McpApprovalRequest(HostedItem):
    """An `mcp_approval_request` item: a call that waits for the client's approval."""

    item_role = ItemRole.APPROVAL
    approval_field = "id"

    id: str
    server_label: str
    name: str
    arguments: str

    @override
    def entries(self) -> Sequence[Entry]:
        # Only a denial answers this call. Once it is approved, the call that was really made takes its place.
        key, arguments = tool_key(self.server_label, self.name), as_arguments(self.arguments)
        return [ControlItem(self), ToolCall(self.id or "mcp_call", key, arguments, optional=True)]


@dataclass(slots=True)
class McpApprovalResponse(HostedItem):
    """An `mcp_approval_response` item: the client's answer to an approval request."""

    item_role = ItemRole.APPROVAL
    approval_field = "approval_request_id"

    approval_request_id: str
    approve: bool
    reason: str | None = None

    @override
    def entries(self) -> Sequence[Entry]:
        if self.approve:
            return [ControlItem(self)]
        denial = f"The user did not allow this call. {self.reason or ''}".strip()
        return [ControlItem(self), ToolResult(self.approval_request_id, [denial])]


def _error_text(error: object) -> str:
    detail = error.get("message") or error.get("content") if isinstance(error, dict) else error
    return detail if isinstance(detail, str) else encode(detail).decode()
