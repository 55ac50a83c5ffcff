"""An MCP server as a hosted tool: its listing, its approvals and its calls, as items and events."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from hashlib import sha256
from importlib import import_module
from itertools import islice
from typing import TYPE_CHECKING, ClassVar, override
from urllib.parse import parse_qsl

from proxy.settings import Settings
from proxy.tools.base import HostedTool, ToolExecution
from proxy.tools.mcp import policy
from proxy.tools.mcp.declaration import McpServer
from proxy.tools.mcp.items import ARGUMENTS, ListedTool, McpApprovalRequest, McpApprovalResponse, McpCall, McpListing
from proxy.translation.output import OpenItem, OutputBuilder
from proxy.translation.toolset import Tool
from proxy.translation.transcript import Transcript
from proxy.wire.codec import Json, encode, parse_leniently
from proxy.wire.errors import ApiError, invalid, quoted

if TYPE_CHECKING:
    from proxy.tools.mcp.session import McpSession

_SECRET_NAME = re.compile("auth|cookie|credential|key|pass|secret|sig|token", re.IGNORECASE)
_HIDDEN = "\ud800"
"""Marks a secret's place. No text holds it, and it is too short for a later secret to match within it."""
_LISTINGS_TRIED = 16
_CHECK_DIGITS = 8
_INVALID_PARAMS = -32602


