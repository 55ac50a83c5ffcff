"""Adds a request's input to what came before it, a batch at a time so that other requests are not kept waiting."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from proxy.bounds.footprint import FEW, LARGE, SMALL_COPIES, parsed_size
from proxy.bounds.holding import Holding
from proxy.bounds.memory import PER_REQUEST, reserve, reserve_or_refuse
from proxy.history.item_reader import BATCH, ItemReader
from proxy.history.loaded import NO_HISTORY, LoadedHistory, check_history_size
from proxy.history.references import referenced_items
from proxy.history.replays import ReplayCache
from proxy.settings import MIB, LiveSettings, Settings
from proxy.store.pool import PooledPrefix
from proxy.translation.entries import Entry
from proxy.translation.transcript import EMPTY_TRANSCRIPT, Transcript
from proxy.wire.codec import decode, encode, parse_json, split_array
from proxy.wire.errors import invalid, missing, quoted
from proxy.wire.items import fill_type, lacks_content


class TurnInput(Struct, frozen=True):
    """A request's `input`, checked and translated."""

    transcript: Transcript
    """The history with the input added."""
    items: bytes
    """The input as it is stored: an array, with references resolved."""
    entries: list[Entry] = []
    """The entries that were translated for this request, and not found in a cache."""
    pooled_prefix: PooledPrefix | None = None
    is_over_limit: bool = False
    """Whether the history with the input added is too large. Only a turn that will compact it gets that far."""

    @property
    def new_bytes(self) -> int:
        """The most that storing the input can add."""
        return len(self.items) - (self.pooled_prefix.length if self.pooled_prefix else 0)


