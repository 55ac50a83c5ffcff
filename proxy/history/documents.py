"""Extracts the text of files that are sent inline."""

import asyncio
import base64
import sys
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress
from hashlib import sha256
from urllib.parse import unquote_to_bytes

from proxy.bounds.cache import Cache, CacheSection
from proxy.history import pdf_text
from proxy.settings import MIB
from proxy.wire.errors import invalid, quoted
from proxy.wire.items import FilePart

MAX_FILE = 32 * MIB
PDF_SECONDS = 60


class _Unreadable(Exception):
    pass


class DocumentReader:
    """Reads text files and PDFs. A PDF is read in a process of its own, and its text is cached."""

    def __init__(self, cache: Cache) -> None:
        self._processes = asyncio.Semaphore(2)
        self._extracted: CacheSection[tuple[str, bytes], str] = cache.section()

    async def text_of(self, tenant: str, part: FilePart, place: str) -> str:
        try:
            data = await asyncio.to_thread(_decoded, _inline_data(part))
            if len(data) > MAX_FILE:
                raise _Unreadable(f"it is larger than {MAX_FILE // MIB} MiB")
            if not data[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-"):
                return _plain_text(data)
            key = (tenant, sha256(data).digest())
            if (text := self._extracted.get(key)) is None:
                text = await self._pdf_text(data)
                self._extracted.put(key, text, sys.getsizeof(text))
            return text
        except _Unreadable as reason:
            name = quoted(part.filename or part.file_id or part.file_url or "file")
            raise invalid(place, f"The file {name} cannot be read: {reason}.", "invalid_file") from None

    async def _pdf_text(self, data: bytes) -> str:
        async with self._processes:
            command = (sys.executable, "-P", pdf_text.__file__)
            process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
            try:
                output, _ = await asyncio.wait_for(process.communicate(data), PDF_SECONDS)
            except TimeoutError:
                raise _Unreadable(f"reading it took more than {PDF_SECONDS} seconds") from None
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
        if process.returncode:
            raise _Unreadable(output.decode() or "it is a damaged PDF")
        if not output:
            raise _Unreadable("it has no text, so it may be a scan; send its pages as images")
        if len(output) > MAX_FILE:
            raise _Unreadable(f"its text is larger than {MAX_FILE // MIB} MiB")
        return output.decode()


def _inline_data(part: FilePart) -> str:
    if part.file_data or (part.file_data == "" and not (part.file_id or part.file_url)):
        return part.file_data
    if part.file_url and part.file_url.startswith("data:"):
        return part.file_url
    raise _Unreadable("this gateway has no file store and fetches no URLs; send it inline, as 'file_data'")


def _decoded(file_data: str) -> bytes:
    """The bytes of a data URL, or of bare base64."""
    header, _, body = file_data.partition(",") if file_data.startswith("data:") else (";base64", "", file_data)
    if not header.lower().endswith(";base64"):
        return unquote_to_bytes(body)
    try:
        letters = "".join(body.split()).rstrip("=").replace("-", "+").replace("_", "/")
        return base64.b64decode(letters + "=" * (-len(letters) % 4), validate=True)
    except ValueError:
        raise _Unreadable("its 'file_data' is neither base64 nor a data URL") from None


def _plain_text(data: bytes) -> str:
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return data.decode("utf-8-sig")
    raise _Unreadable("it is neither UTF-8 text nor a PDF")
