"""Loads chains and conversations.

Each load is one walk in the store, back to the newest row that this worker has translated already.
"""

import asyncio

import msgspec
from msgspec.structs import replace

from proxy.history.cache import CachedTree, HistoryCache
from proxy.history.input import TurnInput
from proxy.history.item_reader import BATCH, ItemReader, mark_stored
from proxy.history.loaded import NO_HISTORY, LoadedHistory, check_history_size
from proxy.settings import LiveSettings
from proxy.store.backend import Ancestry
from proxy.store.records import unpack
from proxy.store.store import Store
from proxy.store.turns import DELETED, DONE, Address, NewTurn, PackedTurn, newest_status, previous_not_found, status_of
from proxy.translation.entries import Deletion, Entry
from proxy.wire.codec import Json, decode
from proxy.wire.errors import ApiError, invalid, quoted
from proxy.wire.ids import locate


class _ParsedItems(msgspec.Struct):
    input: list[Json | None]
    output: list[Json | None]
    tokens: int = 0


_parse_items = msgspec.json.Decoder(_ParsedItems, float_hook=float).decode


class HistoryLoader:
    """Reads the history that a request names by `previous_response_id` or `conversation`."""

    def __init__(self, store: Store, reader: ItemReader, cache: HistoryCache, settings: LiveSettings) -> None:
        self._store = store
        self._reader = reader
        self._cache = cache
        self._settings = settings

    async def chain(self, tenant: str, response_id: str) -> LoadedHistory:
        if locator := locate(response_id, "resp"):
            address = Address.of(tenant, locator)
            if history := await self._load(tenant, address.partition, address.response):
                return history
        raise previous_not_found(response_id)

    async def conversation(self, tenant: str, conversation_id: str) -> LoadedHistory:
        try:
            conversation = await self._store.conversations.get(tenant, conversation_id)
        except ApiError as error:
            error.param = "conversation" if error.status == 404 else None
            raise
        partition, newest = conversation.partition, conversation.newest
        if (history := await self._load(tenant, partition, newest) if newest else NO_HISTORY) is None:
            raise lost_items(conversation_id)
        return replace(history, partition=partition, conversation=conversation)

    async def is_current(self, history: LoadedHistory) -> bool:
        """Whether nothing stored that `history` was made from has been deleted since."""
        if not (history.partition and history.key):
            return True
        found = await self._store.backend.walk(history.partition, history.key, [history.key])
        return bool(found.stop) and found.version == history.version

    async def _load(self, tenant: str, partition: str, start: str) -> LoadedHistory | None:
        tree = self._cache.get(partition)
        if (found := await self._store.turns.ancestry(partition, start, tree.stops_for(start), tree.version)) is None:
            return None
        if found.version != tree.version:
            tree = CachedTree(found.version)
        if newest_status(found) not in (None, DONE):
            message = "The previous response is still running in the background. Wait for it to finish, or cancel it."
            raise invalid("previous_response_id", message, "previous_response_not_finished")

        # The walk may have passed a cached row that was not among its stops.
        rows = found.rows
        new_rows = next((index for index, (key, _) in enumerate(rows) if key in tree.histories), len(rows))
        cached = tree.histories.get(rows[new_rows][0] if new_rows < len(rows) else found.stop, NO_HISTORY)
        if not new_rows:
            return cached
        history = await self.extend(tenant, cached, partition, replace(found, rows=rows[:new_rows]))
        self._cache.add(partition, tree, history, history.size - cached.size)
        return history

    def remember(self, parent: LoadedHistory, turn_input: TurnInput, turn: NewTurn, packed: PackedTurn) -> None:
        """Caches a turn that has just been stored, so that the next one need not read it back."""
        partition = turn.address.partition
        if parent.key and (tree := self._cache.get(partition)).histories.get(parent.key) is parent:
            mark_stored(turn_input.entries)
            history = parent.followed_by(turn, turn_input.transcript)
            history = replace(history, key=turn.address.response, uses=packed.uses, size=parent.size + packed.size)
            # The parent's size covers only one child's copy of it, so a fork pays for its own.
            copied = 0 if tree.is_newest(parent.key) else parent.unencoded_size
            self._cache.add(partition, tree, history, packed.size + copied)

    async def extend(self, tenant: str, history: LoadedHistory, partition: str, later: Ancestry) -> LoadedHistory:
        """`history` with the rows of `later` after it. No cache is read or written."""
        transcript, size, tokens = history.transcript, history.size, 0
        items: list[Json | None] = decode(history.last_output)
        entries: list[Entry] = []
        for _, row in reversed(later.rows):
            if status_of(row) == DELETED:
                items.append(None)
            else:
                document = unpack(row.data)
                record, size = _parse_items(document), size + len(document)
                items += record.input + record.output
                tokens = record.tokens
                check_history_size(size, self._settings.current)
            if len(items) >= BATCH:
                entries += await self._reader.stored_entries(tenant, items)
                items = []
                # A deletion makes the transcript start again, so from the first one on all is added at once.
                if Deletion not in map(type, entries):
                    transcript, entries = transcript.extend(entries), []
                await asyncio.sleep(0)
        transcript = transcript.extend(entries + await self._reader.stored_entries(tenant, items))
        key, row = later.rows[0]
        return LoadedHistory(
            transcript, partition=partition, key=key, uses=row.uses, version=later.version, size=size, tokens=tokens
        )


def lost_items(conversation_id: str) -> ApiError:
    message = f"The store has lost part of conversation {quoted(conversation_id)}, so it cannot be continued."
    return ApiError(404, "not_found", message, param="conversation")