class InputReader:
    """Reads the items that a request sends."""

    def __init__(self, reader: ItemReader, replays: ReplayCache, settings: LiveSettings) -> None:
        self._reader = reader
        self._replays = replays
        self._settings = settings

    async def turn_input(
        self, tenant: str, history: LoadedHistory, sent: bytes, *, compacts: bool = False
    ) -> TurnInput:
        """Adds a request's `input`, which is still encoded, to the history that it follows.

        A turn that `compacts` may follow a history that is over the limit, and so may one whose input asks for that.
        """
        settings = self._settings.current
        if sent.startswith(b'"'):
            sent = b'[{"type":"message","role":"user","content":%b}]' % sent

        def may_shrink() -> bool:
            return compacts or b'"compaction' in sent

        if history.size + len(sent) > settings.max_history and not may_shrink():
            check_history_size(history.size + len(sent), settings)
        if history is NO_HISTORY:
            given = await self._read(tenant, None, sent, "input")
        else:
            past = history.transcript
            await reserve(past.footprint + past.prompt_size + parsed_size(history.last_output))
            last_output = await self._reader.stored_entries(tenant, decode(history.last_output))
            counted = 0 if may_shrink() else history.size
            given = await self._read(tenant, past, sent, "input", last_output, counted)
        # A small body has reserved only by its length, which tiny items and tools' schemas outgrow.
        excess = given.transcript.footprint - history.transcript.footprint - SMALL_COPIES * len(given.items)
        if len(sent) <= LARGE and excess > PER_REQUEST:
            await reserve_or_refuse(excess)
        transcript = given.transcript.in_conversation(given.entries) if history.conversation else given.transcript
        compacts = compacts or transcript.wants_compaction
        if (size := history.size + len(given.items)) > settings.max_history:
            size = history.size_with(given.items, transcript)
            check_history_size(min(size, len(given.items)) if compacts else size, settings)
        if (fills_memory := history is not NO_HISTORY and _fills_memory(transcript, settings)) and not compacts:
            message = "The history takes as much memory as this gateway gives one. Compact it, or see --max-memory."
            raise invalid("input", message, "context_length_exceeded")
        return replace(given, transcript=transcript, is_over_limit=fills_memory or size > settings.max_history)

    async def conversation_items(self, tenant: str, sent: bytes) -> bytes:
        """Items to be stored outside a turn, each checked as a turn would. Their pairing can only be checked later."""
        check_history_size(len(sent), self._settings.current, "items")
        return (await self._read(tenant, EMPTY_TRANSCRIPT, sent, "items")).items

    async def _read(
        self,
        tenant: str,
        past: Transcript | None,
        sent: bytes,
        param: str,
        between: Sequence[Entry] = (),
        past_size: int = 0,
    ) -> TurnInput:
        """With no `past`, the input may be a replay. `between` comes after the past, and before the input."""
        max_items = self._settings.current.max_items
        if not sent.startswith(b"["):
            raise invalid(param, f"'{param}' must be {'a string or ' if param == 'input' else ''}an array of items.")
        prefix = None if past else self._replays.longest_prefix(tenant, sent)
        known, transcript = (prefix.length, prefix.transcript) if prefix else (0, past or EMPTY_TRANSCRIPT)
        raw_items = split_array(prefix.rest_of(sent) if prefix else sent)
        if known + len(raw_items) > max_items:
            raise invalid(param, f"'{param}' has more than {max_items} items.", "too_many_items")

        resolved, entries, start = False, [], 0
        while start < len(raw_items):
            if start or len(sent) > MIB:
                await asyncio.sleep(0)
            end = _batch_end(raw_items, start)
            encoded = encode(raw_items[start:end])
            with Holding() as held:
                if len(encoded) > FEW and len(sent) <= LARGE:  # A large body has reserved for all of its values.
                    await held.grow(parsed_size(encoded))
                batch = await self._entries(tenant, encoded, param, known + start, resolved=resolved)
            if batch is None:
                await self._resolve(tenant, raw_items, start, param, known, past_size + len(sent))
                resolved = True
                continue
            transcript, between = transcript.extend([*between, *batch]), ()
            entries += batch
            start = end
        transcript = transcript.extend(between)

        if resolved:
            array = encode(raw_items)
            sent = b",".join((prefix.sent, array[1:])) if prefix else array
        pooled_prefix = replace(prefix.pooled_prefix) if prefix else PooledPrefix()
        # What a reference names can be deleted, so a request that has one is not remembered.
        if past is None and raw_items and not resolved:
            self._replays.keep(tenant, sent, known + len(raw_items), transcript, pooled_prefix, prefix)
        return TurnInput(transcript, sent, entries, pooled_prefix)

    async def _entries(
        self, tenant: str, encoded: bytes, param: str, first_index: int, *, resolved: bool
    ) -> list[Entry] | None:
        """The entries of a batch of items, or None if it has references that are to be resolved first."""
        items: list[Any] = parse_json(encoded, param)
        if "item_reference" in list(map(fill_type, items)) and not resolved:
            return None
        if not resolved:
            _check_contents(items, param, first_index)
        return await self._reader.entries(tenant, items, param, first_index)

    async def _resolve(
        self, tenant: str, raw_items: list[Raw], start: int, param: str, first_index: int, size: int
    ) -> None:
        """Puts in the place of each reference from `start` on the item that it names.

        Each counts at its full size, on top of `size`, as soon as it is found and before any is copied.
        """
        places: dict[str, list[int]] = {}
        names: dict[int, object] = {}
        while start < len(raw_items):
            end = _batch_end(raw_items, start)
            items = parse_json(encode(raw_items[start:end]), param)
            _check_contents(items, param, first_index + start)
            for index, item in enumerate(items, start):
                if fill_type(item) == "item_reference":
                    names[index] = name = item.get("id")
                    places.setdefault(name if isinstance(name, str) else "", []).append(index)
            if (start := end) < len(raw_items):
                await asyncio.sleep(0)
        memory = 0
        async with aclosing(referenced_items(self._reader.store.backend, tenant, places)) as found:
            async for name, item in found:
                size += sum(len(item) - len(raw_items[index]) for index in places[name])
                check_history_size(size, self._settings.current, param)
                await reserve(len(item))
                # Each copy is translated, and goes into the input that is stored and into the record.
                memory += len(places[name]) * (parsed_size(item) + 2 * len(item))
                for index in places[name]:
                    raw_items[index] = Raw(item)
                    del names[index]
        for index, unknown in names.items():
            message = f"Item with id {quoted(unknown)} not found. Items of a response with 'store: false' are not kept."
            raise invalid(f"{param}[{first_index + index}].id", message, "item_not_found")
        await reserve(memory)


def _check_contents(items: list[Any], param: str, first_index: int) -> None:
    """Refuses a message with no content. It is for items as they are sent: a stored one has to open as it is."""
    for index, item in enumerate(items, first_index):
        if lacks_content(item):
            raise missing(f"{param}[{index}].content")


def _fills_memory(transcript: Transcript, settings: Settings) -> bool:
    """Whether it has to stop growing while there is still the memory to compact it. Wide text gets there early."""
    size = transcript.footprint + transcript.copy_size
    return size > MIB and size > settings.memory_plan().requests * 2 // 3


def _batch_end(raw_items: list[Raw], start: int) -> int:
    size, last = 0, min(start + BATCH, len(raw_items))
    for end in range(start + 1, last):
        if (size := size + len(raw_items[end - 1])) > MIB:
            return end
    return last
