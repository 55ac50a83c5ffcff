"""Extracts the text of files that are sent inline."""

import asyncio
import base64
import sys
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress
from hashlib import sha256
from urllib.parse import unquote_to_bytes

from proxy.bounds.cache import Cache, CacheSection
from proxy.bounds.footprint import parsed_size
from proxy.bounds.holding import Holding
from proxy.bounds.keyed_lock import KeyedLock
from proxy.bounds.memory import reserve, verify_key
from proxy.history import pdf_text
from proxy.settings import MIB
from proxy.wire.errors import invalid, quoted
from proxy.wire.items import FilePart

MAX_FILE = pdf_text.MAX_TEXT
PDF_PROCESSES = 2
PDF_SECONDS = 60
_DECODING_COPIES = 3
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_ESCAPES_AT_ONCE = 64 * 1024


class _Unreadable(Exception):
    pass


class DocumentReader:
    """Reads text files and PDFs. A PDF is read in a process of its own, and its text is cached."""

    def __init__(self, cache: Cache) -> None:
        self._processes = asyncio.Semaphore(PDF_PROCESSES)
        self._turn_of = KeyedLock()
        """A tenant has one process at a time, so its PDFs cannot keep all the others' waiting."""
        self._extracted: CacheSection[tuple[str, bytes], bytes] = cache.section()

    async def text_of(self, tenant: str, part: FilePart, place: str, held: Holding | None = None) -> str:
        """A file's text. What that takes in a prompt is reserved in `held`, or else until the request ends."""
        keep = held.grow if held else reserve
        try:
            with Holding() as decoding:
                encoded = _inline_data(part)
                await decoding.grow(_DECODING_COPIES * len(encoded))
                data = await asyncio.to_thread(_decoded, encoded)
                await decoding.resize(len(data))
                if len(data) > MAX_FILE:
                    raise _Unreadable(f"it is larger than {MAX_FILE // MIB} MiB")
                if data[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-"):
                    key = (tenant, sha256(data).digest())
                    if (text := self._extracted.get(key)) is None:
                        await verify_key()
                        async with self._turn_of[tenant]:
                            text = self._extracted.get(key) or await self._pdf_text(data)
                        self._extracted.put(key, text, len(text))
                    await keep(parsed_size(text) + len(text))
                    return text.decode()
                await keep(parsed_size(data) + len(data))
                return _plain_text(data)
        except _Unreadable as reason:
            name = quoted(part.filename or part.file_id or part.file_url or "file")
            raise invalid(place, f"The file {name} cannot be read: {reason}.", "invalid_file") from None

    async def _pdf_text(self, data: bytes) -> bytes:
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
        return output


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
        return _unquoted(body)
    try:
        letters = body.encode("ascii").translate(_URL_SAFE, b" \t\r\n\f\v").rstrip(b"=")
        del body
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError:
        raise _Unreadable("its 'file_data' is neither base64 nor a data URL") from None


def _unquoted(text: str) -> bytes:
    """Undoes percent-encoding a slice at a time, because `unquote_to_bytes` makes an object for each escape."""
    slices, start = [], 0
    while start < len(text):
        end = text.find("%", start + _ESCAPES_AT_ONCE)
        end = len(text) if end < 0 else end
        slices.append(unquote_to_bytes(text[start:end]))
        start = end
    return b"".join(slices)


def _plain_text(data: bytes) -> str:
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return data.decode("utf-8-sig")
    raise _Unreadable("it is neither UTF-8 text nor a PDF")
