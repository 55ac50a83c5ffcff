"""The interface of a hosted tool. The tool loop knows a tool through this alone."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple, Protocol

from proxy.settings import Settings
from proxy.translation.hosted_items import HostedItemTypes
from proxy.translation.output import OutputBuilder
from proxy.translation.toolset import Tool
from proxy.translation.transcript import Transcript
from proxy.wire.codec import Json
from proxy.wire.tools import HostedDeclaration


class ToolExecution(Protocol):
    """One call to a hosted tool, whose output item is open."""

    async def run(self) -> None:
        """Makes the call. A tool's failure is its result, so this does not raise for one."""

    def close(self) -> None:
        """Closes the item, with the result in it."""


class CallItem(Protocol):
    """The open item of a call that needed approval. Its result may be that of an earlier request."""

    def set_result(self, result: Json) -> None:
        """Takes what `Approval.call` returned, here or on another replica."""

    def set_notice(self, text: str, *, is_error: bool) -> None:
        """Takes the gateway's own words in place of a result that it does not have."""

    def close(self) -> None: ...


class Approval(NamedTuple):
    """The client's answer to a call that was waiting. The tool loop makes the call once for each `id`."""

    id: str
    open: Callable[[OutputBuilder], CallItem]
    call: Callable[[], Awaitable[Json]] | None = None
    """Makes the call and returns its result, which is stored and so holds no secret. None for a denial."""
    asked_at: int | None = None
    """When the approval was asked for, if that is known. One that is older than the retention is refused."""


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

    def approvals(self, history: Transcript) -> list[Approval]:
        """The calls that an earlier turn left waiting, and that this request's input approves."""
        return []

    @classmethod
    def denials(cls, history: Transcript) -> list[Approval]:
        """Those that it denies, whether or not it declares the tool. One that has run all the same is shown."""
        return []

    async def aclose(self) -> None:  # noqa: B027
        """Releases what the turn's calls have opened."""
