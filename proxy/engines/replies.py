"""Reads an httpx response straight from its transport. httpx's own iterators add a layer of work to every token."""

from collections.abc import AsyncIterator
from typing import cast

import httpx
from msgspec import Struct

from proxy.bounds.memory import reserve
from proxy.deadline import Deadline
from proxy.engines.errors import broken_reply, connection_lost, timed_out
from proxy.settings import MIB, Settings
from proxy.wire.chat import MalformedReply

MAX_REPLY = 256 * MIB
_SMALL_REPLY = 64 * 1024
_REPLY_COPIES = 3


def content_type(response: httpx.Response) -> bytes:
    for name, value in response.headers.raw:
        if name.lower() == b"content-type":
            return value.lower()
    return b""


def stream_of(response: httpx.Response) -> AsyncIterator[bytes]:
    return aiter(cast(httpx.AsyncByteStream, response.stream))


async def close(response: httpx.Response) -> None:
    await cast(httpx.AsyncByteStream, response.stream).aclose()


async def read_reply(response: httpx.Response) -> bytes:
    """Reads a whole body, within `MAX_REPLY`, and closes the response."""
    pieces, size, reserved = [], 0, _SMALL_REPLY
    try:
        async for piece in stream_of(response):
            pieces.append(piece)
            size += len(piece)
            if size > MAX_REPLY:
                raise broken_reply(f"it is larger than {MAX_REPLY} bytes")
            if size > reserved:
                await reserve(_REPLY_COPIES * (size - reserved))
                reserved = size
    except httpx.TransportError as error:
        raise connection_lost() from error
    finally:
        await close(response)
    return b"".join(pieces)


def answer_deadline(settings: Settings, *, streamed: bool) -> Deadline:
    return Deadline(settings.first_token_timeout if streamed else settings.answer_timeout)


class AsEngineErrors(Struct):
    """A context manager that turns any failure of an exchange with an engine into an EngineError."""

    deadline: Deadline

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        if isinstance(failure, TimeoutError):
            raise timed_out(self.deadline.seconds) from failure
        if isinstance(failure, httpx.TransportError):
            raise connection_lost() from failure
        if isinstance(failure, MalformedReply):
            raise broken_reply(str(failure)) from failure
