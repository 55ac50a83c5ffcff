"""The tools of a turn: which there are, what the engine calls them, and which of them `tool_choice` offers."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from itertools import chain
from types import EllipsisType

from proxy.translation.entries import ToolKey, joined
from proxy.translation.footprint import footprint
from proxy.translation.repair import names, patches
from proxy.translation.tool_kinds import CLIENT_TOOL_KINDS
from proxy.wire import tools as wire
from proxy.wire.codec import Json, encode
from proxy.wire.errors import invalid, quoted

_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
MAX_GROUP_TEXT = 8 * 1024 * 1024
"""Characters that a turn's tools may repeat from their namespaces and servers."""
_LONGEST_NAME = 64
_KEPT_OF_NAME = 55  # What is left beside a digest. The end of a name tells more than its start.
_ENCODED_COPIES = 3  # Its own, and those in the lists for `auto` and for `required`.
_TOOL_SIZE = 2048  # Its names, and its places in the tables of each `tool_choice`.


@dataclass(frozen=True)
class Tool:
    """One function as the model is offered it. A `deferred` one is shown only once a tool search has found it."""

    key: ToolKey
    description: str
    parameters: Json | None
    strict: bool | None = None
    deferred: bool = False
    group_description: str | None = None
    """That of its namespace or server, which the model reads before its own."""
    takes_patch: bool = False
    """It is a custom tool whose whole input is a patch."""

    @property
    def hosted(self) -> bool:
        """Whether the gateway runs it."""
        return self.key.kind not in CLIENT_TOOL_KINDS

    @property
    def schema(self) -> Json:
        parameters = self.parameters or {"properties": {}}
        return parameters if parameters.get("type") == "object" else parameters | {"type": "object"}

    @cached_property
    def usual_name(self) -> str:
        return function_name(self.key)

    def declaration(self, name: str) -> Json:
        """The tool as a chat request declares it under a function name."""
        function: Json = {"name": name, "description": _description(name, self), "parameters": self.schema}
        return {"type": "function", "function": function if self.strict is None else function | {"strict": self.strict}}

    @cached_property
    def encoded(self) -> bytes:
        """Its declaration under its usual name. A history that gains tools in each turn encodes each once."""
        return encode(self.declaration(self.usual_name))

    @cached_property
    def footprint(self) -> int:
        """The memory that it takes in a toolset."""
        return footprint(self.description, self.parameters) + _ENCODED_COPIES * len(self.encoded) + _TOOL_SIZE


def _qualified(key: ToolKey) -> str:
    return f"{key.namespace}__{key.name}" if key.namespace else key.name


def _hashed(key: ToolKey, attempt: int = 0) -> str:
    digest = sha256(encode([*key, attempt])).hexdigest()[:8]
    return f"{_UNSAFE.sub('_', _qualified(key)[-_KEPT_OF_NAME:])}_{digest}"


def function_name(key: ToolKey) -> str:
    """The name under which an engine sees a tool.

    It depends on the key alone, so that a history can be translated without knowing the turn's tools.
    """
    name = _qualified(key)
    return name if 0 < len(name) <= _LONGEST_NAME and not _UNSAFE.search(name) else _hashed(key)


def functions_of(tool: wire.RequestTool, namespace: wire.Namespace | None = None) -> Iterator[Tool]:
    """The functions that a client's tool declares. A hosted tool declares its own, and has none here."""
    group = namespace.description if namespace else None
    match tool:
        case wire.Namespace():
            for child in tool.tools:
                yield from functions_of(child, tool)
        case wire.FunctionTool():
            key = ToolKey("function", namespace.name if namespace else None, tool.name)
            yield Tool(key, tool.description or "", tool.parameters, tool.strict, bool(tool.defer_loading), group)
        case wire.CustomTool():
            key = ToolKey("custom", namespace.name if namespace else None, tool.name)
            form = tool.format or wire.Grammar()
            grammar = f"`input` must match this {form.syntax} grammar:\n{form.definition}" if form.definition else None
            description, parameters = joined([tool.description, grammar]), CLIENT_TOOL_KINDS["custom"].parameters
            takes_patch = tool.name == "apply_patch" or patches.BEGIN in (form.definition or "")
            yield Tool(key, description, parameters, None, bool(tool.defer_loading), group, takes_patch)
        case wire.BuiltinTool():
            kind, skills = CLIENT_TOOL_KINDS[tool.type], tool.environment.skills if tool.environment else None
            listed = f"Skills on this machine: {encode(skills).decode()}" if skills else None
            yield Tool(ToolKey(tool.type, None, tool.type), joined([kind.description, listed]), kind.parameters)
        case wire.ToolSearch():
            kind, key = CLIENT_TOOL_KINDS["tool_search"], ToolKey("tool_search", None, "tool_search")
            yield Tool(key, tool.description or kind.description, tool.parameters or kind.parameters)


