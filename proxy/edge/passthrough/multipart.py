"""Reads a multipart form into its parts, and writes parts as a form."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from secrets import token_hex

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from proxy.wire.errors import ApiError, invalid

MAX_PARTS = 256
MAX_PART_HEADERS = 8
MAX_PART_HEADER = 4096
_SLICE = 64 * 1024
"""Bytes read between two chances for other requests to run."""


@dataclass(slots=True)
class Part:
    """One field or file of a form."""

    name: bytes = b""
    filename: bytes | None = None
    headers: list[bytes] = field(default_factory=list)
    """Its header lines, but for Content-Disposition."""
    content: list[bytes | memoryview] = field(default_factory=list)


async def read_form(body: bytes, content_type: bytes) -> list[Part]:
    """The parts of a form, whose content is views of `body`. Raises a 400 unless the form is whole."""
    if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
        raise _unreadable("its Content-Type names no boundary")
    try:
        reader = _FormReader(body, boundary)
        for offset in range(0, len(body), _SLICE):
            reader.read_slice(offset)
            await asyncio.sleep(0)
    except FormParserError as error:
        raise _unreadable(str(error)) from None
    if body and not reader.ended:
        raise _unreadable("it has no closing boundary")
    return reader.parts


def write_form(parts: Iterable[Part]) -> tuple[bytes, bytes]:
    """A body and its content type. Every parser reads it alike: the boundary is new, and the names are plain."""
    boundary = token_hex(16).encode()
    pieces: list[bytes | memoryview] = []
    for part in parts:
        disposition = b"Content-Disposition: form-data; name=" + _quoted(part.name)
        if part.filename is not None:
            disposition += b"; filename=" + _quoted(part.filename)
        pieces += [b"\r\n".join([b"--" + boundary, disposition, *part.headers, b"", b""]), *part.content, b"\r\n"]
    return b"".join([*pieces, b"--%b--\r\n" % boundary]), b"multipart/form-data; boundary=" + boundary


def _quoted(name: bytes) -> bytes:
    return b'"%b"' % name.replace(b'"', b"%22").replace(b";", b"%3B").replace(b"\\", b"%5C")


def _unreadable(reason: str) -> ApiError:
    return invalid(None, f"The multipart form cannot be read: {reason}.", "invalid_form")


class _FormReader:
    """Gathers the parser's callbacks into parts."""

    def __init__(self, body: bytes, boundary: bytes) -> None:
        self.parts: list[Part] = []
        self.ended = False
        self._body = memoryview(body)
        self._offset, self._slice = 0, b""
        self._header, self._value = bytearray(), bytearray()
        self._parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._begin_part,
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_part_data": self._add_content,
                "on_end": self._end,
            },
            max_header_count=MAX_PART_HEADERS,
            max_header_size=MAX_PART_HEADER,
        )

    def read_slice(self, offset: int) -> None:
        self._offset, self._slice = offset, bytes(self._body[offset : offset + _SLICE])
        self._parser.write(self._slice)

    def _begin_part(self) -> None:
        if len(self.parts) == MAX_PARTS:
            raise _unreadable(f"it has more than {MAX_PARTS} parts")
        self.parts.append(Part())

    def _end_header(self) -> None:
        part, header, value = self.parts[-1], bytes(self._header), bytes(self._value)
        self._header, self._value = bytearray(), bytearray()
        if b"\n" in value:
            raise _unreadable("a header of one of its parts holds a line feed")
        if header.lower() == b"content-disposition":
            options = parse_options_header(value)[1]
            part.name, part.filename = options.get(b"name", b""), options.get(b"filename")
        else:
            part.headers.append(b"%b: %b" % (header, value))

    def _add_content(self, data: bytes, start: int, end: int) -> None:
        # What looked like the start of a boundary and was not comes from a buffer of the parser's own.
        source = self._body[self._offset :] if data is self._slice else data
        self.parts[-1].content.append(source[start:end])

    def _end(self) -> None:
        self.ended = True