class McpTool(HostedTool[McpServer]):
    """One MCP server that a request names."""

    declaration_types: ClassVar = {"mcp": McpServer}
    item_types: ClassVar = {
        "mcp_list_tools": McpListing,
        "mcp_call": McpCall,
        "mcp_approval_request": McpApprovalRequest,
        "mcp_approval_response": McpApprovalResponse,
    }

    def __init__(self, declaration: McpServer, settings: Settings) -> None:
        super().__init__(declaration, settings)
        self._session: McpSession | None = None
        self._listed: dict[str, ListedTool] = {}

    @classmethod
    @override
    def check(cls, declarations: Sequence[McpServer], history: Transcript, settings: Settings) -> None:
        policy.check_servers(declarations, settings.mcp_allow)
        for request in policy.approved_calls(history):
            if all(server.server_label != request.server_label for server in declarations):
                label = quoted(request.server_label)
                raise invalid("tools", f"A call to {label} is approved, but it is not in 'tools'.")

    async def _connection(self) -> "McpSession":
        if self._session is None:
            # The SDK takes half a second to load, which would stall every stream if it ran on the event loop.
            module = await asyncio.to_thread(import_module, "proxy.tools.mcp.session")
            self._session = self._session or module.McpSession(self.declaration, self.settings)
        return self._session

    def _bound_id(self, item_id: str, *facts: object) -> str:
        """An id that ends in a digest of what its item is about, so that it cannot be moved to anything else."""
        server = self.declaration
        digest = sha256(encode([item_id, server.server_label, server.public_url, *facts]))
        return item_id + digest.hexdigest()[:_CHECK_DIGITS]

    def _is_bound(self, item_id: str | None, *facts: object) -> bool:
        return item_id is not None and item_id == self._bound_id(item_id[:-_CHECK_DIGITS], *facts)

    def _redacted(self, text: str, *, is_result: bool = False) -> str:
        """The text without the credentials that the server was sent, in case it quotes them."""
        server = self.declaration
        given = [*(server.headers or {}).items(), *parse_qsl(server.server_url.partition("?")[2])]
        # A header such as `X-Team: research` is no secret, and hiding its value would spoil ordinary results.
        secrets = [
            server.authorization,
            *(value for name, value in given if not is_result or _SECRET_NAME.search(name)),
        ]
        for secret in secrets:
            if secret and len(secret := secret.removeprefix("Bearer ")) > 3:
                text = text.replace(secret, _HIDDEN)
        return text.replace(_HIDDEN, "[hidden]")

    def _earlier_listing(self, history: Transcript) -> list[ListedTool] | None:
        """The newest listing in the history that was made for this server and this filter."""
        items, label = (control.item for control in reversed(history.control_items)), self.declaration.server_label
        listings = (item for item in items if isinstance(item, McpListing) and item.server_label == label)
        for listing in islice(listings, _LISTINGS_TRIED):  # Each try hashes the whole filter.
            if not listing.error and self._is_bound(listing.id, self.declaration.allowed_tools):
                return listing.tools or []
        return None

    def _use_listing(self, listed: list[ListedTool]) -> list[Tool]:
        self._listed = {tool.name: tool for tool in listed}
        return policy.offered_tools(self.declaration, self._listed.values())

    @override
    def functions(self, history: Transcript) -> list[Tool]:
        return self._use_listing(self._earlier_listing(history) or [])

    @override
    async def discover(self, output: OutputBuilder, history: Transcript) -> list[Tool]:
        earlier = self._earlier_listing(history)
        return self._use_listing(await self._list(output) if earlier is None else earlier)

    async def _list(self, output: OutputBuilder) -> list[ListedTool]:
        server = self.declaration
        item_id = self._bound_id(output.next_id("mcpl"), server.allowed_tools)
        fields = {"type": "mcp_list_tools", "id": item_id, "server_label": server.server_label, "tools": []}
        listing = output.open(fields)
        listing.report_progress("response.mcp_list_tools.in_progress")
        session = await self._connection()
        try:
            tools = [tool for tool in await session.list_tools() if policy.is_offered(server, tool)]
        except policy.McpFailure as failure:
            reason = listing.item["error"] = self._redacted(str(failure))
            listing.report_progress("response.mcp_list_tools.failed")
            message = f"The tools of the MCP server {quoted(server.server_label)} cannot be listed. {reason}"
            raise ApiError(424, "mcp_list_tools_failed", message, param="tools") from None
        listing.item |= {"tools": [asdict(tool) for tool in tools], "error": None}
        listing.report_progress("response.mcp_list_tools.completed")
        output.close(listing)
        return tools

    @override
    def resume(self, output: OutputBuilder, history: Transcript) -> list[ToolExecution]:
        requests = [r for r in policy.approved_calls(history) if r.server_label == self.declaration.server_label]
        for request in requests:
            if not self._is_bound(request.id, request.name, request.arguments):
                raise invalid("input", f"The approval of {quoted(request.id)} is for another call or another server.")
            if request.name not in self._listed:
                raise invalid(
                    "tools", f"The approved tool {quoted(request.name)} is no longer among the allowed tools."
                )
        return [self._open(output, request.name, request.arguments, request.id) for request in requests]

    @override
    def start(self, output: OutputBuilder, function: Tool, arguments: str) -> ToolExecution | None:
        name, arguments = function.key.name, arguments.strip() or "{}"
        if not policy.needs_approval(self.declaration, self._listed[name]):
            return self._open(output, name, arguments, None)
        item = {"type": "mcp_approval_request", "id": self._bound_id(output.next_id("mcpr"), name, arguments)}
        output.close(
            output.open(item | {"server_label": self.declaration.server_label, "name": name, "arguments": arguments})
        )
        return None

    def _open(self, output: OutputBuilder, name: str, arguments: str, approval: str | None) -> ToolExecution:
        call = output.open(
            {
                "type": "mcp_call",
                "id": output.next_id("mcp"),
                "status": "in_progress",
                "server_label": self.declaration.server_label,
                "name": name,
                "arguments": "",
                "approval_request_id": approval,
                "output": None,
                "error": None,
            }
        )
        call.report_progress("response.mcp_call.in_progress")
        call.write(ARGUMENTS, arguments)
        call.end_text()
        return _McpExecution(self, output, call)

    async def result_of(self, name: str, arguments: str) -> Json:
        """The `output` or the `error` of a call."""
        try:
            if not isinstance(given := parse_leniently(arguments), dict):
                raise policy.McpFailure("The arguments are not a JSON object.", _INVALID_PARAMS)
            text, failed = await (await self._connection()).call(name, given)
        except policy.McpFailure as failure:
            return {
                "error": {"type": "mcp_protocol_error", "code": failure.code, "message": self._redacted(str(failure))}
            }
        if failed:
            return {
                "error": {"type": "mcp_tool_execution_error", "content": self._redacted(text) or "The tool failed."}
            }
        return {"output": self._redacted(text, is_result=True)}

    @override
    async def aclose(self) -> None:
        if self._session:
            await self._session.aclose()


@dataclass(slots=True)
class _McpExecution:
    tool: McpTool
    output: OutputBuilder
    call: OpenItem

    async def run(self) -> None:
        self.call.item |= await self.tool.result_of(self.call.item["name"], self.call.item["arguments"])

    def close(self) -> None:
        status = "failed" if self.call.item["error"] else "completed"
        self.call.report_progress(f"response.mcp_call.{status}")
        self.output.close(self.call, status)
