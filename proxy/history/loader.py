"""Loads chains and conversations.

Each load walks the store back to the newest row that this worker has translated already, or to the newest compaction.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import Raw
from msgspec.structs import replace

from proxy.bounds.holding import Holding
from proxy.history.cache import CachedTree, HistoryCache
from proxy.history.input import TurnInput
from proxy.history.item_reader import ItemReader, mark_stored
from proxy.history.loaded import NO_HISTORY, LoadedHistory, Spans, check_history_size, may_hold_compaction
from proxy.history.revision import revised
from proxy.history.scan import Cached, Scan
from proxy.history.transcribing import Transcriber
from proxy.settings import LiveSettings
from proxy.store.checkpoints import Checkpoints
from proxy.store.conversations import Conversation
from proxy.store.store import Store
from proxy.store.turns import DELETED, DONE, Address, NewTurn, previous_not_found, status_of
from proxy.translation.entries import CompactionTrigger
from proxy.wire.codec import split_array
from proxy.wire.errors import ApiError, invalid, quoted
from proxy.wire.ids import locate


class HistoryLoader:
    """Reads the history that a request names by `previous_response_id` or `conversation`."""

    def __init__(self, store: Store, reader: ItemReader, cache: HistoryCache, settings: LiveSettings) -> None:
        self._store = store
        self._checkpoints = Checkpoints(store.backend, settings)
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

    @contextmanager
    def _scan(self, tenant: str, partition: str) -> Iterator[Scan]:
        with Holding() as held:
            scan = Scan(self._store.backend, self._checkpoints, self._reader, tenant, partition, held)
            try:
                yield scan
            except ApiError as error:
                # A history over the limit is loaded so that it can be compacted. If it cannot be, the limit is why.
                if error.status == 413:
                    check_history_size(scan.size, self._settings.current)
                raise

    async def _load(self, tenant: str, partition: str, start: str) -> LoadedHistory | None:
        tree = self._cache.get(partition)

        async def revise(stop: str, version: str) -> bool:
            nonlocal tree
            with Holding() as held:
                history = await revised(self._store, self._reader, tenant, tree.histories[stop], version, held)
            if history:
                self._cache.add(partition, tree := CachedTree(version), history, NO_HISTORY)
            return history is not None

        with self._scan(tenant, partition) as scan:
            if not await scan.run(start, Cached(tree.version, tree.histories, tree.stops_for(start), revise)):
                return None
            cached = tree.histories.get(scan.stop, NO_HISTORY)
            if not scan.rows:
                return cached
            if (status := status_of(scan.rows[0].row)) == DELETED:
                return None
            if status != DONE:
                message = (
                    "The previous response is still running in the background. Wait for it to finish, or cancel it."
                )
                raise invalid("previous_response_id", message, "previous_response_not_finished")
            if scan.version != tree.version:
                tree = CachedTree(scan.version)
            if scan.lasting is not None:
                tree = tree.after_compaction(scan.rows[-1].key)
            history = await self._translate(tenant, partition, cached, scan)
        self._cache.add(partition, tree, history, cached)
        return history

    async def _translate(self, tenant: str, partition: str, cached: LoadedHistory, scan: Scan) -> LoadedHistory:
        """`cached` with what a scan found after it."""
        key = scan.rows[0].key
        tokens = next((scanned.record.tokens for scanned in scan.rows if scanned.record), 0)
        with Holding() as held:
            transcriber = Transcriber(self._reader, tenant, cached.transcript, held)
            await transcriber.add_items(split_array(cached.last_output))
            if scan.lasting is not None:
                await transcriber.add_items(list(map(Raw, scan.lasting)))
                transcriber.add_entry(CompactionTrigger())  # It stands for all that the summary replaces.
            while scan.rows:
                await transcriber.add_row(scan.rows[-1])
                scan.free_oldest_row()
            transcript = await transcriber.finish()
        size = cached.size + scan.size
        is_spanned = key == Address.of_row(partition, key).items and (cached.spans or cached is NO_HISTORY)
        spans = Spans(cached.spans, transcriber.spans) if is_spanned and not transcript.is_summarised else None
        return LoadedHistory(
            transcript,
            partition=partition,
            key=key,
            version=scan.version,
            size=size,
            tokens=tokens,
            spans=spans,
        )

    async def uncached(self, tenant: str, partition: str, start: str) -> LoadedHistory | None:
        """The history up to a row, even a deleted one. No cache is read or written. None if a row has been lost."""
        with self._scan(tenant, partition) as scan:
            return await self._translate(tenant, partition, NO_HISTORY, scan) if await scan.run(start) else None

    async def lasting_items(self, tenant: str, history: LoadedHistory) -> list[bytes]:
        """The items of a stored history that would outlast a compaction."""
        if not (history.partition and history.key):
            return []
        with self._scan(tenant, history.partition) as scan:
            scan.replace_all()
            if not await scan.run(history.key):
                raise invalid("input", "The store has lost the start of this history.", "previous_response_not_found")
        return scan.lasting or []

    async def size_with(self, tenant: str, conversation: Conversation, items: bytes) -> int:
        """The size that a conversation would have with more items. Raises a 400 if that is over the limit."""
        with self._scan(tenant, conversation.partition) as scan:
            await scan.add_unstored(items)
            await scan.run(conversation.newest)
        check_history_size(scan.size, self._settings.current, "items")
        return scan.size

    def remember(self, parent: LoadedHistory, turn_input: TurnInput, turn: NewTurn) -> None:
        """Caches a turn that has just been stored, so that the next one need not read it back."""
        partition = turn.address.partition
        if parent.key and (tree := self._cache.get(partition)).histories.get(parent.key) is parent:
            if _may_compact(turn):
                return  # Its next load drops what it replaced.
            mark_stored(turn_input.entries)
            history = parent.followed_by(turn, turn_input.transcript)
            self._cache.add(partition, tree, replace(history, key=turn.address.response), parent)

    async def checkpoint(self, turn: NewTurn, *, in_conversation: bool) -> None:
        """Stores the checkpoint of a stored turn that compacted its history. Otherwise its first load would."""
        if turn.parent and _may_compact(turn):
            address = turn.address
            with suppress(ApiError), self._scan(address.tenant, address.partition) as scan:
                await scan.run(address.items if in_conversation else address.response)


def _may_compact(turn: NewTurn) -> bool:
    return may_hold_compaction(turn.input) or may_hold_compaction(bytes(turn.response["output"]))


def lost_items(conversation_id: str) -> ApiError:
    message = f"The store has lost part of conversation {quoted(conversation_id)}, so it cannot be continued."
    return ApiError(404, "not_found", message, param="conversation")