def _description(name: str, tool: Tool) -> str:
    """A tool's description, with its real name if its function name no longer shows that."""
    return joined([None if tool.key.name in name else f"{tool.key.name}:", tool.group_description, tool.description])


type Selector = tuple[str, str | EllipsisType | None, str | EllipsisType]
"""A kind, a namespace and a name that pick out some tools. `...` matches any."""


def selectors_of(key: ToolKey) -> list[Selector]:
    """Each selector that picks a tool."""
    kind, namespace, name = key
    selectors: list[Selector] = [(kind, namespace, name), (kind, namespace, ...), (kind, ..., name), (kind, ..., ...)]
    return [*selectors, ("namespace", namespace, ...)] if kind in CLIENT_TOOL_KINDS else selectors


def selector_for(reference: wire.ToolReference, known: Container[Selector]) -> Selector | None:
    """What a reference picks, if anything. A bare name means the tool outside any namespace, if there is one."""
    kind, name = reference.type, ... if reference.name is None else reference.name
    candidates: list[Selector]
    if kind == "namespace":
        candidates = [(kind, reference.name, ...)]
    elif (namespace := reference.server_label or reference.namespace) is None:
        candidates = [(kind, None, name), (kind, ..., name)]
    else:
        candidates = [(kind, namespace, name)]
    return next((selector for selector in candidates if selector in known), None)


@dataclass(frozen=True)
class AllowedTools:
    """The tools that the model may call in one generation, by function name."""

    tools: dict[str, Tool] = field(default_factory=dict)
    withheld: dict[str, Tool] = field(default_factory=dict)
    """Declared, but not shown to the model."""
    required: bool = False
    exclusive: bool = False
    """A call to any other tool is dropped, since `tool_choice` forbids it."""

    @cached_property
    def declarations(self) -> list[Json]:
        return [tool.declaration(name) for name, tool in self.tools.items()]

    @cached_property
    def encoded(self) -> bytes:
        tools = self.tools.items()
        return b"[%b]" % b",".join(
            [tool.encoded if name == tool.usual_name else encode(tool.declaration(name)) for name, tool in tools]
        )

    def find(self, name: str) -> Tool | None:
        """The tool that the model meant by a name, or None if the call can go to nobody."""
        if tool := self.offered(name):
            return tool
        if tool := self.withheld.get(name) or self._near(name):
            return None if self.exclusive or tool.hosted else tool
        # A client with tools of its own answers a call to an unknown one with an error, which the model can learn from.
        has_own = not all(tool.hosted for tool in chain(self.tools.values(), self.withheld.values()))
        return Tool(ToolKey("function", None, name), "", None) if has_own and not self.exclusive else None

    def offered(self, name: str) -> Tool | None:
        """The tool on offer that a name stands for, whatever junk it carries."""
        if name in self.tools or name in self.withheld:
            return self.tools.get(name)
        return tool if (tool := self._near(name)) and tool in self.tools.values() else None

    def needs_arguments(self, name: str) -> bool:
        return bool((tool := self.offered(name)) and tool.schema.get("required"))

    def name_of(self, tool: Tool) -> str:
        return next((name for name, each in self.tools.items() if each.key == tool.key), tool.usual_name)

    def is_misspelt(self, name: str) -> bool:
        return not (name in self.tools or name in self.withheld) and self._near(name) is not None

    def _near(self, name: str) -> Tool | None:
        """The one tool that the name fits with the least taken off it."""
        for spelling in names.spellings_in(name):
            for tools in self._by_spelling:
                if fitting := tools.get(spelling):
                    return fitting[0] if len(fitting) == 1 else None
        return None

    @cached_property
    def _by_spelling(self) -> list[dict[str, list[Tool]]]:
        """For the tools on offer, and then for those withheld."""
        tables: list[dict[str, list[Tool]]] = [{}, {}]
        for table, tools in zip(tables, (self.tools, self.withheld), strict=True):
            for offered, tool in tools.items():
                for spelling in names.spellings_of(offered, tool.key):
                    table.setdefault(spelling, []).append(tool)
        return tables

    def after_a_call(self) -> "AllowedTools":
        """The same tools with no call required. The gateway has run one, and to require another would never end."""
        return replace(self, required=False)

    def without_hosted(self) -> "AllowedTools":
        """Only the client's tools, for when `max_tool_calls` has been reached."""
        kept = {name: tool for name, tool in self.tools.items() if not tool.hosted}
        return replace(self, tools=kept, withheld=self.withheld | self.tools, required=self.required and bool(kept))


