"""Works out a turn's tools from those of its request and from the items that add, load and remove some."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from proxy.translation.entries import ToolKey
from proxy.translation.toolset import Selector, Tool, functions_of, selector_for, selectors_of
from proxy.wire import items
from proxy.wire import tools as wire


@dataclass(slots=True)
class ToolChanges:
    """Every tool that has been declared, and when each was last declared, removed or restored.

    A change is noted under its selector and not under each tool that it names, so any change takes constant time.
    """

    _clock: int = 0
    _replaced_at: int = 0
    _declared: dict[ToolKey, tuple[int, Tool]] = field(default_factory=dict)
    _selectors: set[Selector] = field(default_factory=set)
    _removed_at: dict[Selector, int] = field(default_factory=dict)
    _restored_at: dict[Selector, int] = field(default_factory=dict)

    def copy(self) -> "ToolChanges":
        tables = self._declared.copy(), self._selectors.copy(), self._removed_at.copy(), self._restored_at.copy()
        return ToolChanges(self._clock, self._replaced_at, *tables)

    def _tick(self) -> int:
        self._clock += 1
        return self._clock

    def declare(self, definitions: Iterable[wire.RequestTool], *, load: bool = False) -> None:
        for definition in definitions:
            for tool in functions_of(definition):
                self._declared[tool.key] = self._tick(), replace(tool, deferred=False) if load else tool
                self._selectors.update(selectors_of(tool.key))

    def apply(self, item: object) -> None:
        """Makes the change that an item asks for."""
        match item:
            case items.AdditionalTools(tools=[*definitions]):
                self.declare(definitions)
            case items.ToolSearchOutput(tools=[*definitions]):
                self.declare(definitions, load=True)
            case items.ConfigurationUpdate(tools=items.ToolUpdate() as update):
                self._update(update)

    def _update(self, update: items.ToolUpdate) -> None:
        if update.replace is not None:
            self._replaced_at = self._tick()
        for reference in update.remove or ():
            self._note(self._removed_at, reference)
        for entry in (*(update.replace or ()), *(update.add or ())):
            if entry.definition:
                self.declare([entry.definition])
            elif entry.reference:
                self._note(self._restored_at, entry.reference)

    def _note(self, times: dict[Selector, int], reference: wire.ToolReference) -> None:
        if selector := selector_for(reference, self._selectors):
            times[selector] = self._tick()

    def tools(self) -> list[Tool]:
        """The tools that are in force, in the order in which they were first declared."""
        if not (self._removed_at or self._restored_at):
            return [tool for declared, tool in self._declared.values() if declared > self._replaced_at]
        tools = []
        for key, (declared, tool) in self._declared.items():
            selectors = selectors_of(key)
            restored = max(self._restored_at.get(selector, 0) for selector in selectors)
            removed = max(self._removed_at.get(selector, 0) for selector in selectors)
            if max(declared, restored) > max(removed, self._replaced_at):
                tools.append(replace(tool, deferred=False) if restored > declared and tool.deferred else tool)
        return tools

    @property
    def footprint(self) -> int:
        """The memory that all the tools take, whether or not they are in force."""
        return sum([tool.footprint for _, tool in self._declared.values()])
