"""How values are stored: a byte of format version, a byte that says how the rest is packed, and then JSON."""

import asyncio
import math
from itertools import pairwise

import msgspec
import zstandard
from msgspec import Raw, Struct

from proxy.bounds.holding import Holding
from proxy.store.backend import now_ms
from proxy.wire.codec import Json, encode
from proxy.wire.errors import ApiError

FORMAT_VERSION = 2
"""The newest that this release reads. A record has the oldest that reads it rightly, so that replicas can be mixed."""
_PLAIN, _ZSTD = b"\x01\x00", b"\x01\x01"
_WITH_PIECES = b"\x02"
_ANY_PLAIN, _ANY_ZSTD = (
    tuple(bytes([version, packing]) for version in range(1, FORMAT_VERSION + 1)) for packing in (0, 1)
)
_COMPRESS_FROM = 4096
_BLOCK = 64 * 1024
_THREAD_FROM = 1024 * 1024
_LONGEST_HEADER = 18
NO_ITEMS = Raw(b"[]")


class ItemsRecord(Struct):
    """The part of a record that history is made from. In a conversation, null stands where an item was deleted."""

    input: Raw = NO_ITEMS
    output: Raw = NO_ITEMS
    tokens: int = 0
    """How much of the model's context the turn ended with."""
    first: int = 0
    """In a piece of a conversation's row, the position of the first item."""

    @property
    def size(self) -> int:
        """The bytes that count towards the limit on a history."""
        return len(self.input) + len(self.output)


class TurnRecord(ItemsRecord):
    """A stored turn: its items, and its Response."""

    response: Json = {}
    """Without its output, and without the fields in `shared`."""
    shared: dict[str, str] = {}
    """For each large field of the response, the key of the row that holds it."""


class CompressedPrefix(Struct):
    """The compressed blocks of the first `length` bytes, which a replay shares with the replay before it.

    Each block is a zstd frame of its own, so the next record can reuse it and compress only what it adds.
    """

    length: int = 0
    blocks: list[bytes] = []

    def continued(self, shared: int, length: int) -> "CompressedPrefix":
        """The prefix for a record of `length` bytes whose first `shared` bytes are the same as this one's."""
        return CompressedPrefix(length, self.blocks[: shared // _BLOCK])


async def pack(document: bytes, compressed_prefix: CompressedPrefix | None = None) -> bytes:
    """A JSON document as it is stored, compressed if it is large. New blocks are added to `compressed_prefix`."""
    if len(document) < _COMPRESS_FROM:
        return _PLAIN + document
    compressed_prefix = compressed_prefix or CompressedPrefix()
    known = compressed_prefix.blocks
    cuts = [*range(len(known) * _BLOCK, compressed_prefix.length + 1, _BLOCK), len(document)]
    parts = [memoryview(document)[start:end] for start, end in pairwise(cuts)]
    if len(document) - cuts[0] < _THREAD_FROM:
        *blocks, rest = _compressed(parts)
    else:
        *blocks, rest = await asyncio.to_thread(_compressed, parts)
    compressed_prefix.blocks = known + blocks
    return b"".join([_ZSTD, *known, *blocks, rest])


def _compressed(parts: list[memoryview]) -> list[bytes]:
    return list(map(zstandard.ZstdCompressor(1).compress, parts))


async def pack_value(value: object) -> bytes:
    data = await pack(encode(value))
    # A release that knows no pieces would take the first item of one for the first of its row.
    return _WITH_PIECES + data[1:] if isinstance(value, ItemsRecord) and value.first else data


def unpack(data: bytes) -> bytes:
    """The JSON document in a stored value."""
    if data.startswith(_ANY_PLAIN):
        return data[2:]
    if data.startswith(_ANY_ZSTD):
        return zstandard.ZstdDecompressor().decompressobj(read_across_frames=True).decompress(memoryview(data)[2:])
    raise ApiError(500, "unknown_record_format", "A newer release of the gateway stored this. Upgrade this replica.")


def unpack_value[T](data: bytes, kind: type[T]) -> T:
    return msgspec.json.decode(unpack(data), type=kind)


def inflated_size(data: bytes) -> int:
    """The length of the document in a stored value, which the headers of its frames give."""
    if not data.startswith(_ANY_ZSTD):
        return len(data)
    size, at = 0, len(_ZSTD)
    while at < len(data):
        header = data[at : at + _LONGEST_HEADER]
        size += zstandard.frame_content_size(header)
        at += zstandard.frame_header_size(header)
        is_last = False
        while not is_last and at < len(data):  # A block's header is three bytes: RFC 8878, section 3.1.1.2.
            block = int.from_bytes(data[at : at + 3], "little")
            is_last, is_one_byte = bool(block & 1), block >> 1 & 3 == 1
            at += 3 + (1 if is_one_byte else block >> 3)
    return size


async def inflate(data: bytes, held: Holding) -> bytes:
    """The JSON document in a stored value. `held` grows by its length first."""
    await held.grow(size := inflated_size(data))
    if size < _THREAD_FROM or not data.startswith(_ANY_ZSTD):
        return unpack(data)
    return await asyncio.to_thread(_inflated, data, size)


def _inflated(data: bytes, size: int) -> bytes:
    with zstandard.ZstdDecompressor().stream_reader(memoryview(data)[2:], read_across_frames=True) as reader:
        return reader.read(size)


async def inflate_value[T](data: bytes, kind: type[T], held: Holding) -> T:
    return msgspec.json.decode(await inflate(data, held), type=kind)


def expiry(retention: float) -> int:
    """The time, in milliseconds, at which something stored now expires.

    It is rounded up to a tenth of the retention, so that renewing a chain stops at the first ancestor already renewed.
    """
    step = retention * 100
    return int(math.ceil((now_ms() + retention * 1000) / step) * step)
