"""Turns items into entries. It first fetches what pure translation cannot: secrets and files' text."""

import asyncio
from collections.abc import Sequence
from typing import Any

from proxy.bounds.holding import Holding
from proxy.history.documents import DocumentReader
from proxy.store.backend import StoreError
from proxy.store.store import Store
from proxy.tools.registry import ToolRegistry
from proxy.translation.entries import ControlItem, Deletion, Entry, ToolResult
from proxy.translation.hosted_items import HostedItem
from proxy.translation.lowering import lower
from proxy.wire import items as wire
from proxy.wire.codec import Json, encode, validate

_CONTROL_TYPES = ("additional_tools", "configuration_update", "tool_search_output")
BATCH = 500
"""Items handled between two chances for other requests to run."""


def mark_stored(entries: Sequence[object]) -> None:
    """Notes that these entries were accepted once, so that a later deletion does not make them an error."""
    for entry in entries:
        if isinstance(entry, ToolResult | ControlItem):
            entry.stored = True


def _lowered(item: wire.Item | HostedItem, given: Json, place: str) -> Sequence[Entry]:
    """An item's entries. Tools that it declares are kept encoded, since a history may declare them in every turn."""
    entries = lower(item, place)
    if isinstance(item, wire.AdditionalTools | wire.ToolSearchOutput | wire.ConfigurationUpdate) and item.tools:
        item.tools = None
        return [ControlItem(item, encoded=encode(given)), *entries[1:]]
    return entries


class ItemReader:
    """Validates items, whether sent or stored, and turns them into entries."""

    def __init__(self, store: Store, documents: DocumentReader, registry: ToolRegistry) -> None:
        self.store = store
        self._documents = documents
        self._items = registry.items_adapter
        self._hosted = tuple(registry.item_types)

    def is_hosted(self, kind: object) -> bool:
        return kind in self._hosted

    def may_be_control(self, kind: object) -> bool:
        """Whether an item of this `type` can give a control item."""
        return kind in _CONTROL_TYPES or self.is_hosted(kind)

    async def entries(
        self, tenant: str, items: Sequence[Any], param: str, first_index: int = 0, held: Holding | None = None
    ) -> list[Entry]:
        """The entries of items that a request sent at `param`, starting at `first_index`.

        The text of files is reserved in `held`, or else until the request ends.
        """
        entries: list[Entry] = []
        for start in range(0, len(items), BATCH):
            if start:
                await asyncio.sleep(0)
            batch = await self._parse(tenant, items[start : start + BATCH], param, first_index + start, held)
            for index, item in enumerate(batch, first_index + start):
                entries += _lowered(item, items[index - first_index], f"{param}[{index}]")
        return entries

    async def stored_entries(
        self, tenant: str, items: Sequence[Json | None], held: Holding | None = None
    ) -> list[Entry]:
        """The entries of items that the gateway stored or made. None stands where something was deleted."""
        parts: Sequence[Json | Entry | None] = items
        return await self.stored_parts(tenant, parts, held)

    async def stored_parts[Other](
        self, tenant: str, items: Sequence[Json | Other | None], held: Holding | None
    ) -> list[Entry | Other]:
        """As `stored_entries`, with whatever is no item left in its place."""
        entries: list[Entry | Other] = []
        whole = [item for item in items if isinstance(item, dict)]
        for item in whole:
            wire.fill_type(item)
        parsed = iter(await self._parse(tenant, whole, "history", 0, held) if whole else ())
        for part in items:
            if isinstance(part, dict):
                entries += _lowered(next(parsed), part, "history")
            elif part is not None:
                entries.append(part)
            elif not entries or type(entries[-1]) is not Deletion:
                entries.append(Deletion())
        mark_stored(entries)
        return entries

    async def _parse(
        self, tenant: str, items: Sequence[Any], param: str, first_index: int, held: Holding | None
    ) -> list[wire.Item | HostedItem]:
        parsed = validate(self._items, items, param, first_index)
        sealed: list[tuple[wire.ReasoningItem | wire.Compaction, str]] = []
        for index, item in enumerate(parsed, first_index):
            if isinstance(item, wire.Message | wire.ToolOutput | wire.AgentMessage):
                for position, part in enumerate(item.content if isinstance(item.content, list) else ()):
                    if type(part) is wire.FilePart:
                        field = "output" if isinstance(item, wire.ToolOutput) else "content"
                        place = f"{param}[{index}].{field}[{position}]"
                        part.extracted = await self._documents.text_of(tenant, part, place, held)
            elif isinstance(item, wire.ReasoningItem | wire.Compaction) and item.encrypted_content:
                sealed.append((item, item.encrypted_content))
        if sealed:
            await self._open(tenant, sealed)
        return parsed

    async def _open(self, tenant: str, sealed: list[tuple[wire.ReasoningItem | wire.Compaction, str]]) -> None:
        keyring, outage = self.store.keyring, None
        try:
            await keyring.fetch_keys(blob for _, blob in sealed)
        except StoreError as error:
            outage = error
        for item, blob in sealed:
            if isinstance(item, wire.Compaction):
                item.opened = keyring.open(tenant, "compaction", blob)
                if outage and item.opened is None:
                    raise outage
                continue
            item.opened = keyring.open(tenant, "reasoning", blob)
            if item.opened is None:
                item.opened = keyring.open(tenant, "state", blob)
                item.has_state = item.opened is not None
