"""A response and all that it follows, oldest first. Each item is given once, and so is each large shared text."""

import asyncio

from msgspec import Raw

from proxy.history.item_reader import BATCH
from proxy.store.backend import Ancestry, Backend, Row
from proxy.store.records import ItemsRecord, TurnRecord, unpack, unpack_value
from proxy.store.turns import DELETED, DONE, Address, newest_status, status_of
from proxy.wire.codec import Json


async def ancestry(backend: Backend, address: Address) -> Ancestry | None:
    """The rows from a response back to its root, whole or not. Returns None unless the response itself is there."""
    walk = await backend.walk(address.partition, address.response, ())
    return None if newest_status(walk) in (None, DELETED) else walk


async def timeline(backend: Backend, address: Address) -> Json | None:
    if (walk := await ancestry(backend, address)) is None:
        return None
    # A conversation's rows hold only items. The turn that added them, if one did, has a row of its own.
    item_keys = [key for key, _ in walk.rows if key == Address.of_row(address.partition, key).items]
    owners = await _read(
        backend, address.partition, [Address.of_row(address.partition, key).response for key in item_keys]
    )
    owner_of = dict(zip(item_keys, owners, strict=True))
    steps = []
    for count, (key, row) in enumerate(reversed(walk.rows), 1):
        steps.append(_step(row, owner_of.get(key, row)))
        if not count % BATCH:
            await asyncio.sleep(0)
    text_keys = list({key for step in steps for key in step.get("shared", {}).values()})
    texts = zip(text_keys, await _read(backend, address.partition, text_keys), strict=True)
    return {"whole": walk.is_whole, "steps": steps, "texts": {key: Raw(unpack(row.data)) for key, row in texts if row}}


async def _read(backend: Backend, partition: str, keys: list[str]) -> list[Row | None]:
    return await backend.read([(partition, key) for key in keys]) if keys else []


def _step(row: Row, owner: Row | None) -> Json:
    if status_of(row) == DELETED:
        return {"kind": "deleted"}
    items = unpack_value(row.data, ItemsRecord)
    step = {"kind": "items", "input": items.input, "output": items.output}
    if owner is None or status_of(owner) == DELETED:
        return step
    record = unpack_value(owner.data, TurnRecord)
    response = record.response if status_of(owner) == DONE else record.response | {"status": status_of(owner)}
    return step | {"kind": "turn", "response": response, "shared": record.shared}
