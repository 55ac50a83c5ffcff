"""Turns items into entries. It first fetches what pure translation cannot: references, secrets and files' text."""

import asyncio
from collections.abc import Sequence
from typing import Any

from proxy.history.documents import DocumentReader
from proxy.history.references import referenced_items
from proxy.store.backend import StoreError
from proxy.store.store import Store
from proxy.tools.registry import ToolRegistry
from proxy.translation.entries import ControlItem, Deletion, Entry, ToolResult
from proxy.translation.hosted_items import HostedItem
from proxy.translation.lowering import lower
from proxy.wire import items as wire
from proxy.wire.codec import Json, validate
from proxy.wire.errors import invalid, quoted

BATCH = 500
"""Items handled between two chances for other requests to run."""


def mark_stored(entries: list[Entry]) -> None:
    """Notes that these entries were accepted once, so that a later deletion does not make them an error."""
    for entry in entries:
        if isinstance(entry, ToolResult | ControlItem):
            entry.stored = True


class ItemReader:
    """Validates items, whether sent or stored, and turns them into entries."""

    def __init__(self, store: Store, documents: DocumentReader, registry: ToolRegistry) -> None:
        self._store = store
        self._documents = documents
        self._items = registry.items_adapter

    async def resolve(self, tenant: str, items: list[Any], param: str, first_index: int) -> bool:
        """Puts the item that each reference names in its place. Returns whether there were any."""
        references = {
            index: item.get("id") for index, item in enumerate(items) if wire.fill_type(item) == "item_reference"
        }
        if not references:
            return False
        found = await referenced_items(self._store.backend, tenant, set(map(str, references.values())))
        for index, name in references.items():
            if not isinstance(name, str) or name not in found:
                message = (
                    f"Item with id {quoted(name)} not found. Items of a response with 'store: false' are not kept."
                )
                raise invalid(f"{param}[{first_index + index}].id", message, "item_not_found")
            items[index] = found[name]
        return True

    async def entries(self, tenant: str, items: Sequence[Any], param: str, first_index: int = 0) -> list[Entry]:
        """The entries of items that a request sent at `param`, starting at `first_index`."""
        entries: list[Entry] = []
        for start in range(0, len(items), BATCH):
            if start:
                await asyncio.sleep(0)
            batch = await self._parse(tenant, items[start : start + BATCH], param, first_index + start)
            for index, item in enumerate(batch, first_index + start):
                entries += lower(item, f"{param}[{index}]")
        return entries

    async def stored_entries(self, tenant: str, items: Sequence[Json | None]) -> list[Entry]:
        """The entries of items that the gateway stored or made. None stands where something was deleted."""
        entries: list[Entry] = []
        run: list[Json] = []
        for item in items:
            if item is not None:
                wire.fill_type(item)
                run.append(item)
            elif run or not entries:
                entries += [*await self.entries(tenant, run, "history"), Deletion()]
                run = []
        entries += await self.entries(tenant, run, "history")
        mark_stored(entries)
        return entries

    async def _parse(
        self, tenant: str, items: Sequence[Any], param: str, first_index: int
    ) -> list[wire.Item | HostedItem]:
        parsed = validate(self._items, items, param, first_index)
        sealed: list[tuple[wire.ReasoningItem | wire.Compaction, str]] = []
        for index, item in enumerate(parsed, first_index):
            if isinstance(item, wire.Message | wire.ToolOutput | wire.AgentMessage):
                for position, part in enumerate(item.content if isinstance(item.content, list) else ()):
                    if type(part) is wire.FilePart:
                        field = "output" if isinstance(item, wire.ToolOutput) else "content"
                        place = f"{param}[{index}].{field}[{position}]"
                        part.extracted = await self._documents.text_of(tenant, part, place)
            elif isinstance(item, wire.ReasoningItem | wire.Compaction) and item.encrypted_content:
                sealed.append((item, item.encrypted_content))
        if sealed:
            await self._open(tenant, sealed)
        return parsed

    async def _open(self, tenant: str, sealed: list[tuple[wire.ReasoningItem | wire.Compaction, str]]) -> None:
        keyring, outage = self._store.keyring, None
        try:
            await keyring.fetch_keys(blob for _, blob in sealed)
        except StoreError as error:
            outage = error
        for item, blob in sealed:
            purpose = "compaction" if isinstance(item, wire.Compaction) else "reasoning"
            item.opened = keyring.open(tenant, purpose, blob)
            if outage and item.opened is None and purpose == "compaction":
                raise outage
