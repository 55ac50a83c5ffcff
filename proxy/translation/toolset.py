"""The tools of a turn: which there are, what the engine calls them, and which of them `tool_choice` offers."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256

from proxy.translation.entries import ControlItem, ToolKey, joined
from proxy.translation.tool_kinds import CLIENT_TOOL_KINDS
from proxy.wire import items
from proxy.wire import tools as wire
from proxy.wire.codec import Json, encode
from proxy.wire.errors import invalid, quoted

_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
MAX_GROUP_TEXT = 8 * 1024 * 1024
"""Characters that a turn's tools may repeat from their namespaces and servers."""
_LONGEST_NAME = 64
_KEPT_OF_NAME = 55  # What is left beside a digest. The end of a name tells more than its start.


@dataclass(frozen=True, slots=True)
class Tool:
    """One function as the model is offered it. A `deferred` one is shown only once a tool search has found it."""

    key: ToolKey
    description: str
    parameters: Json | None
    strict: bool | None = None
    deferred: bool = False
    group_description: str | None = None
    """That of its namespace or server, which the model reads before its own."""

    @property
    def hosted(self) -> bool:
        """Whether the gateway runs it."""
        return self.key.kind not in CLIENT_TOOL_KINDS

    @property
    def schema(self) -> Json:
        parameters = self.parameters or {"properties": {}}
        return parameters if parameters.get("type") == "object" else parameters | {"type": "object"}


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
            yield Tool(key, description, parameters, deferred=bool(tool.defer_loading), group_description=group)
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


def refers_to(reference: wire.ToolReference, key: ToolKey) -> bool:
    if reference.type == "namespace":
        return key.namespace == reference.name and key.kind in CLIENT_TOOL_KINDS
    namespace = reference.server_label or reference.namespace
    return reference.type == key.kind and reference.name in (None, key.name) and namespace in (None, key.namespace)


def _select(reference: wire.ToolReference, keys: Iterable[ToolKey]) -> list[ToolKey]:
    """The keys that a reference names. A bare name means the tool outside any namespace, if there is one."""
    found = [key for key in keys if refers_to(reference, key)]
    return [key for key in found if key.namespace is None] or found


def current_tools(tools: Iterable[wire.RequestTool], control_items: Iterable[ControlItem]) -> list[Tool]:
    """The request's tools, as the items of its history have changed them."""
    known = {tool.key: tool for definition in tools for tool in functions_of(definition)}
    removed: set[ToolKey] = set()

    def add(definitions: Iterable[wire.ClientTool], *, load: bool = False) -> None:
        for tool in (tool for definition in definitions for tool in functions_of(definition)):
            known[tool.key] = replace(tool, deferred=False) if load else tool
            removed.discard(tool.key)

    def restore(reference: wire.ToolReference) -> None:
        for key in _select(reference, known):
            known[key] = replace(known[key], deferred=False)
            removed.discard(key)

    for control in control_items:
        match control.item:
            case items.AdditionalTools(tools=[*definitions]):
                add(definitions)
            case items.ToolSearchOutput(tools=[*definitions]):
                add(definitions, load=True)
            case items.ConfigurationUpdate(tools=items.ToolUpdate() as update):
                if update.replace is not None:
                    removed.update(known)
                removed.update(key for reference in update.remove or () for key in _select(reference, known))
                for entry in (*(update.replace or ()), *(update.add or ())):
                    if entry.definition:
                        add([entry.definition])
                    elif entry.reference:
                        restore(entry.reference)
    return [tool for key, tool in known.items() if key not in removed]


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
        functions = (
            {"name": name, "description": _description(name, tool), "parameters": tool.schema}
            | ({} if tool.strict is None else {"strict": tool.strict})
            for name, tool in self.tools.items()
        )
        return [{"type": "function", "function": function} for function in functions]

    @cached_property
    def encoded(self) -> bytes:
        return encode(self.declarations)

    def find(self, name: str) -> Tool | None:
        """The tool that the model meant by a name, or None if the call is forbidden.

        It forgives a model that drops a namespace, or writes it with a dot.
        """
        if name in self.tools:
            return self.tools[name]
        if name in self.withheld:
            return None if self.exclusive or self.withheld[name].hosted else self.withheld[name]
        for spelling in (name.strip(), name.strip().removeprefix("functions.")):
            if len(near := self._by_spelling.get(spelling, [])) == 1:
                return near[0]
        # The client answers a call to an unknown tool with an error, which the model can learn from.
        return None if self.exclusive else Tool(ToolKey("function", None, name), "", None)

    @cached_property
    def _by_spelling(self) -> dict[str, list[Tool]]:
        tools: dict[str, list[Tool]] = {}
        for offered, tool in self.tools.items():
            for spelling in {offered, tool.key.name, f"{tool.key.namespace}.{tool.key.name}"}:
                tools.setdefault(spelling, []).append(tool)
        return tools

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
            name, attempt = function_name(tool.key), 0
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
            return self._allow(self._chosen(choice), "required", exclusive=True)
        allowed = [reference for reference in choice.tools or () if reference.type not in wire.WEB_SEARCH]
        keys = [key for reference in allowed for key in self._chosen(reference)]
        return self._allow(keys, choice.mode or "auto", exclusive=True)

    def _chosen(self, reference: wire.ToolReference) -> list[ToolKey]:
        if reference.type in ("function", "custom") and not reference.name:
            raise invalid("tool_choice.name", "'tool_choice' must give the tool's 'name'.")
        name = None if reference.type == "namespace" else reference.name
        if keys := _select(reference, self._keys_by_name.get(name, ())):
            return keys
        name = quoted(reference.name or reference.server_label or reference.type)
        raise invalid("tool_choice", f"'tool_choice' names {name}, which is not a tool that can be called here.")

    @cached_property
    def _keys_by_name(self) -> dict[str | None, list[ToolKey]]:
        """The keys by tool name, and all of them under None. `allowed_tools` may name hundreds of tools."""
        keys: dict[str | None, list[ToolKey]] = {}
        for tool in self.tools:
            for name in (None, tool.key.name):
                keys.setdefault(name, []).append(tool.key)
        return keys

    def _allow(self, keys: list[ToolKey], mode: str, *, exclusive: bool) -> AllowedTools:
        shown = set() if mode == "none" else set(keys)
        if mode == "required" and not shown:
            raise invalid("tool_choice", "'tool_choice' requires a call, but there is no tool that can be called.")
        tools = {name: tool for name, tool in self._named.items() if tool.key in shown}
        withheld = {name: tool for name, tool in self._named.items() if tool.key not in shown}
        return AllowedTools(tools, withheld, mode == "required", exclusive)
