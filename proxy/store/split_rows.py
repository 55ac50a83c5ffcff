"""Makes whole again the rows whose input is partly in a pool."""

from collections.abc import Iterable, Sequence
from itertools import batched

from msgspec.structs import replace

from proxy.bounds.holding import Holding
from proxy.store.backend import Backend, Row
from proxy.store.records import BLOB, GROUP, LINK, NO_ITEMS, Parts, SplitRecord, inflate, is_split, open_split, unpack

_BLOBS_AT_ONCE = 500


async def join_rows(
    backend: Backend, rows: Sequence[tuple[str, str, Row]], held: Holding, page: int, *, with_input: bool = True
) -> list[Row | None]:
    """The first of these rows made whole, and as many after it as make `page` bytes. `held` grows by what they gain.

    Each is given with its partition and key. None stands for one whose blobs have been lost.
    """
    with Holding() as scratch:
        splits: list[SplitRecord | None] = []
        size = 0
        for _, _, row in rows:
            split = await open_split(row.data, scratch) if is_split(row.data) else None
            more = len(split.document) + split.size * with_input if split else 0
            if size and size + more > page:
                break
            splits.append(split)
            size += more
        await held.grow(size)
        await scratch.grow(size)
        inputs: list[Parts] = [
            await _listed(backend, split) if split and with_input else [bytes(NO_ITEMS)] for split in splits
        ]
        wanted = [_places(split.pool, parts, BLOB) for split, parts in zip(splits, inputs, strict=True) if split]
        blobs = await _read(backend, set().union(*wanted))
        whole: list[Row | None] = []
        for (partition, key, row), split, parts in zip(rows, splits, inputs, strict=False):
            if split is None:
                whole.append(row)
            elif all(isinstance(part, bytes) or (split.pool, part) in blobs for part in parts):
                data = split.joined(part if isinstance(part, bytes) else blobs[split.pool, part] for part in parts)
                whole.append(replace(row, data=data))
            else:
                # A deletion may have come between the row and its blobs. What it leaves is never split.
                (again,) = await backend.read([(partition, key)])
                whole.append(again if again and not is_split(again.data) else None)
        return whole


async def _listed(backend: Backend, split: SplitRecord) -> Parts:
    """A record's input, with the keys of blobs in place of its links. A link or group that has been lost stays."""
    parts: Parts = []
    for part in split.input:
        found = await backend.walk(split.pool, part, ()) if isinstance(part, str) and part.startswith(LINK) else None
        if found and found.is_whole:
            parts += [key for _, link in reversed(found.rows) for key in unpack(link.data).decode().split()]
        else:
            parts.append(part)
    while groups := await _read(backend, _places(split.pool, parts, GROUP)):
        lists = {key: data.decode().split() for (_, key), data in groups.items()}
        parts = [key for part in parts for key in (lists.get(part, [part]) if isinstance(part, str) else [part])]
    return parts


def _places(pool: str, parts: Parts, kind: str) -> set[tuple[str, str]]:
    return {(pool, part) for part in parts if isinstance(part, str) and part.startswith(kind)}


async def _read(backend: Backend, keys: Iterable[tuple[str, str]]) -> dict[tuple[str, str], bytes]:
    """The documents at those of these keys that are there."""
    documents = {}
    for some in batched(keys, _BLOBS_AT_ONCE):
        for key, row in zip(some, await backend.read(some), strict=True):
            if row:
                documents[key] = await inflate(row.data, None)
    return documents
