"""Adds a request's input to what came before it, a batch at a time so that other requests are not kept waiting."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Raw, Struct

from proxy.history.item_reader import BATCH, ItemReader
from proxy.history.loaded import NO_HISTORY, LoadedHistory, check_history_size
from proxy.history.replays import ReplayCache
from proxy.settings import MIB, LiveSettings
from proxy.store.records import CompressedPrefix
from proxy.translation.entries import Entry
from proxy.translation.transcript import EMPTY_TRANSCRIPT, Transcript
from proxy.wire.codec import decode, encode, parse_json, split_array
from proxy.wire.errors import invalid


class TurnInput(Struct, frozen=True):
    """A request's `input`, checked and translated."""

    transcript: Transcript
    """The history with the input added."""
    items: bytes
    """The input as it is stored: an array, with references resolved."""
    entries: list[Entry] = []
    """The entries that were translated for this request, and not found in a cache."""
    compressed_prefix: CompressedPrefix | None = None


class InputReader:
    """Reads the items that a request sends."""

    def __init__(self, reader: ItemReader, replays: ReplayCache, settings: LiveSettings) -> None:
        self._reader = reader
        self._replays = replays
        self._settings = settings

    async def turn_input(self, tenant: str, history: LoadedHistory, sent: bytes) -> TurnInput:
        """Adds a request's `input`, which is still encoded, to the history that it follows."""
        check_history_size(history.size + len(sent), self._settings.current)
        if sent.startswith(b'"'):
            sent = b'[{"type":"message","role":"user","content":%b}]' % sent
        if history is NO_HISTORY:
            return await self._read(tenant, None, sent, "input")
        last_output = await self._reader.stored_entries(tenant, decode(history.last_output))
        return await self._read(tenant, history.transcript, sent, "input", last_output)

    async def conversation_items(self, tenant: str, sent: bytes) -> bytes:
        """Items to be stored outside a turn, each checked as a turn would. Their pairing can only be checked later."""
        return (await self._read(tenant, EMPTY_TRANSCRIPT, sent, "items")).items

    async def _read(
        self, tenant: str, past: Transcript | None, sent: bytes, param: str, between: Sequence[Entry] = ()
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

        resolved, entries = False, []
        for start, end in _batches(raw_items):
            if start or len(sent) > MIB:
                await asyncio.sleep(0)
            items: list[Any] = parse_json(encode(raw_items[start:end]), param)
            if await self._reader.resolve(tenant, items, param, known + start):
                raw_items[start:end], resolved = [Raw(encode(item)) for item in items], True
            batch = await self._reader.entries(tenant, items, param, known + start)
            transcript, between = transcript.extend([*between, *batch]), ()
            entries += batch
        transcript = transcript.extend(between)

        if resolved:
            array = encode(raw_items)
            sent = b",".join((prefix.sent, array[1:])) if prefix else array
        compressed_prefix = (
            prefix.compressed_prefix.continued(len(prefix.sent), len(sent)) if prefix else CompressedPrefix(len(sent))
        )
        # What a reference names can be deleted, so a request that has one is not remembered.
        if past is None and raw_items and not resolved:
            self._replays.keep(tenant, sent, known + len(raw_items), transcript, compressed_prefix, prefix)
        return TurnInput(transcript, sent, entries, compressed_prefix)


def _batches(raw_items: list[Raw]) -> Iterator[tuple[int, int]]:
    start = size = 0
    for end, item in enumerate(raw_items, 1):
        size += len(item)
        if end == len(raw_items) or end - start == BATCH or size > MIB:
            yield start, end
            start, size = end, 0
