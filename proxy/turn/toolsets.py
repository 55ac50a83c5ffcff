"""An agent declares the same tools on every turn, so they are parsed and encoded once."""

from collections.abc import Hashable
from typing import NamedTuple

from msgspec import Raw

from proxy.bounds.cache import Cache, CacheSection
from proxy.tools.registry import ToolRegistry
from proxy.translation.entries import ControlItem
from proxy.translation.toolset import Toolset, current_tools
from proxy.wire import items
from proxy.wire.codec import encode, parse_json, validate
from proxy.wire.errors import invalid
from proxy.wire.tools import HostedDeclaration, echoed_tools

MAX_TOOLS = 4096
_DECLARING = (items.AdditionalTools, items.ToolSearchOutput, items.ConfigurationUpdate)


class DeclaredTools(NamedTuple):
    """The tools of a turn, from its `tools` and from the items of its history that add or remove some."""

    client: Toolset
    """Those that the client runs."""
    hosted: list[HostedDeclaration]
    """Those that the gateway runs."""
    echo: Raw
    """`tools` as the Response shows it."""


_NONE = DeclaredTools(Toolset([]), [], Raw(b"[]"))


class ToolsetCache:
    """Parses `tools`, and keeps the result for the tenant's next request."""

    def __init__(self, registry: ToolRegistry, cache: Cache) -> None:
        self._adapter = registry.tools_adapter
        self._known: CacheSection[Hashable, DeclaredTools] = cache.section()

    def parse(self, tenant: str, sent: bytes, control_items: tuple[ControlItem, ...]) -> DeclaredTools:
        declaring = tuple(control for control in control_items if isinstance(control.item, _DECLARING))
        if sent == b"[]" and not declaring:
            return _NONE
        key = (tenant, sent, declaring)
        if kept := self._known.get(key):
            return kept
        given = parse_json(sent, "tools")
        if isinstance(given, list) and len(given) > MAX_TOOLS:
            raise invalid("tools", f"'tools' has more than {MAX_TOOLS} entries.")
        tools = validate(self._adapter, given, "tools")
        hosted = [tool for tool in tools if isinstance(tool, HostedDeclaration)]
        toolset = Toolset(current_tools(tools, declaring))
        declared = DeclaredTools(toolset, hosted, Raw(encode(echoed_tools(given, tools))))
        size = len(sent) + len(toolset.allowed_tools("auto").encoded) + 1024
        if not any(tool.holds_credentials for tool in hosted):
            self._known.put(key, declared, size)
        return declared
