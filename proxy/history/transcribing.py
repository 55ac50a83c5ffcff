"""Translates stored rows into a transcript, a batch at a time and within the request's reservation."""

import asyncio

from msgspec import Raw

from proxy.bounds.footprint import parsed_size
from proxy.bounds.holding import Holding
from proxy.history.item_reader import BATCH, ItemReader
from proxy.history.loaded import Span
from proxy.history.scan import ScannedRow
from proxy.settings import MIB
from proxy.store.turns import Address
from proxy.translation.entries import Deletion, Entry, SetAside
from proxy.translation.footprint import footprint
from proxy.translation.transcript import Transcript
from proxy.wire.codec import decode, encode, split_array


def is_in_conversation(key: str, parent: str) -> bool:
    """Whether a row is a conversation's, or that of a turn which followed one."""
    return any(name == Address.of_row("", name).items for name in (key, parent))


class Transcriber:
    """Adds stored items to a transcript. `held` grows to the memory of the result."""

    def __init__(self, reader: ItemReader, tenant: str, transcript: Transcript, held: Holding) -> None:
        self.spans: list[Span] = []
        """One for each row, once it has been translated."""
        self._reader = reader
        self._tenant = tenant
        self._transcript = transcript
        self._held = held
        self._parts: list[Raw | Entry | Span] = []
        """Items that are not translated yet, with the entries that go between them and the end of each row."""
        self._bytes = 0
        self._entries: list[Entry] = []
        """Entries that are not in the transcript yet."""
        self._entries_size = 0
        self._count = self._spanned = 0
        self._has_deletion = False

    async def add_row(self, scanned: ScannedRow) -> None:
        if (record := scanned.record) is None:
            self.add_entry(Deletion())
        else:
            await self.add_items(split_array(record.input))
            if outputs := split_array(record.output):
                if is_in_conversation(scanned.key, scanned.row.parent):
                    self.add_entry(SetAside())
                await self.add_items(outputs)
        self._parts.append(Span(scanned.key, 0, record.size if record else 0))

    def add_entry(self, entry: Entry) -> None:
        self._parts.append(entry)

    async def add_items(self, items: list[Raw]) -> None:
        for item in items:
            self._parts.append(item)
            self._bytes += len(item)
            if len(self._parts) >= BATCH or self._bytes >= MIB:
                await self._flush()

    async def finish(self) -> Transcript:
        await self._translate()
        return self._transcript.extend(self._entries)

    async def _translate(self) -> list[Entry]:
        document = encode([part for part in self._parts if type(part) is Raw])
        await self._held.grow(parsed_size(document))
        items = iter(decode(document))
        parts = [next(items) if type(part) is Raw else part for part in self._parts]
        self._parts, self._bytes = [], 0
        entries: list[Entry] = []
        for part in await self._reader.stored_parts(self._tenant, parts, self._held):
            if isinstance(part, Span):
                count = self._count + len(entries)
                self.spans.append(Span(part.key, count - self._spanned, part.size))
                self._spanned = count
            else:
                entries.append(part)
        self._count += len(entries)
        self._entries += entries
        return entries

    async def _flush(self) -> None:
        encoded = self._bytes
        entries = await self._translate()
        self._has_deletion = self._has_deletion or Deletion in map(type, entries)
        # Adding can cost as much as the whole history, so the batches grow with it. A deletion always costs that.
        if self._has_deletion or len(self._entries) < self._count // 8:
            self._entries_size += footprint(entries) + encoded
        else:
            self._transcript, self._entries, self._entries_size = self._transcript.extend(self._entries), [], 0
        await self._held.resize(self._transcript.footprint + self._entries_size)
        await asyncio.sleep(0)
