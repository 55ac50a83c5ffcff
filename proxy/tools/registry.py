"""The hosted tools that the gateway has. To add one, list its class at the end of this file."""

from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter

from proxy.settings import Settings
from proxy.tools.base import Approval, HostedTool
from proxy.tools.mcp.tool import McpTool
from proxy.translation.hosted_items import HostedItem, ItemRole
from proxy.translation.transcript import Transcript
from proxy.wire.codec import Json
from proxy.wire.items import ITEM_TYPES, Item
from proxy.wire.tagged import tagged
from proxy.wire.tools import CLIENT_TOOL_TYPES, HostedDeclaration, RequestTool


class ToolRegistry:
    """A set of hosted tools, and the validators for `tools` and for items that know their types."""

    def __init__(self, *tools: type[HostedTool[Any]]) -> None:
        self._tools = tools
        self._tool_of = {declaration: tool for tool in tools for declaration in tool.declaration_types.values()}
        self.item_types = {name: item for tool in tools for name, item in tool.item_types.items()}
        declaration_types = {name: kind for tool in tools for name, kind in tool.declaration_types.items()}

        self._approval_fields = {name: item.approval_field for name, item in self.item_types.items()}
        self._approval_marks = [name.encode() for name, field in self._approval_fields.items() if field]

        any_item: Any = tagged(ITEM_TYPES | self.item_types)
        any_tool: Any = tagged(CLIENT_TOOL_TYPES | declaration_types, lambda _: "function")
        self.items_adapter: TypeAdapter[list[Item | HostedItem]] = TypeAdapter(list[any_item])
        self.tools_adapter: TypeAdapter[list[RequestTool]] = TypeAdapter(list[any_tool])

    def check(self, declarations: Sequence[HostedDeclaration], history: Transcript, settings: Settings) -> None:
        """Has each tool refuse a turn that it may not or cannot serve."""
        if declarations or history.control_items:
            for tool in self._tools:
                tool.check([own for own in declarations if self._tool_of[type(own)] is tool], history, settings)

    def create(self, declarations: Sequence[HostedDeclaration], settings: Settings) -> list[HostedTool[Any]]:
        """The tools of one turn."""
        return [self._tool_of[type(declaration)](declaration, settings) for declaration in declarations]

    def denials(self, history: Transcript) -> list[Approval]:
        return [denial for tool in self._tools for denial in tool.denials(history)] if history.control_items else []

    def approval_of(self, item: Json) -> str | None:
        """The id of the approval that an item asks for, gives or was run under."""
        field = self._approval_fields.get(item.get("type", ""))
        return item.get(field) if field else None

    def may_hold_approvals(self, items: bytes) -> bool:
        """False if `approval_of` would find nothing in these encoded items."""
        return any(mark in items for mark in self._approval_marks)

    def role_of(self, item: Json) -> ItemRole | None:
        """An output item's role in the tool loop, or None if it belongs to no hosted tool."""
        hosted = self.item_types.get(item["type"])
        return hosted.item_role if hosted else None

    def count_calls(self, items: Sequence[Json]) -> int:
        """How many of these output items are calls that the gateway ran."""
        return sum(self.role_of(item) is ItemRole.CALL for item in items)


HOSTED_TOOLS = ToolRegistry(McpTool)
