"""The items that outlast a compaction: system messages, and control items such as tools and approvals."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw

from proxy.bounds.footprint import parsed_size
from proxy.bounds.holding import Holding
from proxy.history.item_reader import ItemReader
from proxy.history.listing import own_id
from proxy.translation.entries import ControlItem, Entry, Message, Summary, ToolResult, joined
from proxy.wire.codec import Json, decode, encode
from proxy.wire.items import fill_type

SYSTEM_ROLES = ("system", "developer")
_DECLARING = ("additional_tools", "tool_search_output")
_ITEM_SIZE = 128


class Brief(msgspec.Struct):
    """As much of an item as says what it is. Decoding one skips the rest."""

    type: Any = None
    role: Any = None
    id: Any = None

    @property
    def is_message(self) -> bool:
        return self.type == "message" or (not self.type and self.role is not None)


brief = msgspec.json.Decoder(Brief, float_hook=float).decode


class LastingItems:
    """Is shown a history's items from the newest to the oldest, and keeps those that a compaction would leave."""

    def __init__(self, reader: ItemReader, tenant: str, partition: str, held: Holding) -> None:
        self._reader = reader
        self._tenant = tenant
        self._partition = partition
        self._held = held
        self._found: list[bytes | list[str]] = []
        """Items, and the rules of earlier summaries."""
        self._rules: dict[str, str] = {}

    async def entries_of(self, item: Raw | bytes) -> list[Entry]:
        with Holding() as held:
            await held.grow(parsed_size(bytes(item)))
            return await self._reader.stored_entries(self._tenant, [decode(item)], held)

    async def consider(self, raw: Raw, key: str, position: int) -> None:
        about = brief(raw)
        entries: list[Entry] = []
        if about.is_message:
            if about.role not in SYSTEM_ROLES:
                return
        elif about.type == "compaction" or self._reader.may_be_control(about.type):
            entries = await self.entries_of(raw)
            if entries and isinstance(summary := entries[0], Summary):
                # Each summary repeats the rules, so one copy of each is kept.
                await self._held.grow(sum(8 + 4 * len(rule) * (rule not in self._rules) for rule in summary.rules))
                self._found += [[self._rules.setdefault(rule, rule) for rule in summary.rules]] if summary.rules else []
            if ControlItem not in map(type, entries):
                return
        else:
            return
        await self._held.grow(len(raw) + _ITEM_SIZE)
        item: Json = decode(raw)
        if ToolResult in map(type, entries):
            item.pop("output", None)  # The call stays on record, and the summary stands for its result.
        if not (about.id or self._reader.is_hosted(about.type)):
            item["id"] = own_id(self._partition, key, position, fill_type(item))
        self._found.append(encode(item))

    async def in_order(self, earlier: Sequence[Raw] = ()) -> list[bytes]:
        """The items from the oldest to the newest, after those that outlast an `earlier` compaction."""
        items: deque[bytes] = deque()
        known: set[str] = set()
        await self._held.grow(sum(map(len, earlier)))
        for found in (*map(bytes, earlier), *reversed(self._found)):
            if isinstance(found, list):
                missing = [rule for rule in found if rule not in known]
                known.update(missing)
                items.extendleft(encode({"role": "system", "content": rule}) for rule in reversed(missing))
                continue
            items.append(found)
            if self._rules and brief(found).is_message:
                messages = (entry for entry in await self.entries_of(found) if isinstance(entry, Message))
                known.update(joined(message.pieces) for message in messages if message.role == "system")
        return _without_repeats(list(items))


class _Declaration(msgspec.Struct):
    type: Any = None
    tools: Raw = Raw()


_declaration = msgspec.json.Decoder(_Declaration, float_hook=float).decode


def _without_repeats(items: list[bytes]) -> list[bytes]:
    """Of the items that declare the very same tools, the first gives them their place and the last is in force."""
    places: dict[tuple[str, bytes], list[int]] = {}
    for index, declaration in enumerate(map(_declaration, items)):
        if declaration.type in _DECLARING:
            places.setdefault((declaration.type, bytes(declaration.tools)), []).append(index)
    repeats = {index for indexes in places.values() for index in indexes[1:-1]}
    return [item for index, item in enumerate(items) if index not in repeats]
