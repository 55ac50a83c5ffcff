"""Finds the items that references name. An item's id says which turn's rows it is in."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from operator import attrgetter

from proxy.bounds.footprint import parsed_size
from proxy.bounds.holding import Holding
from proxy.history.item_reader import BATCH
from proxy.history.lasting import brief
from proxy.history.listing import as_listed, own_id, position_in
from proxy.store.backend import Backend
from proxy.store.item_rows import PIECE_ITEMS, RowItems, piece_key, whole_key
from proxy.store.reading import read_rows
from proxy.store.turns import Address
from proxy.wire.codec import decode, encode
from proxy.wire.ids import locate_item
from proxy.wire.items import fill_type

_SEARCHES = ((attrgetter("response"), False), (attrgetter("response"), True), (attrgetter("items"), True))
"""A turn's rows in the order in which they are searched, and whether with their input. A replay's is large."""


async def referenced_items(backend: Backend, tenant: str, names: Iterable[str]) -> AsyncGenerator[tuple[str, bytes]]:
    """Each of these ids that is stored, with its item. Rows are read as they are needed, so the caller can stop."""
    wanted: dict[Address, set[str]] = {}
    places: dict[Address, set[int | None]] = {}
    for name in names:
        if locator := locate_item(name):
            wanted.setdefault(address := Address.of(tenant, locator), set()).add(name)
            places.setdefault(address, set()).add(position_in(name))
    for key_of, with_input in _SEARCHES:
        keys = [(address.partition, key_of(address)) for address, missing in wanted.items() if missing]
        while keys:
            pieces: list[tuple[str, str]] = []
            async with aclosing(read_rows(backend, keys, with_input=with_input)) as rows:
                async for partition, key, row in rows:
                    address = Address.of_row(partition, whole_key(key))
                    with Holding() as held:
                        items = await RowItems.read(row, held)
                        if key == address.items:
                            pieces += [(partition, piece_key(key, at)) for at in range(0, items.first, PIECE_ITEMS)]
                        # A row that came without its input has its output at the wrong positions.
                        named_places = places[address] if with_input or items.inputs else set()
                        async with aclosing(_named_items(address, key, items, wanted[address], named_places)) as found:
                            async for named in found:
                                yield named
            keys = pieces


async def _named_items(
    address: Address, key: str, items: RowItems, missing: set[str], places: set[int | None]
) -> AsyncGenerator[tuple[str, bytes]]:
    """The items of a row whose ids are `missing`, and are then no longer. Some of those ids name `places`."""
    for count, (position, raw) in enumerate(items.present(), 1):
        by_place = position in places
        if not count % BATCH:
            await asyncio.sleep(0)
        given = brief(raw).id if key.startswith(address.items) or position >= items.inputs else None
        if not (by_place or (isinstance(given, str) and given in missing)):
            continue
        with Holding() as held:
            await held.grow(parsed_size(bytes(raw)))
            item = decode(raw)
            own = own_id(address.partition, key, position, fill_type(item))
            for name in {own if by_place else "", given if isinstance(given, str) else ""} & missing:
                missing.remove(name)
                yield name, encode(as_listed(item, own))
