"""An agent declares the same tools on every turn, so they are parsed and encoded once."""

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

from msgspec import Raw

from proxy.bounds.cache import Cache, CacheSection
from proxy.tools.registry import ToolRegistry
from proxy.translation.controls import ControlItems, Link, newest_first
from proxy.translation.footprint import footprint
from proxy.translation.tool_changes import ToolChanges
from proxy.translation.toolset import Toolset
from proxy.wire.codec import decode, encode, parse_json, validate
from proxy.wire.errors import invalid
from proxy.wire.tools import HostedDeclaration, echoed_tools

MAX_TOOLS = 4096
_RECENT_ITEMS = 4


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
    """The memory that the request's `tools` take as they were sent, and its hosted tools."""
    before: Hashable = None
    """The key of the entry that this one went on from, unless other histories may use that too."""
    is_of_history: bool = False


class ToolsetCache:
    """Parses `tools`, and keeps the result for the tenant's next request."""

    def __init__(self, registry: ToolRegistry, cache: Cache) -> None:
        self._adapter = registry.tools_adapter
        self._items = registry.items_adapter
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
                self._keep(key, start := self._parse(sent))
        if not later:
            return start.declared
        changes = start.changes.copy()
        # A history that is loaded afresh may repeat a few declarations thousands of times.
        parse_item = lru_cache(_RECENT_ITEMS)(lambda encoded: validate(self._items, [decode(encoded)])[0])
        for control in (control for link in reversed(later) for control in link.added):
            changes.apply(parse_item(control.encoded) if control.encoded else control.item)
        declared = _declared(changes, start.declared.hosted, start.declared.echo)
        # The entry before stays, for a retry or a fork, and the one before that goes.
        if start.before:
            self._known.pop(start.before)
        parsed = _Parsed(declared, changes, start.size, key if start.is_of_history else None, True)
        self._keep((tenant, sent, later[0].name), parsed)
        return declared

    def _parse(self, sent: bytes) -> _Parsed:
        given = parse_json(sent, "tools")
        if isinstance(given, list) and len(given) > MAX_TOOLS:
            raise invalid("tools", f"'tools' has more than {MAX_TOOLS} entries.")
        tools, changes = validate(self._adapter, given, "tools"), ToolChanges()
        changes.declare(tools)
        hosted = [tool for tool in tools if isinstance(tool, HostedDeclaration)]
        declared = _declared(changes, hosted, Raw(encode(echoed_tools(given, tools))))
        return _Parsed(declared, changes, len(sent) + len(declared.echo) + footprint(hosted))

    def _keep(self, key: Hashable, parsed: _Parsed) -> None:
        declared = parsed.declared
        if not any(tool.holds_credentials for tool in declared.hosted):
            self._known.put(key, parsed, parsed.size + declared.size)


def _declared(changes: ToolChanges, hosted: list[HostedDeclaration], echo: Raw) -> DeclaredTools:
    return DeclaredTools(Toolset(changes.tools()), hosted, echo, changes.footprint)
