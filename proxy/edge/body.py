"""Reads a request's body within the limits on its size and on how slowly it may come."""

import asyncio
import gzip
import io
import time
import zlib

import zstandard
from starlette.types import Receive

from proxy.deadline import Deadline
from proxy.edge.auth import HeaderMap
from proxy.settings import Settings
from proxy.wire.errors import ApiError, Cancelled, invalid, quoted

SLOWEST_BYTES_PER_SECOND = 4096


def too_large(limit: int) -> ApiError:
    return ApiError(413, "request_too_large", f"The request is larger than this gateway's limit of {limit} bytes.")


async def read_body(receive: Receive, headers: HeaderMap, settings: Settings) -> bytes:
    limit, length = settings.max_body, headers.get(b"content-length", b"")
    if length.isdigit() and int(length) > limit:
        raise too_large(limit)
    pieces, size, started = [], 0, time.monotonic()
    try:
        with Deadline(settings.client_timeout) as deadline:
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise Cancelled
                pieces.append(message.get("body", b""))
                if (size := size + len(pieces[-1])) > limit:
                    raise too_large(limit)
                if not message.get("more_body"):
                    break
                behind = time.monotonic() - started - size / SLOWEST_BYTES_PER_SECOND
                deadline.restart(settings.client_timeout - max(behind, 0))
    except TimeoutError:
        error = ApiError(408, "request_timeout", "The request's body came too slowly.")
        error.headers["connection"] = "close"
        raise error from None
    coding = headers.get(b"content-encoding", b"").strip().lower().decode("latin-1")
    if coding in ("", "identity"):
        return b"".join(pieces)
    body = await asyncio.to_thread(_decompressed, b"".join(pieces), coding, limit + 1)
    if len(body) > limit:
        raise too_large(limit)
    return body


def _decompressed(data: bytes, coding: str, most: int) -> bytes:
    try:
        match coding:
            case "gzip" | "x-gzip":
                return gzip.GzipFile(fileobj=io.BytesIO(data)).read(most)
            case "zstd":
                return zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read(most)
            case "deflate":
                return zlib.decompressobj().decompress(data, most)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        raise invalid(None, f"The body is not the {coding} that Content-Encoding says it is.") from None
    raise ApiError(415, "unsupported_encoding", f"Content-Encoding {quoted(coding)} is not gzip, zstd or deflate.")
