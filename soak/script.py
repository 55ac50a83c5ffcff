"""What clients and engines say. An answer holds a digest of all that the engine heard, so it proves the history."""

import json
import re
from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple

MODEL = "soak"
TENANTS = ("tenant-a", "tenant-b", "tenant-c", "tenant-d")
QUIET, GREEDY, CAPPED, METERED = "tenant-quiet", "tenant-greedy", "tenant-capped", "tenant-metered"
TENANT_MARK = re.compile(rb"tenant-[a-z]+")
USAGE = {"prompt_tokens": 10, "completion_tokens": 5}


class Passage(NamedTuple):
    role: str
    text: str


class Order(NamedTuple):
    """Asks the model to call its tool for an invoice, and then to quote every result that it has been given."""

    tenant: str
    invoice: str
    tool_seconds: float = 0
    engine_seconds: float = 0
    """This and `engine_fails` are about the answer that follows the tool's result."""
    engine_fails: bool = False

    @property
    def text(self) -> str:
        return json.dumps(self)

    @classmethod
    def in_text(cls, text: str) -> "Order | None":
        return cls(*json.loads(text)) if text.startswith("[") else None


def question(tenant: str, serial: int, words: int = 1, pause: float = 0, padding: str = "") -> Passage:
    """Asks for `words` words after the digest, with `pause` seconds before each."""
    return Passage("user", f"{tenant} {serial} {words} {pause} {padding}.")


def pause_for(asked: Passage) -> float:
    return float(asked.text.split(" ", 4)[3])


def answer_to(heard: Iterable[Passage]) -> list[str]:
    *_, asked = heard = list(heard)
    tenant, _, words, _ = asked.text.split(" ", 3)
    digest = sha256("\n".join(map(":".join, heard)).encode()).hexdigest()[:20]
    return [tenant, f" {digest}", *(f" w{number}" for number in range(int(words)))]
