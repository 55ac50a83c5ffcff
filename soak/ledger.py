"""What clients were told, and so what the gateway owes them."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import permutations, takewhile
from operator import eq
from typing import Any

from soak.script import Passage, answer_to
from soak.timeline import Timeline

Json = dict[str, Any]
UNFINISHED = ("queued", "in_progress")


class Violation(Exception):
    """A broken promise."""

    def __init__(self, promise: str, details: object) -> None:
        super().__init__(f"{promise}: {str(details)[:600]}")
        self.promise = promise


def require(holds: object, promise: str, *details: object) -> None:
    if not holds:
        raise Violation(promise, details)


def passages_in(items: list[Json]) -> list[Passage]:
    messages = (item for item in items if item["type"] == "message")
    passages = (Passage(item["role"], "".join(part["text"] for part in item["content"])) for item in messages)
    return [passage for passage in passages if passage.text]


def text_of(response: Json) -> str:
    return "".join(passage.text for passage in passages_in(response["output"]))


@dataclass(slots=True, eq=False)
class Turn:
    tenant: str
    asked: Passage
    parent: "Turn | None" = None
    before: tuple[Passage, ...] = ()
    """The history that came from a replay or a conversation."""
    instructions: str | None = None
    stored: bool = True
    expected: str = ""
    id: str | None = None
    status: str | None = None
    """The last that a client was promised. Without one, the turn may be stored or not."""
    reported_failed: bool = False
    """The gateway answered with a failure, so the turn must never join a conversation."""
    answer: str = ""
    deleted: bool = False

    def __post_init__(self) -> None:
        self.expect()

    def expect(self) -> None:
        system = [Passage("system", self.instructions)] if self.instructions else []
        self.expected = "".join(answer_to([*system, *self.history(), self.asked]))

    def history(self) -> list[Passage]:
        earlier, turn = list[Passage](), self
        while turn.parent:
            turn = turn.parent
            earlier += [] if turn.deleted else reversed(turn.exchange())
        return [*turn.before, *reversed(earlier)]

    def exchange(self) -> list[Passage]:
        return [self.asked, Passage("assistant", self.answer)] if self.answer else [self.asked]

    def whole_exchange(self) -> list[Passage]:
        return [self.asked, Passage("assistant", self.expected)]

    @property
    def is_finished(self) -> bool:
        return self.status not in (None, *UNFINISHED)

    @property
    def is_in_doubt(self) -> bool:
        return not (self.is_finished or self.reported_failed)

    def observe(self, response: Json) -> None:
        """Takes in a Response that the gateway stands behind."""
        status, answer = response["status"], text_of(response)
        seen = (response["id"], self.status, self.answer, "became", status, answer)
        require(self.id in (None, response["id"]), "a response keeps its id", self.id, *seen)
        if self.is_finished:
            require((status, answer) == (self.status, self.answer), "a finished turn never changes", *seen)
        require((self.status, status) != ("in_progress", "queued"), "status never goes backwards", *seen)
        is_right = answer == self.expected if status == "completed" else self.expected.startswith(answer)
        require(is_right, "the engine gets the exact history", *seen, "not", self.expected)
        self.id, self.status, self.answer = response["id"], status, answer


@dataclass(slots=True)
class Conversation:
    tenant: str
    id: str
    passages: list[Passage] = field(default_factory=list)
    pending: list[Turn] = field(default_factory=list)
    """Turns after `passages`, whose order or outcome is unknown."""
    failed: list[Turn] = field(default_factory=list)
    deleted: bool = False

    def observe(self, listed: list[Passage]) -> None:
        """Each completed turn is there, each turn in doubt is whole or absent, and nothing else is there."""
        joined = [turn.asked.text[:40] for turn in self.failed if turn.asked in listed]
        require(not joined, "a turn reported as failed never joins", self.id, joined)
        possible = [turn for turn in self.pending if turn.status == "completed" or turn.is_in_doubt]
        certain = {turn for turn in possible if turn.is_finished}
        orders = (order for size in range(len(possible) + 1) for order in permutations(possible, size))
        holds = any(listed == self.passages + tail for o in orders if certain <= set(o) for tail in _tails(o))
        kept = sum(takewhile(bool, map(eq, listed, self.passages)))
        about = {
            "expected": len(self.passages),
            "of which kept": kept,
            "and then": [passage.text[:40] for passage in listed[kept : kept + 4]],
            "pending": [(turn.asked.text[:30], turn.status, turn.reported_failed) for turn in self.pending],
        }
        require(holds, "a conversation holds exactly its turns", self.id, about)
        self.passages, self.pending = listed, []


def _tails(order: tuple[Turn, ...]) -> list[list[Passage]]:
    """What turns that joined in this order may have added. One whose answer was lost may have seen those before it."""
    tails: list[list[Passage]] = [[]]
    for turn in order:
        tails = [
            tail + way.whole_exchange()
            for tail in tails
            for way in ([turn, replace(turn, before=(*turn.before, *tail))] if turn.is_in_doubt else [turn])
        ]
    return tails


@dataclass
class Ledger:
    turns: list[Turn] = field(default_factory=list)
    conversations: list[Conversation] = field(default_factory=list)
    acknowledged: Counter[str] = field(default_factory=Counter)
    """Turns, by transport."""
    deeds: Counter[str] = field(default_factory=Counter)
    setbacks: Counter[str] = field(default_factory=Counter)
    """Honest failures, by cause."""
    refusals: Counter[str] = field(default_factory=Counter)
    """By tenant."""
    warrants: dict[str, str] = field(default_factory=dict)
    """What allows each invoice to be paid, once."""
    tools: Counter[str] = field(default_factory=Counter)
    timeline: Timeline = field(default_factory=Timeline)
    audited: Counter[str] = field(default_factory=Counter)
    violations: dict[str, list[Violation]] = field(default_factory=dict)

    def record(self, violation: Violation) -> None:
        self.violations.setdefault(violation.promise, []).append(violation)
