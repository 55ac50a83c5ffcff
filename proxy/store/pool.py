"""A team's pool, which keeps once what its rows have in common: instructions, tools, media and replayed items.

Each is a *blob*, named by a digest of the tenant and its bytes, so that tenants share nothing. A *link* lists the
blobs that a replay adds to the link before it, so a replay of any length is one key. A long list is first cut into
*groups*, which are shared in their turn. Each row that uses the pool has a *holder* there. The store counts what uses
each of these, and removes it with the last holder that leads to it.
"""

import asyncio
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise

from blake3 import blake3
from msgspec import Struct

from proxy.store.backend import ANY, Guard, Release, Share, Step, Write
from proxy.store.cutting import groups, media_spans, replay_cuts
from proxy.store.records import BLOB, GROUP, LINK, THREAD_FROM, Parts, pack_blobs, pack_plain
from proxy.wire.caller import tenant_digest

POOLED = "pool"
"""Among the `uses` of a conversation's row, it says that the row's holder is still needed."""
_SPLIT_FROM = 4096
_MOST_LISTED = 16
_MOST_KNOWN = 16384


@lru_cache(1024)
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


class Deposit:
    """What one row puts into the pool. Without `known` it trusts nothing, and sends all that the row uses."""

    def __init__(self, team: str, tenant: str, known: set[str] | None = None) -> None:
        """`known` has the keys that this worker has stored lately. The write only checks that those are still there."""
        self._team = team
        self._tenant = tenant.encode()
        self._known = known
        self._blobs: dict[str, memoryview] = {}
        self._lists: dict[str, Share] = {}
        self._trusted: set[str] = set()
        self._held: list[str] = []

    @property
    def pool(self) -> str:
        """The pool's partition, or nothing if the row does not use it."""
        return pool_of(self._team) if self._held else ""

    @property
    def trusts(self) -> bool:
        """Whether its step fails if something that was in the pool has gone since."""
        return bool(self._trusted)

    def _digest(self, data: bytes | memoryview) -> str:
        """No user may be able to forge one. BLAKE3 is ten times as fast as SHA-256 where the CPU does not do that."""
        return blake3(self._tenant).update(data).hexdigest(16)

    def _blob(self, data: memoryview) -> str:
        self._blobs[key := BLOB + self._digest(data)] = data
        return key

    def add_text(self, text: memoryview) -> str:
        """Adds a whole field, and returns its key."""
        self._held.append(key := self._blob(text))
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
        is_large = len(items) - start >= THREAD_FROM
        keys, end = await asyncio.to_thread(self._cut, items, start) if is_large else self._cut(items, start)
        while len(keys) > _MOST_LISTED:
            keys = [self._list(GROUP, group) for group in groups(keys)]
        if keys:
            link = self._list(LINK, keys, link)
        prefix.link, prefix.length = link, end
        self._held += [link] if link else []
        return [link, items[end:]] if link else [items]

    def _list(self, kind: str, keys: Sequence[str], parent: str = "") -> str:
        listed = " ".join(keys)
        uses = f"{parent} {listed}"
        key = kind + self._digest(uses.encode())
        self._lists[key] = Share(key, parent, uses, pack_plain(listed.encode()))
        return key

    def _cut(self, items: bytes, start: int) -> tuple[list[str], int]:
        cuts, view = [start, *replay_cuts(items, start)], memoryview(items)
        return [self._blob(view[start:end]) for start, end in pairwise(cuts)], cuts[-1]

    async def steps(self, row_key: str) -> Sequence[Step]:
        """What has to be made before the row is written. Making it again, or for another try at the row, is safe."""
        if not self._held:
            return ()
        needed, new = list(self._held), dict[str, memoryview]()
        lists: set[str] = set()
        while needed:  # From the holder down, so that what is known stands for all that is under it.
            key = needed.pop()
            if key in (self._known or ()) or not (key in self._blobs or key in self._lists):
                self._trusted.add(key)
            elif key in self._blobs:
                new[key] = self._blobs[key]
            elif key not in lists:
                lists.add(key)
                needed += self._lists[key].uses.split()
        packed = await pack_blobs(list(new.values())) if new else []
        writes: list[Write] = [Share(key, data=data) for key, data in zip(new, packed, strict=True)]
        writes += [write for key, write in self._lists.items() if key in lists]
        writes.append(Share(_holder(row_key), uses=" ".join(self._held)))
        return [Step(self.pool, writes, [Guard(key, ANY) for key in self._trusted])]

    def remember(self, known: set[str]) -> None:
        """Notes that it has been made. To forget all now and then costs each text one more sending."""
        if len(known) > _MOST_KNOWN:
            known.clear()
        known.update(self._blobs, self._lists)
