"""The parts of a worker that a running turn uses."""

from dataclasses import dataclass
from functools import partial

from proxy.history.item_reader import ItemReader
from proxy.history.loader import HistoryLoader
from proxy.settings import ReasoningDisplay
from proxy.store.once import Once
from proxy.store.store import Store
from proxy.store.turns import Address
from proxy.tasks import TaskPool
from proxy.tools.registry import ToolRegistry
from proxy.translation.channels import REASONING_CHANNELS
from proxy.translation.events import EventBuffer
from proxy.translation.output import OutputBuilder


@dataclass(frozen=True, slots=True)
class TurnResources:
    """What a turn needs, besides its plan and its ticket, in order to run and be stored."""

    store: Store
    loader: HistoryLoader
    reader: ItemReader
    registry: ToolRegistry
    tasks: TaskPool

    @property
    def once(self) -> Once:
        return Once(self.store, self.tasks.spawn)

    def new_output(
        self, address: Address, events: EventBuffer, model: str = "", reasoning: ReasoningDisplay = "summary"
    ) -> OutputBuilder:
        """An empty output for the turn at `address`, which seals reasoning for that turn's tenant."""
        seal = partial(self.store.keyring.seal, address.tenant)
        return OutputBuilder(
            address.locator, events, seal, self.registry.item_types, model, REASONING_CHANNELS[reasoning]
        )
