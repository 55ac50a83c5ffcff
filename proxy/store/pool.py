"""A team's pool, which keeps once what its rows have in common: instructions, tools, media and replayed items.

Each is a *piece*, named by a digest of the tenant and its bytes, so that tenants share nothing. A *link* lists the
pieces that a replay adds to the link before it, so a replay of any length is one key. Each row that uses the pool has a
*holder* there. The store counts what uses each piece and link, and removes it with the last holder that leads to it.
"""

import asyncio
from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import pairwise

from cachetools import LRUCache
from msgspec import Struct

from proxy.store.backend import ANY, Guard, Release, Share, Step, Write
from proxy.store.cutting import media_spans, replay_cuts
from proxy.store.records import LINK, PIECE, THREAD_FROM, Parts, pack_pieces, pack_plain
from proxy.wire.caller import tenant_digest

POOLED = "pool"
"""Among the `uses` of a conversation's row, it says that the row's holder is still needed."""
_SPLIT_FROM = 4096
_MOST_KNOWN = 8192


def pool_of(team: str) -> str:
    """The partition of a team's pool."""
    return f"pool{tenant_digest('pool', team)}"


def _holder(row_key: str) -> str:
    return f"h{row_key}"


def releasing(team: str, row_keys: Iterable[str]) -> Step:
    """The step that erases what only these rows used."""
    return Step(pool_of(team), [Release(_holder(key)) for key in row_keys])


class PooledPrefix(Struct):
    """The link that stands for the first `length` bytes of a replay. The next replay goes on from there."""

    link: str = ""
    length: int = 0


class KnownPieces(LRUCache[str, None]):
    """The pieces that this worker has stored lately. A write only checks that those are still there."""

    def __init__(self) -> None:
        super().__init__(_MOST_KNOWN)


class Deposit:
    """What one row puts into the pool. With no `known` pieces it assumes nothing, and sends all that the row uses."""

    def __init__(self, team: str, tenant: str, known: KnownPieces | None = None) -> None:
        self._team = team
        self._salt = tenant.encode()
        self._known = known
        self._pieces: dict[str, memoryview] = {}
        self._links: list[Write] = []
        self._assumed: list[str] = []
        self._held: list[str] = []

    @property
    def pool(self) -> str:
        """The pool's partition, or nothing if the row does not use it."""
        return pool_of(self._team) if self._held else ""

    @property
    def assumes(self) -> bool:
        """Whether its step fails if something that was in the pool has gone since."""
        return bool(self._assumed)

    def _piece(self, data: memoryview) -> str:
        digest = sha256(self._salt)
        digest.update(data)
        self._pieces[key := PIECE + digest.hexdigest()[:32]] = data
        return key

    def add_text(self, text: memoryview) -> str:
        """Adds a whole field, and returns its key."""
        self._held.append(key := self._piece(text))
        return key

    async def add_items(self, items: bytes) -> Parts:
        """Adds the media of an array of items, and returns the array with keys in their place."""
        if len(items) < _SPLIT_FROM:
            return [items]
        return self._media(items) if len(items) < THREAD_FROM else await asyncio.to_thread(self._media, items)

    def _media(self, items: bytes) -> Parts:
        parts: Parts = []
        at = 0
        for start, end in media_spans(items):
            parts += [items[at:start], self.add_text(memoryview(items)[start:end])]
            at = end
        return [*parts, items[at:]]

    async def add_replay(self, items: bytes, prefix: PooledPrefix) -> Parts:
        """Adds an array of items that a later request may repeat. `prefix` is moved on to what has been added."""
        if len(items) < _SPLIT_FROM:
            return [items]
        link, start = (prefix.link, prefix.length) if self._known is not None else ("", 0)
        self._assumed += [link] if link else []
        is_large = len(items) - start >= THREAD_FROM
        keys, end = await asyncio.to_thread(self._cut, items, start) if is_large else self._cut(items, start)
        if keys:
            listed = " ".join(keys)
            uses = f"{link} {listed}"
            key = LINK + sha256(uses.encode()).hexdigest()[:32]
            self._links.append(Share(key, link, uses, pack_plain(listed.encode())))
            link = key
        prefix.link, prefix.length = link, end
        self._held += [link] if link else []
        return [link, items[end:]] if link else [items]

    def _cut(self, items: bytes, start: int) -> tuple[list[str], int]:
        cuts, view = [start, *replay_cuts(items, start)], memoryview(items)
        return [self._piece(view[start:end]) for start, end in pairwise(cuts)], cuts[-1]

    async def steps(self, row_key: str) -> Sequence[Step]:
        """What has to be made before the row is written. Making it again, or for another try at the row, is safe."""
        if not self._held:
            return ()
        known = self._known or ()
        self._assumed += [key for key in self._pieces if key in known]
        new = {key: data for key, data in self._pieces.items() if key not in known}
        packed = await pack_pieces(list(new.values())) if new else []
        writes: list[Write] = [Share(key, data=data) for key, data in zip(new, packed, strict=True)]
        writes += [*self._links, Share(_holder(row_key), uses=" ".join(self._held))]
        return [Step(self.pool, writes, [Guard(key, ANY) for key in self._assumed])]

    def remember(self, known: KnownPieces) -> None:
        """Notes that its pieces have been stored."""
        for key in self._pieces:
            known[key] = None
