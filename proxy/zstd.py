"""Zstandard, from the standard library where it has it."""

import io
import sys

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError, ZstdFile, compress
else:
    from backports.zstd import ZstdError, ZstdFile, compress

__all__ = ["ZstdError", "compress", "decompress"]


def decompress(frames: bytes | memoryview, most: int = -1) -> bytes:
    """The content of one or more frames, up to `most` bytes.

    It is read as a file, since the library's own `decompress` copies the rest of its input after every frame.
    """
    return ZstdFile(io.BytesIO(frames)).read(most)
