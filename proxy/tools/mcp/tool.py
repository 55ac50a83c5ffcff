"""An MCP server as a hosted tool: its listing, its approvals and its calls, as items and events."""

import asyncio
import re
import time
from base64 import b32hexencode
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from hashlib import sha256
from importlib import import_module
from itertools import islice
from typing import TYPE_CHECKING, ClassVar, override
from urllib.parse import parse_qsl

from proxy.settings import DAY, Settings
from proxy.tools.base import Approval, HostedTool, ToolExecution
from proxy.tools.mcp import policy
from proxy.tools.mcp.declaration import McpServer
from proxy.tools.mcp.items import ARGUMENTS, ListedTool, McpApprovalRequest, McpApprovalResponse, McpCall, McpListing
from proxy.translation.output import OutputBuilder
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
_TIMED_CHECK = re.compile("[0-9a-v]{8}")
_TIMED_CHECKS = 32**_CHECK_DIGITS
_FIRST_TIMED = 1_700_000_000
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
        for request in policy.answered_calls(history, approved=True):
            if all(server.server_label != request.server_label for server in declarations):
                label = quoted(request.server_label)
                raise invalid("tools", f"A call to {label} is approved, but it is not in 'tools'.")

    async def _connection(self) -> "McpSession":
        if self._session is None:
            # The SDK takes half a second to load, which would stall every stream if it ran on the event loop.
            module = await asyncio.to_thread(import_module, "proxy.tools.mcp.session")
            self._session = self._session or module.McpSession(self.declaration, self.settings)
        return self._session

    def _digest(self, item_id: str, *facts: object) -> str:
        server = self.declaration
        return sha256(encode([item_id, server.server_label, server.public_url, *facts])).hexdigest()

    def _bound_id(self, item_id: str, *facts: object) -> str:
        """An id that ends in a digest of what its item is about, so that it cannot be moved to anything else."""
        return item_id + self._digest(item_id, *facts)[:_CHECK_DIGITS]

    def _is_bound(self, item_id: str | None, *facts: object) -> bool:
        return item_id is not None and item_id == self._bound_id(item_id[:-_CHECK_DIGITS], *facts)

    def _approval_id(self, item_id: str, name: str, arguments: str) -> str:
        """A bound id that also tells its age. An id has no room for both, so it ends in the sum of digest and time."""
        digest = int(self._digest(item_id, name, arguments), 16)
        return item_id + b32hexencode(((digest + int(time.time())) % _TIMED_CHECKS).to_bytes(5)).decode().lower()

    def _asked_at(self, request: McpApprovalRequest) -> int | None:
        """The time in an approval's id, or None if it is from before ids had one. Raises if it is another call's."""
        if self._is_bound(request.id, request.name, request.arguments):
            return None
        item_id, check = request.id[:-_CHECK_DIGITS], request.id[-_CHECK_DIGITS:]
        if _TIMED_CHECK.fullmatch(check):
            digest = int(self._digest(item_id, request.name, request.arguments), 16)
            asked_at: int = (int(check, 32) - digest) % _TIMED_CHECKS
            if _FIRST_TIMED < asked_at < time.time() + DAY:
                return asked_at
        raise invalid("input", f"The approval of {quoted(request.id)} is for another call or another server.")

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
    def approvals(self, history: Transcript) -> list[Approval]:
        requests = policy.answered_calls(history, approved=True)
        return [
            self._approval(request) for request in requests if request.server_label == self.declaration.server_label
        ]

    def _approval(self, request: McpApprovalRequest) -> Approval:
        asked_at = self._asked_at(request)
        if request.name not in self._listed:
            raise invalid("tools", f"The approved tool {quoted(request.name)} is no longer among the allowed tools.")
        return Approval(
            request.id, _opener(request), partial(self._result_of, request.name, request.arguments), asked_at
        )

    @classmethod
    @override
    def denials(cls, history: Transcript) -> list[Approval]:
        return [Approval(r.id, _opener(r)) for r in policy.answered_calls(history, approved=False)]

    @override
    def start(self, output: OutputBuilder, function: Tool, arguments: str) -> ToolExecution | None:
        name, arguments = function.key.name, arguments.strip() or "{}"
        if not policy.needs_approval(self.declaration, self._listed[name]):
            call = _CallItem(self.declaration.server_label, name, arguments, None, output)
            return _McpExecution(call, partial(self._result_of, name, arguments))
        item = {"type": "mcp_approval_request", "id": self._approval_id(output.next_id("mcpr"), name, arguments)}
        output.close(
            output.open(item | {"server_label": self.declaration.server_label, "name": name, "arguments": arguments})
        )
        return None

    async def _result_of(self, name: str, arguments: str) -> Json:
        """The `output` or the `error` of a call."""
        try:
            if not isinstance(given := parse_leniently(arguments), dict):
                raise policy.McpFailure("The arguments are not a JSON object.", _INVALID_PARAMS)
            text, failed = await (await self._connection()).call(name, given)
        except policy.McpFailure as failure:
            return _protocol_error(failure.code, self._redacted(str(failure)))
        if failed:
            return {
                "error": {"type": "mcp_tool_execution_error", "content": self._redacted(text) or "The tool failed."}
            }
        return {"output": self._redacted(text, is_result=True)}

    @override
    async def aclose(self) -> None:
        if self._session:
            await self._session.aclose()


class _CallItem:
    """An open `mcp_call` item."""

    def __init__(
        self, server_label: str, name: str, arguments: str, approval: str | None, output: OutputBuilder
    ) -> None:
        self._output = output
        self._call = call = output.open(
            {
                "type": "mcp_call",
                "id": output.next_id("mcp"),
                "status": "in_progress",
                "server_label": server_label,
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

    def set_result(self, result: Json) -> None:
        self._call.item |= result

    def set_notice(self, text: str, *, is_error: bool) -> None:
        self.set_result(_protocol_error(policy.INTERNAL_ERROR, text) if is_error else {"output": text})

    def close(self) -> None:
        status = "failed" if self._call.item["error"] else "completed"
        self._call.report_progress(f"response.mcp_call.{status}")
        self._output.close(self._call, status)


def _opener(request: McpApprovalRequest) -> Callable[[OutputBuilder], _CallItem]:
    return partial(_CallItem, request.server_label, request.name, request.arguments, request.id)


def _protocol_error(code: int, message: str) -> Json:
    return {"error": {"type": "mcp_protocol_error", "code": code, "message": message}}


@dataclass(slots=True)
class _McpExecution:
    item: _CallItem
    call: Callable[[], Awaitable[Json]]

    async def run(self) -> None:
        self.item.set_result(await self.call())

    def close(self) -> None:
        self.item.close()
