"""Which MCP servers may be contacted, which of their tools are offered, and which calls need approval."""

import posixpath
from collections.abc import Iterable, Sequence
from itertools import takewhile
from urllib.parse import unquote

import httpx

from proxy.tools.mcp.declaration import ApprovalRules, McpServer, ToolFilter
from proxy.tools.mcp.items import ListedTool, McpApprovalRequest, McpApprovalResponse, McpCall, tool_key
from proxy.translation.entries import ControlItem, Entry, ToolCall, from_assistant
from proxy.translation.toolset import Tool
from proxy.translation.transcript import Transcript
from proxy.wire.errors import invalid, quoted

INTERNAL_ERROR = -32603  # JSON-RPC's.
MAX_SERVERS = 64  # The history is searched once for each.


class McpFailure(Exception):
    """A listing or a call that got no result. `code` is a JSON-RPC error code."""

    def __init__(self, message: str, code: int = INTERNAL_ERROR) -> None:
        super().__init__(message)
        self.code = code


def is_allowed(url: str, allowed: Sequence[str]) -> bool:
    """The same scheme, host and port as an allowed URL, and its path or one below it."""
    try:
        target = httpx.URL(url)
    except httpx.InvalidURL:
        return False
    # A server may decode the path once more than we do, or take a backslash or `..;` as a step.
    path = unquote(target.path).replace("\\", "/")
    if target.userinfo or any(step.startswith("..") for step in path.split("/")):
        return False
    return any(
        (target.scheme, target.host, target.port) == (base.scheme, base.host, base.port)
        and f"{posixpath.normpath(path)}/".startswith(f"{base.path.rstrip('/')}/")
        for base in map(httpx.URL, allowed)
    )


def check_servers(tools: Sequence[McpServer], allowed: Sequence[str]) -> None:
    if len(tools) > MAX_SERVERS:
        raise invalid("tools", f"'tools' names more than {MAX_SERVERS} MCP servers.")
    labels: set[str] = set()
    for tool in tools:
        label = quoted(tool.server_label)
        if not is_allowed(tool.server_url, allowed):
            message = f"The MCP server {label} may not be contacted. The operator can allow it with --mcp-allow."
            raise invalid("tools", message, "mcp_server_not_allowed")
        if tool.server_label in labels:
            raise invalid("tools", f"Two MCP servers have the label {label}.")
        labels.add(tool.server_label)


def _matches(rule: ToolFilter, tool: ListedTool) -> bool:
    read_only = bool((tool.annotations or {}).get("readOnlyHint"))
    return (rule.tool_names is None or tool.name in rule.tool_names) and rule.read_only in (None, read_only)


def is_offered(server: McpServer, tool: ListedTool) -> bool:
    rule = server.allowed_tools
    return rule is None or _matches(ToolFilter(rule) if isinstance(rule, list) else rule, tool)


def offered_tools(server: McpServer, listed: Iterable[ListedTool]) -> list[Tool]:
    return [
        Tool(
            tool_key(server.server_label, tool.name),
            tool.description or "",
            tool.input_schema,
            group_description=server.server_description,
        )
        for tool in listed
        if is_offered(server, tool)
    ]


def needs_approval(server: McpServer, tool: ListedTool) -> bool:
    rule = server.require_approval
    if not isinstance(rule, ApprovalRules):
        return rule != "never"
    return _names(rule.always, tool) or not _names(rule.never, tool)


def _names(rule: ToolFilter | None, tool: ListedTool) -> bool:
    """An empty filter waives no approval."""
    return rule is not None and rule != ToolFilter() and _matches(rule, tool)


def answered_calls(transcript: Transcript, *, approved: bool) -> list[McpApprovalRequest]:
    """The calls that this request's own input approves, or denies.

    The first answer to a request is the one that counts. It is spent once it is stored or the model has spoken
    after it.
    """
    asked: dict[str, McpApprovalRequest] = {}
    answers: dict[str, ControlItem] = {}
    for control in transcript.control_items:
        if isinstance(control.item, McpApprovalRequest):
            asked.setdefault(control.item.id, control.item)
        elif isinstance(control.item, McpApprovalResponse | McpCall):
            answers.setdefault(control.item.approval_request_id or "", control)
    if not answers:
        return []
    requests = []
    for entry in takewhile(lambda entry: not _spends_approvals(entry), reversed(list(transcript.entries()))):
        if (
            isinstance(entry, ControlItem)
            and not entry.stored
            and isinstance(answer := entry.item, McpApprovalResponse)
        ):
            if (request := asked.get(answer.approval_request_id)) is None:
                raise invalid(
                    "input", f"No mcp_approval_request with id {quoted(answer.approval_request_id)} was found."
                )
            if answer.approve == approved and answers[request.id] is entry:
                requests.append(request)
    return requests[::-1]


def _spends_approvals(entry: Entry) -> bool:
    return from_assistant(entry) and not (isinstance(entry, ToolCall) and entry.optional)
