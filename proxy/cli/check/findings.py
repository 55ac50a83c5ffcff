"""What `check` finds, and the table that it prints."""

import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

type Verdict = Literal["ok", "skip", "warn", "FAIL"]
"""`FAIL` breaks requests or loses history. `warn` is advice."""

_COLOURS: dict[Verdict, int] = {"ok": 32, "skip": 2, "warn": 33, "FAIL": 31}
_INDENT = " " * 24
_WIDEST = 120


class Finding(NamedTuple):
    """The result of one check: what was seen, and how to fix it if it is wrong."""

    verdict: Verdict
    topic: str
    seen: str
    fix: str = ""


class Section(NamedTuple):
    """The findings about one thing, such as the store or an engine."""

    title: str
    findings: list[Finding]


def table(section: Section, secrets: Sequence[str]) -> Iterator[str]:
    width = min(max(shutil.get_terminal_size((_WIDEST, 0)).columns, 60), _WIDEST) - len(_INDENT)

    def wrapped(text: str) -> str:
        lines = textwrap.wrap(_safe(text, secrets), width, break_long_words=False, break_on_hyphens=False)
        return f"\n{_INDENT}".join(lines)

    yield _safe(section.title, secrets)
    for verdict, topic, seen, fix in section.findings:
        mark = f"\x1b[{_COLOURS[verdict]}m{verdict:4}\x1b[0m" if sys.stdout.isatty() else f"{verdict:4}"
        yield f"  {mark}  {topic:16}{wrapped(seen)}"
        if fix:
            yield _INDENT + wrapped(f"Fix: {fix}")


def _safe(text: str, secrets: Sequence[str]) -> str:
    """A server's words may quote a key, or hold what a terminal would take for commands."""
    for secret in secrets:
        text = text.replace(secret, "[hidden]")
    return "".join(character if character.isprintable() else " " for character in text)


def summary(findings: Iterable[Finding]) -> str:
    count = Counter(finding.verdict for finding in findings)
    return f"{count['ok']} passed, {count['FAIL']} failed, {count['warn']} with advice."
