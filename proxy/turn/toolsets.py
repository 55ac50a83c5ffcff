"""An agent declares the same tools on every turn, so they are parsed and encoded once."""

from collections.abc import Hashable
from typing import NamedTuple

from msgspec import Raw

from proxy.bounds.cache import Cache, CacheSection
from proxy.tools.registry import ToolRegistry
from proxy.translation.controls import ControlItems, Link, newest_first
from proxy.translation.footprint import footprint
from proxy.translation.tool_changes import ToolChanges
from proxy.translation.toolset import Toolset
from proxy.wire.codec import encode, parse_json, validate
from proxy.wire.errors import invalid
from proxy.wire.tools import HostedDeclaration, echoed_tools

MAX_TOOLS = 4096
_TOOL_SIZE = 2048
"""What each tool takes beside its definition: its names, and its places in the tables of every `tool_choice`."""
_ENCODED_COPIES = 4  # Each tool's own, the lists for `auto` and for `required`, and a description that was joined.


class DeclaredTools(NamedTuple):
    """The tools of a turn, from its `tools` and from the items of its history that add or remove some."""

    client: Toolset
    """Those that the client runs."""
    hosted: list[HostedDeclaration]
    """Those that the gateway runs."""
    echo: Raw
    """`tools` as the Response shows it."""
    size: int = 0
    """The memory that the client's tools take once they are named and encoded."""


_NONE = DeclaredTools(Toolset([]), [], Raw(b"[]"))


class _Parsed(NamedTuple):
    """The tools of a turn, with what a later turn needs in order to go on from them."""

    declared: DeclaredTools
    changes: ToolChanges
    size: int
    """The memory that the request's own `tools` take."""
    before: Hashable = None
    """The key of the entry that this one went on from, unless other histories may use that too."""
    is_of_history: bool = False


class ToolsetCache:
    """Parses `tools`, and keeps the result for the tenant's next request."""

    def __init__(self, registry: ToolRegistry, cache: Cache) -> None:
        self._adapter = registry.tools_adapter
        self._known: CacheSection[Hashable, _Parsed] = cache.section()

    def parse(self, tenant: str, sent: bytes, control_items: ControlItems) -> DeclaredTools:
        """The tools of a turn. It goes on from the newest of the history's declarations that it has a result for."""
        if sent == b"[]" and not control_items.declarations:
            return _NONE
        later: list[Link] = []
        key: Hashable
        for link in newest_first(control_items.declarations):
            if start := self._known.get(key := (tenant, sent, link.name)):
                break
            later.append(link)
        else:
            if (start := self._known.get(key := (tenant, sent))) is None:
                self._keep(key, start := self._parse(sent), 0)
        if not later:
            return start.declared
        changes = start.changes.copy()
        changes.apply(control for link in reversed(later) for control in link.added)
        declared = _declared(changes, start.declared.hosted, start.declared.echo)
        # The entry before stays, for a retry or a fork, and the one before that goes.
        if start.before:
            self._known.pop(start.before)
        parsed = _Parsed(declared, changes, start.size, key if start.is_of_history else None, True)
        self._keep((tenant, sent, later[0].name), parsed, control_items.footprint)
        return declared

    def _parse(self, sent: bytes) -> _Parsed:
        given = parse_json(sent, "tools")
        if isinstance(given, list) and len(given) > MAX_TOOLS:
            raise invalid("tools", f"'tools' has more than {MAX_TOOLS} entries.")
        tools, changes = validate(self._adapter, given, "tools"), ToolChanges()
        changes.declare(tools)
        hosted = [tool for tool in tools if isinstance(tool, HostedDeclaration)]
        declared = _declared(changes, hosted, Raw(encode(echoed_tools(given, tools))))
        return _Parsed(declared, changes, len(sent) + len(declared.echo) + footprint(given))

    def _keep(self, key: Hashable, parsed: _Parsed, declarations_size: int) -> None:
        declared = parsed.declared
        if not any(tool.holds_credentials for tool in declared.hosted):
            self._known.put(key, parsed, parsed.size + declarations_size + declared.size)


def _declared(changes: ToolChanges, hosted: list[HostedDeclaration], echo: Raw) -> DeclaredTools:
    tools = changes.tools()
    size = _ENCODED_COPIES * sum([len(tool.encoded) for tool in tools]) + _TOOL_SIZE * changes.declared
    return DeclaredTools(Toolset(tools), hosted, echo, size)
