"""Caches translated replays. A stateless agent's request is mostly its previous one, with a few items added."""

import re
import secrets
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from msgspec import Raw

from proxy.bounds.cache import Cache, CacheSection
from proxy.bounds.footprint import LARGE
from proxy.store.pool import PooledPrefix
from proxy.translation.transcript import Transcript
from proxy.wire.codec import split_object
from proxy.wire.errors import ApiError

STRIDE = 4096
"""An input's key is a sample of the bytes before the last multiple of this in it, so no shorter input is cached."""
_STRIDES_BACK = 1024
_SAMPLE = 256
_INPUT = re.compile(rb'"input": ?\[')
_STAND_IN = b'["%b"' % secrets.token_hex().encode()
"""It takes the place of known items while the rest of a body is parsed. No caller can know it."""

type Key = tuple[str, int, bytes]


class Replay(NamedTuple):
    """The `input` of an earlier request, with its number of items and what it translated to."""

    sent: memoryview
    """The array, up to the end of its last item."""
    length: int
    transcript: Transcript
    pooled_prefix: PooledPrefix
    key: Key
    before: Key | None

    def rest_of(self, longer: bytes) -> bytes:
        """An array of the items that `longer` has after these."""
        return b"[" + longer[len(self.sent) :].lstrip(b", \t\r\n")


def _key(tenant: str, sent: bytes, offset: int, start: int = 0) -> Key:
    return tenant, offset, sent[start + offset - _SAMPLE : start + offset]


class ReplayCache:
    """Finds, for a request's `input`, the longest earlier `input` of the same tenant that it starts with."""

    def __init__(self, cache: Cache) -> None:
        self._seen: CacheSection[Key, Replay] = cache.section()

    def longest_prefix(self, tenant: str, sent: bytes, start: int = 0) -> Replay | None:
        """The longest cached replay that `sent` has at `start`. A key finds a candidate, and its bytes are compared."""
        for offset in islice(range((len(sent) - start) // STRIDE * STRIDE, 0, -STRIDE), _STRIDES_BACK):
            key = _key(tenant, sent, offset, start)
            if (seen := self._seen.get(key)) and sent.startswith(seen.sent, start):
                return seen
        return None

    def split_known(self, tenant: str, body: bytes) -> dict[str, Raw] | None:
        """The members of a request's body, found without parsing again the items that its `input` repeats.

        Returns None if it repeats none, or if anything about it is unusual.
        """
        if len(body) < STRIDE or not (found := _INPUT.search(body, 0, LARGE)):
            return None
        start = found.end() - 1
        if not (known := self.longest_prefix(tenant, body, start)) or len(body) - len(known.sent) > LARGE:
            return None
        end = start + len(known.sent)
        with suppress(ApiError):
            members = split_object(body[:start] + _STAND_IN + body[end:])
            before, stand_in, added = bytes(members.get("input", b"")).partition(_STAND_IN)
            if stand_in and not before and body.startswith(added, end):
                return members | {"input": Raw(memoryview(body)[start : end + len(added)])}
        return None

    def keep(
        self,
        tenant: str,
        sent: bytes,
        length: int,
        transcript: Transcript,
        pooled_prefix: PooledPrefix,
        prefix: Replay | None,
    ) -> None:
        """Caches a request's input. The one before it stays too, for a retry or an edit, and older ones go."""
        end = sent.rfind(b"}") + 1
        if end < STRIDE:
            return
        key, before = _key(tenant, sent, end // STRIDE * STRIDE), prefix.before if prefix else None
        if prefix and prefix.key != key:
            if before:
                self._seen.pop(before)
            before = prefix.key
        replay = Replay(memoryview(sent)[:end], length, transcript, pooled_prefix, key, before)
        self._put(replay, transcript.folds.copies)
        transcript.folds.on_growth = partial(self._count_copies, key)

    def _count_copies(self, key: Key, copies: int) -> None:
        if replay := self._seen.get(key):
            self._put(replay, copies)

    def _put(self, replay: Replay, copies: int) -> None:
        size = len(replay.sent) + replay.transcript.footprint + copies * replay.transcript.copy_size
        self._seen.put(replay.key, replay, size)
