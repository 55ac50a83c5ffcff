"""How values are stored: a byte of format version, a byte that says how the rest is packed, and then the document."""

import asyncio
import math
import threading
from collections.abc import Iterable
from typing import Any

import msgspec
import zstandard
from msgspec import Raw, Struct
from msgspec.structs import replace

from proxy.bounds.holding import Holding
from proxy.store.backend import now_ms
from proxy.wire.codec import Json, encode
from proxy.wire.errors import ApiError

FORMAT_VERSION = 3
"""The newest that this release reads. A record has the oldest that reads it rightly, so that replicas can be mixed."""
_PLAIN, _ZSTD = b"\x01\x00", b"\x01\x01"
_WITH_PIECES, _WITH_POOL = b"\x02", b"\x03"
_POOLED_PLAIN = b"\x03\x00"
_ANY_SPLIT = (b"\x03\x02", b"\x03\x03")
"""How a `SplitRecord` starts, plain and compressed. It is joined with its blobs when it is read."""
_INPUT = b'{"input":'
BLOB, GROUP, LINK = "t", "g", "n"
"""The first letters of the keys in a pool."""
_ANY_PLAIN, _ANY_ZSTD = (
    (*(bytes([version, packing]) for version in range(1, FORMAT_VERSION + 1)), _ANY_SPLIT[packing])
    for packing in (0, 1)
)
_COMPRESS_FROM = 4096
_COMPRESS_BLOBS_FROM = 512
THREAD_FROM = 1024 * 1024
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
    pool: str = ""
    """The partition of those rows. Before format 3 it is the record's own."""


type Parts = list[bytes | str]
"""An array of items, in order: bytes as they are, and the keys of the blobs and links that stand for others."""


class SplitRecord(Struct, array_like=True):
    """A record whose input is partly in a pool. It is stored as MessagePack."""

    pool: str
    input: list[Any]
    """`Parts`, which msgspec decodes but cannot check."""
    size: int
    """The length of the whole input."""
    document: bytes
    """The record with an empty input."""

    def joined(self, input_parts: Iterable[bytes]) -> bytes:
        """The record as it would be stored with this input in it."""
        return b"".join([_POOLED_PLAIN, _INPUT, *input_parts, memoryview(self.document)[len(_INPUT) + len(NO_ITEMS) :]])


class _Compressors(threading.local):
    """A compressor for each thread. To make one takes half as long as to compress a small record."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(1).compress


_compressors = _Compressors()


def pack_plain(document: bytes) -> bytes:
    return _PLAIN + document


async def pack(document: bytes, compress_from: int = _COMPRESS_FROM) -> bytes:
    """A document as it is stored, compressed if it is large."""
    if len(document) < compress_from:
        return _PLAIN + document
    return (await pack_blobs([memoryview(document)]))[0]


async def pack_blobs(blobs: list[memoryview]) -> list[bytes]:
    return _packed(blobs) if sum(map(len, blobs)) < THREAD_FROM else await asyncio.to_thread(_packed, blobs)


def _packed(blobs: list[memoryview]) -> list[bytes]:
    compress = _compressors.compress
    return [_PLAIN + blob if len(blob) < _COMPRESS_BLOBS_FROM else _ZSTD + compress(blob) for blob in blobs]


async def pack_record(record: ItemsRecord, input_parts: Parts, pool: str) -> bytes:
    """A record as it is stored, if its input was split into these parts and it has put something into `pool`."""
    if not pool:
        return await pack_value(record)
    if len(input_parts) == 1:
        return _WITH_POOL + (await pack_value(record))[1:]
    split = SplitRecord(pool, input_parts, len(record.input), encode(replace(record, input=NO_ITEMS)))
    data = await pack(msgspec.msgpack.encode(split), _COMPRESS_FROM // 2)
    return _ANY_SPLIT[data[1]] + data[2:]


def is_split(data: bytes) -> bool:
    return data.startswith(_ANY_SPLIT)


async def open_split(data: bytes, held: Holding) -> SplitRecord:
    """The split record in a stored value. `held` grows by its size."""
    return msgspec.msgpack.decode(await inflate(data, held), type=SplitRecord)


async def pack_value(value: object) -> bytes:
    data = await pack(encode(value))
    # A release that knows no pieces would take the first item of one for the first of its row.
    return _WITH_PIECES + data[1:] if isinstance(value, ItemsRecord) and value.first else data


def unpack(data: bytes) -> bytes:
    """The document in a stored value."""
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


async def inflate(data: bytes, held: Holding | None) -> bytes:
    """The document in a stored value. `held` grows by its length first."""
    size = inflated_size(data)
    if held:
        await held.grow(size)
    if size < THREAD_FROM or not data.startswith(_ANY_ZSTD):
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
