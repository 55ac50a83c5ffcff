"""Reads a request's body within the limits on its size, on its memory and on how slowly it may come."""

import asyncio
import gzip
import io
import time
import zlib
from collections.abc import Awaitable, Callable

import zstandard
from msgspec import Raw
from starlette.types import Receive

from proxy.bounds import footprint
from proxy.bounds.memory import reserve, unreserve
from proxy.deadline import Deadline
from proxy.edge.auth import HeaderMap
from proxy.settings import MIB, Settings
from proxy.wire.codec import split_object
from proxy.wire.errors import ApiError, Cancelled, invalid, quoted

SLOWEST_BYTES_PER_SECOND = 4096
_ZSTD_WINDOW = 8 * MIB
"""The most that RFC 9659 lets an HTTP body use."""

type Read = Callable[[int], bytes]


def too_large(limit: int) -> ApiError:
    return ApiError(413, "request_too_large", f"The request is larger than this gateway's limit of {limit} bytes.")


class BodyReader:
    """Reads one body, and reserves its memory before holding it."""

    __slots__ = ("_check_limits", "_expected", "_settings")

    def __init__(self, settings: Settings, check_limits: Callable[[], Awaitable[None]]) -> None:
        """`check_limits` raises if the caller would be refused anyway. It is called before a large body is read."""
        self._settings = settings
        self._check_limits = check_limits
        self._expected = 0

    async def read(self, receive: Receive, headers: HeaderMap) -> bytes:
        if (length := headers.get(b"content-length", b"")).isdigit():
            await self._expect(int(length))
        body = await self._receive(receive)
        coding = headers.get(b"content-encoding", b"").strip().lower().decode("latin-1")
        if coding in ("", "identity"):
            return body
        try:
            return await self._inflate(body, coding)
        except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
            message = f"The body cannot be read as the {coding} that Content-Encoding names: {error}."
            raise invalid(None, message) from None

    async def _expect(self, size: int) -> None:
        """Brings the reservation up to a body of `size` bytes."""
        if size > self._settings.max_body:
            raise too_large(self._settings.max_body)
        if size > self._expected:
            if size > footprint.LARGE >= self._expected:
                await self._check_limits()
            await reserve(footprint.for_bytes(size) - footprint.for_bytes(self._expected))
            self._expected = size

    async def _receive(self, receive: Receive) -> bytes:
        timeout, body, started = self._settings.client_timeout, io.BytesIO(), time.monotonic()
        try:
            with Deadline(timeout) as deadline:
                while (message := await receive())["type"] != "http.disconnect":
                    piece = message.get("body", b"")
                    if (size := body.tell() + len(piece)) > self._expected:
                        deadline.paused = True
                        await self._expect(size)
                    if not (body.tell() or message.get("more_body")):
                        return bytes(piece)
                    body.write(piece)
                    if not message.get("more_body"):
                        return body.getvalue()
                    behind = time.monotonic() - started - size / SLOWEST_BYTES_PER_SECOND
                    deadline.restart(timeout - max(behind, 0))
        except TimeoutError:
            error = ApiError(408, "request_timeout", "The request's body came too slowly.")
            error.headers["connection"] = "close"
            raise error from None
        raise Cancelled

    async def _inflate(self, data: bytes, coding: str) -> bytes:
        """A large body is measured first, and then inflated again. So it waits for its memory while it holds none."""
        read, step = _inflater(data, coding), footprint.LARGE
        await reserve(step)
        body = await asyncio.to_thread(read, step)
        if (size := len(body)) == step:
            await self._check_limits()
            await reserve(_ZSTD_WINDOW)
            while body and size <= self._settings.max_body:
                size += len(body := await asyncio.to_thread(read, step))
            del read, body
            unreserve(_ZSTD_WINDOW + step)
            await self._expect(size)
            return await asyncio.to_thread(_inflater(data, coding), size)
        await self._expect(size)
        unreserve(step)
        return body


def _inflater(data: bytes, coding: str) -> Read:
    """A function that gives the next so many bytes of the inflated data, or fewer at its end."""
    match coding:
        case "gzip" | "x-gzip":
            return gzip.GzipFile(fileobj=io.BytesIO(data)).read
        case "zstd":
            decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
            return decompressor.stream_reader(data, read_across_frames=True).read
        case "deflate":
            stream, unread = zlib.decompressobj(), iter([data])
            return lambda most: stream.decompress(next(unread, stream.unconsumed_tail), most)
    raise ApiError(415, "unsupported_encoding", f"Content-Encoding {quoted(coding)} is not gzip, zstd or deflate.")


async def split_body(body: bytes, known: dict[str, Raw] | None = None) -> dict[str, Raw]:
    """The members of a JSON body, each still encoded, unless they are `known`. It reserves the memory to parse them."""
    if len(body) > footprint.LARGE:
        await reserve(await footprint.for_parsing(body))
        # Mending lone surrogates takes a step of Python for each, and in a thread others can run between those.
        members = known or await asyncio.to_thread(split_object, body)
    else:
        members = known or split_object(body)
    if size := footprint.for_members(members, len(body)):
        await reserve(size)
    return members
