"""Recognises a thread by the text of its prompt, since clients seldom say which thread a request belongs to."""

from typing import NamedTuple

from msgspec import Struct
from xxhash import xxh3_64, xxh3_64_intdigest

_FIRST_RUNG = 64
_RUNGS = 4


class Mark(NamedTuple):
    """Stands for one prefix of a prompt. Prompts that have the same mark begin alike, for that many tokens."""

    digest: int
    tokens: int


NO_MARK = Mark(0, 0)


class Fingerprint(Struct, frozen=True, gc=False, array_like=True):
    """What the scheduler knows of a prompt. All its counts of tokens are estimates."""

    head: Mark = NO_MARK
    """All that precedes the dialogue: the model, the tools and the system message."""
    marks: tuple[Mark, ...] = ()
    """Prefixes of the dialogue, longest first. The first is all of it. A thread keeps them if its head changes."""
    previous: int = 0
    """The digest of what precedes the model's last answer, which was the prompt of the turn before."""
    name: int = 0
    """A digest of the caller's own name for the thread, if it gave one."""
    said: int = 0
    """A digest of the start of the model's last answer. It tells apart threads whose prompts were the same."""

    @property
    def has_answer(self) -> bool:
        return bool(self.previous)

    @property
    def is_only_named(self) -> bool:
        """Whether nothing but its name could tie it to an earlier turn."""
        return bool(self.name) and not self.previous

    @property
    def tokens(self) -> int:
        return self.marks[0].tokens if self.marks else self.head.tokens


def fingerprint(
    tenant: str, head: bytes, dialogue: bytes, answers: list[int], tokens: int, name: str | None = None, said: int = 0
) -> Fingerprint:
    """`answers` are the offsets in `dialogue` at which earlier prompts of the thread ended: the first and the last.

    The marks at those offsets find the turn before. Those at fixed offsets find it when the past has been edited.
    """
    salt, view = _digest(tenant), memoryview(dialogue)
    density = tokens / max(len(head) + len(view), 1)
    marks, checksum, start = {}, xxh3_64(seed=salt), 0
    for end in sorted({*answers, *_rungs(len(view)), len(view)} - {0}):
        checksum.update(view[start:end])
        marks[end], start = Mark(checksum.intdigest(), int((len(head) + end) * density)), end
    return Fingerprint(
        Mark(xxh3_64_intdigest(head, seed=salt ^ 1), int(len(head) * density)),
        tuple(reversed(marks.values())),
        previous=marks.get(max(answers, default=0), NO_MARK).digest,
        name=_digest(f"{tenant} {name}") if name else 0,
        said=said,
    )


def _rungs(length: int) -> list[int]:
    """The last few offsets below `length` of a ladder on which each is half as much again as the one before."""
    rungs, offset = [], _FIRST_RUNG
    while offset < length:
        rungs.append(offset)
        offset += offset // 2
    return rungs[-_RUNGS:]


def _digest(text: str) -> int:
    return xxh3_64_intdigest(text.encode(errors="replace"))
