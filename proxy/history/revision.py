"""Brings a cached conversation up to date after items were deleted, by reading only the rows that held them."""

from itertools import islice

from msgspec.structs import replace

from proxy.bounds.holding import Holding
from proxy.history.item_reader import ItemReader
from proxy.history.loaded import LoadedHistory, Span, Spans
from proxy.history.scan import ScannedRow
from proxy.history.transcribing import Transcriber
from proxy.store.item_rows import piece_key
from proxy.store.reading import read_row
from proxy.store.records import ItemsRecord, inflate_value
from proxy.store.store import Store
from proxy.translation.entries import Entry
from proxy.translation.transcript import EMPTY_TRANSCRIPT


async def revised(
    store: Store, reader: ItemReader, tenant: str, history: LoadedHistory, version: str, held: Holding
) -> LoadedHistory | None:
    """The history as it is at a later `version`, or None if that takes reading all of it again."""
    if not (history.spans and history.partition):
        return None
    if (deleted := await store.conversations.deleted_between(history.partition, history.version, version)) is None:
        return None
    await held.grow(history.transcript.footprint + history.transcript.copy_size)
    spans = history.spans.in_order()
    keys = {span.key for span in spans}
    changed = {piece if (piece := piece_key(key, position)) in keys else key for key, position in deleted}
    earlier = history.transcript.entries()
    entries: list[Entry] = []
    for index, span in enumerate(spans):
        own = list(islice(earlier, span.entries))
        if span.key in changed:
            row = await read_row(store.backend, history.partition, span.key, held)
            if not (row and row.data) or row.parent != (spans[index - 1].key if index else ""):
                return None  # It has been cut into pieces.
            record = await inflate_value(row.data, ItemsRecord, held)
            with Holding() as translating:
                transcriber = Transcriber(reader, tenant, EMPTY_TRANSCRIPT, translating)
                await transcriber.add_row(ScannedRow(span.key, row, record))
                own = list((await transcriber.finish()).entries())
            spans[index] = Span(span.key, len(own), record.size)
        entries += own
    return replace(
        history,
        transcript=EMPTY_TRANSCRIPT.extend(entries),
        spans=Spans(None, spans),
        version=version,
        size=sum(span.size for span in spans),
        tokens=0 if history.key in changed else history.tokens,
    )
