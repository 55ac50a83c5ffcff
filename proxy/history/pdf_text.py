"""Run as a program: a PDF on standard input, and its text or the reason that there is none on standard output.

A process of its own, because a hostile or merely awkward PDF can take any amount of time and memory.
"""

import io
import logging
import sys
from contextlib import suppress

MAX_PAGES = 1000
MAX_MEMORY = 384 * 1024**2
MAX_TEXT = 32 * 1024**2


class _Refused(Exception):
    pass


def extract(document: bytes) -> str:
    from pypdf import PdfReader

    reader = PdfReader(io.BytesIO(document))
    if reader.is_encrypted and not reader.decrypt(""):
        raise _Refused("it is protected by a password")
    if len(reader.pages) > MAX_PAGES:
        raise _Refused(f"it has more than {MAX_PAGES} pages")
    return "\n\n".join(text for page in reader.pages if (text := page.extract_text().strip()))


def main() -> int:
    logging.disable()
    with suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    try:
        text, code = extract(sys.stdin.buffer.read()), 0
    except _Refused as refusal:
        text, code = str(refusal), 1
    except MemoryError:
        text, code = f"reading it takes more than {MAX_MEMORY // 1024**2} MiB of memory", 1
    except Exception:
        text, code = "it is a damaged PDF", 1
    sys.stdout.buffer.write(text[: MAX_TEXT + 1].encode(errors="replace")[: MAX_TEXT + 1])
    return code


if __name__ == "__main__":
    sys.exit(main())
