"""Finds the items that references name. An item's id says which turn's rows it is in."""

from collections.abc import Iterator
from operator import attrgetter

from proxy.history.listing import items_in, record_in
from proxy.store.backend import Backend, Row
from proxy.store.turns import Address
from proxy.wire.codec import Json
from proxy.wire.ids import locate_item

_ROWS = (attrgetter("output"), attrgetter("response"), attrgetter("items"))
"""A turn's rows, in the order in which they are searched: the first is much the smallest."""


async def referenced_items(backend: Backend, tenant: str, names: set[str]) -> dict[str, Json]:
    """The items that have these ids, by id. Any that is not stored is left out."""
    wanted = {name: Address.of(tenant, locator) for name in names if (locator := locate_item(name))}
    found: dict[str, Json] = {}
    for key_of in _ROWS:
        if not (addresses := list({address for name, address in wanted.items() if name not in found})):
            break
        rows = await backend.read([(address.partition, key_of(address)) for address in addresses])
        for address, row in zip(addresses, rows, strict=True):
            if row:
                found.update(_named_items(address, key_of(address), row))
    return found


def _named_items(address: Address, key: str, row: Row) -> Iterator[tuple[str, Json]]:
    for listed in items_in(address.partition, key, record_in(row)):
        if key != address.output:  # Positions there leave out the input.
            yield listed.own_id, listed.item
        if listed.is_output or key == address.items:
            yield listed.item["id"], listed.item
