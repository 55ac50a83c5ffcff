"""Lists the items of a chain or conversation. It keeps an index of each, and reads the rows of each page."""

from collections.abc import Sequence
from contextlib import aclosing
from itertools import islice

from proxy.bounds.cache import Cache, CacheSection
from proxy.bounds.footprint import parsed_size
from proxy.bounds.holding import Holding
from proxy.bounds.keyed_lock import KeyedLock
from proxy.bounds.memory import reserve
from proxy.history.listing import ListedItem, as_list, as_listed, own_id
from proxy.history.listing_index import IndexedRow, ListingIndex
from proxy.store.item_rows import DELETED_ITEM, RowItems, piece_key, whole_key
from proxy.store.reading import Walk, read_rows
from proxy.store.store import Store
from proxy.store.turns import DELETED, DONE, Address, status_of
from proxy.wire.codec import Json, decode
from proxy.wire.errors import invalid, quoted
from proxy.wire.items import fill_type

type _Place = tuple[str, int]


class ListingCache:
    """Gives the items of a chain or conversation. A client that asks for one page soon asks for the next."""

    def __init__(self, store: Store, cache: Cache) -> None:
        self._store = store
        self._indexes: CacheSection[str, ListingIndex] = cache.section()
        self._large_rows: CacheSection[tuple[str, str], tuple[str, RowItems]] = cache.section()
        """Rows that fill several pages, each with the version at which it was read."""
        self._updating = KeyedLock()

    async def up_to(self, partition: str, newest: str) -> "Listing | None":
        """The listing that ends with the row `newest`. Returns None if that was deleted or an ancestor is lost."""
        async with self._updating[partition]:
            index = await self._index(partition, newest) if newest else ListingIndex("")
        return Listing(self, partition, index, newest) if index else None

    async def _index(self, partition: str, newest: str) -> ListingIndex | None:
        tree = Address.of_row(partition, newest).locator.tree
        index = self._indexes.get(partition) or ListingIndex(tree)
        stops = [newest] if index.has_row(newest) else index.keys[-1:] if index.is_finished else []
        rows: list[IndexedRow] = []
        statuses: list[str] = []
        deletions: Sequence[_Place] | None = ()
        with Holding() as held, Walk(self._store.backend, partition, newest, stops) as walk:

            async def read() -> None:
                async for key, row in walk:
                    statuses.append(status_of(row))
                    if statuses[0] == DELETED:
                        return
                    with Holding() as row_held:
                        rows.append(IndexedRow.of(key, await RowItems.read(row, row_held)))
                    await held.grow(2 * rows[-1].size)

            await read()
            if walk.stop and walk.version != index.version:
                deletions = await self._store.conversations.deleted_between(partition, index.version, walk.version)
                if deletions is None:
                    walk.pass_stop()
                    await read()
            if not walk.is_whole or statuses[:1] == [DELETED]:
                return None
        if not walk.stop:
            index = ListingIndex(tree)
        for indexed in reversed(rows):
            index.add(indexed)
        for key, position in deletions or ():
            index.remove(key, position)
        index.version = walk.version
        if statuses:
            index.is_finished = statuses[0] == DONE
        self._indexes.put(partition, index, index.size)
        return index

    async def read(self, partition: str, version: str, places: Sequence[_Place]) -> dict[_Place, Json]:
        """The items at these places. Any that has just been deleted is left out."""
        found: dict[_Place, Json] = {}
        wanted: dict[str, list[int]] = {}
        for key, position in places:
            wanted.setdefault(key, []).append(position)
        pieces: dict[str, list[int]] = {}

        async def take(key: str, row: RowItems, positions: list[int]) -> None:
            for position in positions:
                if position < row.first:
                    pieces.setdefault(piece_key(key, position), []).append(position)
                elif position < row.first + len(row.items) and (raw := row.items[position - row.first]) != DELETED_ITEM:
                    await reserve(parsed_size(bytes(raw)))
                    found[whole_key(key), position] = decode(raw)

        for key in list(wanted):
            if (kept := self._large_rows.get((partition, key))) and kept[0] == version:
                await take(key, kept[1], wanted.pop(key))
        for positions_in in (wanted, pieces):
            async with aclosing(read_rows(self._store.backend, [(partition, key) for key in positions_in])) as rows:
                async for _, key, row in rows:
                    with Holding() as held:
                        items = await RowItems.read(row, held)
                        await take(key, items, positions_in[key])
                        if items.is_large and status_of(row) == DONE:
                            self._large_rows.put((partition, key), (version, items), max(items.size, held.size))
        return found


class Listing:
    """The items of a chain or conversation, up to the row `newest`."""

    def __init__(self, cache: ListingCache, partition: str, index: ListingIndex, newest: str) -> None:
        self._cache = cache
        self._partition = partition
        self._index = index
        self._newest = newest

    async def _items(self, numbers: list[int]) -> list[ListedItem]:
        index = self._index
        places = list(map(index.place_of, numbers))
        found, listed = await self._cache.read(self._partition, index.version, places), []
        for number, (key, position) in zip(numbers, places, strict=True):
            if (stored := found.get((key, position))) is not None:
                item = as_listed(stored, own := own_id(self._partition, key, position, fill_type(stored)))
                if index.number_of(item["id"]) != number:  # Paging needs every id to be unique.
                    item["id"] = own
                listed.append(ListedItem(item, key, position))
        return listed

    async def find(self, item_id: str) -> ListedItem | None:
        number = self._index.number_of(item_id)
        found = [] if number is None else await self._items([number])
        return next((listed for listed in found if listed.item["id"] == item_id), None)

    async def page(self, after: str | None, limit: int, order: str, *, skip_last_output: bool = False) -> Json:
        """One page, as the API's list object. `skip_last_output` leaves out the newest turn's output."""
        start, end = 0, self._index.end_of(self._newest, with_output=not skip_last_output) if self._newest else 0
        if after:
            if (number := self._index.number_of(after)) is None or number >= end:
                raise invalid("after", f"'after' is {quoted(after)}, which is not an item of this list.")
            start, end = (number + 1, end) if order == "asc" else (start, number)
        numbers = list(islice(self._index.numbers(start, end, descending=order != "asc"), limit + 1))
        return as_list([listed.item for listed in await self._items(numbers[:limit])], len(numbers) > limit)