NO_TOOLS = AllowedTools(exclusive=True)


class Toolset:
    """All the tools of a turn, each under a function name of its own."""

    def __init__(self, tools: list[Tool]) -> None:
        if sum(len(tool.key.namespace or "") + len(tool.group_description or "") for tool in tools) > MAX_GROUP_TEXT:
            message = "Each tool repeats the description of its namespace or server, and together they are too long."
            raise invalid("tools", message)
        self.tools = tools
        self.renames: dict[ToolKey, str] = {}
        """The function names of the rare tools whose usual name another had taken."""
        self._named: dict[str, Tool] = {}
        for tool in tools:
            name, attempt = tool.usual_name, 0
            while name in self._named:
                attempt += 1
                name = self.renames[tool.key] = _hashed(tool.key, attempt)
            self._named[name] = tool
        searchable = any(tool.key.kind == "tool_search" for tool in tools)
        self._loaded = [tool.key for tool in tools if not (tool.deferred and searchable)]
        self._by_mode: dict[str, AllowedTools] = {}

    def with_hosted(self, hosted: list[Tool]) -> "Toolset":
        return Toolset([*self.tools, *hosted]) if hosted else self

    def allowed_tools(self, choice: str | wire.ToolChoice) -> AllowedTools:
        """The tools that a `tool_choice` allows. The rest are not shown, since some engines ignore `tool_choice`."""
        if isinstance(choice, str):
            if choice not in self._by_mode:
                self._by_mode[choice] = self._allow(self._loaded, choice, exclusive=choice != "auto")
            return self._by_mode[choice]
        if choice.type != "allowed_tools":
            return self._allow(self._keys[self._chosen(choice)], "required", exclusive=True)
        allowed = [reference for reference in choice.tools or () if reference.type not in wire.WEB_SEARCH]
        keys = [key for selector in set(map(self._chosen, allowed)) for key in self._keys[selector]]
        return self._allow(keys, choice.mode or "auto", exclusive=True)

    def _chosen(self, reference: wire.ToolReference) -> Selector:
        if reference.type in ("function", "custom") and not reference.name:
            raise invalid("tool_choice.name", "'tool_choice' must give the tool's 'name'.")
        if selector := selector_for(reference, self._keys):
            return selector
        name = quoted(reference.name or reference.server_label or reference.type)
        raise invalid("tool_choice", f"'tool_choice' names {name}, which is not a tool that can be called here.")

    @cached_property
    def _keys(self) -> dict[Selector, list[ToolKey]]:
        """The tools that each selector picks. `allowed_tools` may name hundreds of tools."""
        keys: dict[Selector, list[ToolKey]] = {}
        for tool in self.tools:
            for selector in selectors_of(tool.key):
                keys.setdefault(selector, []).append(tool.key)
        return keys

    def _allow(self, keys: list[ToolKey], mode: str, *, exclusive: bool) -> AllowedTools:
        shown = set() if mode == "none" else set(keys)
        if mode == "required" and not shown:
            raise invalid("tool_choice", "'tool_choice' requires a call, but there is no tool that can be called.")
        tools = {name: tool for name, tool in self._named.items() if tool.key in shown}
        withheld = {name: tool for name, tool in self._named.items() if tool.key not in shown}
        return AllowedTools(tools, withheld, mode == "required", exclusive)
