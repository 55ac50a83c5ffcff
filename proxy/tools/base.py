"""The interface of a hosted tool. The tool loop knows a tool through this alone."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Protocol

from proxy.settings import Settings
from proxy.translation.hosted_items import HostedItemTypes
from proxy.translation.output import OutputBuilder
from proxy.translation.toolset import Tool
from proxy.translation.transcript import Transcript
from proxy.wire.tools import HostedDeclaration


class ToolExecution(Protocol):
    """One call to a hosted tool, whose output item is open."""

    async def run(self) -> None:
        """Makes the call. A tool's failure is its result, so this does not raise for one."""

    def close(self) -> None:
        """Closes the item, with the result in it."""


class HostedTool[Declaration: HostedDeclaration](ABC):
    """One entry of a request's `tools` that the gateway runs itself. An instance lasts for one turn."""

    declaration_types: ClassVar[Mapping[str, type[HostedDeclaration]]]
    """The class of each `type` by which a request declares the tool."""
    item_types: ClassVar[HostedItemTypes]
    """The class of each item that the tool writes or reads. These say how its results reach the model."""

    def __init__(self, declaration: Declaration, settings: Settings) -> None:
        self.declaration = declaration
        self.settings = settings

    @classmethod  # noqa: B027
    def check(cls, declarations: Sequence[Declaration], history: Transcript, settings: Settings) -> None:
        """Raises an ApiError if the turn may not start. It is also called when only the history names the tool."""

    @abstractmethod
    def functions(self, history: Transcript) -> list[Tool]:
        """The functions that the model may call, as far as the declaration and the history tell. It does no I/O."""

    async def discover(self, output: OutputBuilder, history: Transcript) -> list[Tool]:
        """The functions for this turn. A tool that has to ask for them overrides this, and may add items."""
        return self.functions(history)

    @abstractmethod
    def start(self, output: OutputBuilder, function: Tool, arguments: str) -> ToolExecution | None:
        """Opens the item for a call of the model's. Returns None if the call has to wait for the client's approval."""

    def resume(self, output: OutputBuilder, history: Transcript) -> list[ToolExecution]:
        """Opens the items for the calls that an earlier turn left waiting, and that the client has now approved."""
        return []

    async def aclose(self) -> None:  # noqa: B027
        """Releases what the turn's calls have opened."""
