"""A response and all that it follows, oldest first. Each item is given once, and so is each large shared text."""

from contextlib import aclosing

from msgspec import Raw

from proxy.bounds.holding import Holding
from proxy.bounds.memory import reserve
from proxy.store.backend import Backend, Row
from proxy.store.item_rows import whole_key
from proxy.store.reading import Walk, read_rows
from proxy.store.records import ItemsRecord, TurnRecord, inflate, inflate_value
from proxy.store.turns import DELETED, DONE, Address, status_of
from proxy.wire.codec import Json, encode, split_array

_STEP_SIZE = 1024


async def timeline(backend: Backend, address: Address) -> Json | None:
    """The steps from the root to a response, whole or not. Returns None unless the response itself is there."""
    partition = address.partition
    steps: dict[str, Json] = {}
    shared: set[tuple[str, str]] = set()
    with Holding() as held:
        with Walk(backend, partition, address.response) as walk:
            async for key, row in walk:
                if status_of(row) == DELETED and not steps:
                    break
                await held.grow(_STEP_SIZE)
                step = await _step(key, row, partition, held, shared)
                if later := steps.get(key := whole_key(key)):  # An earlier piece of the same row.
                    later.setdefault("pieces", []).append(step)
                else:
                    steps[key] = step
        if not steps:
            return None
        # A conversation's rows hold only items. The turn that added them, if one did, has a row of its own.
        owners = [
            (partition, Address.of_row(partition, key).response) for key in steps if steps[key]["kind"] == "items"
        ]
        async with aclosing(read_rows(backend, owners, with_input=False)) as rows:
            async for _, key, row in rows:
                with Holding() as row_held:
                    owner = _turn_fields(row, await inflate_value(row.data, TurnRecord, row_held), shared, partition)
                await held.grow(len(owner["response"]))
                steps[Address.of_row(partition, key).items] |= owner
        async with aclosing(read_rows(backend, list(shared))) as rows:
            texts = {key: Raw(await inflate(row.data, held)) async for _, key, row in rows}
        size = held.size
    await reserve(2 * size)  # The view is encoded once more as it is sent.
    return {"whole": walk.is_whole, "steps": [_joined(step) for step in reversed(steps.values())], "texts": texts}


async def _step(key: str, row: Row, partition: str, held: Holding, shared: set[tuple[str, str]]) -> Json:
    if status_of(row) == DELETED:
        return {"kind": "deleted"}
    is_turn = key == Address.of_row(partition, key).response
    record = await inflate_value(row.data, TurnRecord if is_turn else ItemsRecord, held)
    step = {"kind": "items", "input": record.input, "output": record.output}
    return step | _turn_fields(row, record, shared, partition) if isinstance(record, TurnRecord) else step


def _turn_fields(row: Row, record: TurnRecord, shared: set[tuple[str, str]], partition: str) -> Json:
    shared.update((record.pool or partition, key) for key in record.shared.values())
    response = record.response if status_of(row) == DONE else record.response | {"status": status_of(row)}
    return {"kind": "turn", "response": Raw(encode(response)), "shared": record.shared}


def _joined(step: Json) -> Json:
    """A step with the items of its earlier pieces before its own."""
    if (pieces := step.pop("pieces", None)) and step["kind"] != "deleted":
        for name in ("input", "output"):
            step[name] = [item for piece in (*reversed(pieces), step) for item in split_array(piece[name])]
    return step
