"""Finds the thread that a turn belongs to."""

from msgspec.structs import replace

from proxy.scheduling.fingerprint import Fingerprint, Mark
from proxy.scheduling.ledger import Ledger
from proxy.scheduling.threads import Stage, Thread


def trace(ledger: Ledger, turn: Thread) -> tuple[Thread, Thread | None]:
    """Takes a turn that is described as if it began a thread, and returns it with what it inherits.

    The second value is the thread whose room it takes over. That has the same id, unless the turn has edited its past
    and so left a branch to which another turn may yet come back.
    """
    prompt = turn.prompt
    turn = replace(turn, tokens=prompt.tokens, stem=prompt.head)
    mark, relatives = ledger.relatives(prompt)
    if not relatives:
        return turn, None

    def closeness(other: Thread) -> tuple[bool, ...]:
        return _is_over(other, turn), _ends_at(other.prompt, mark), other.prompt.name == prompt.name

    kin = max(relatives, key=closeness)
    shared = mark.tokens if kin.prompt.head.digest == prompt.head.digest else 0
    is_next = _ends_at(kin.prompt, mark)
    # Turns that run at once are separate threads.
    if not all(_is_over(other, turn) for other in ([kin] if is_next else relatives)):
        return replace(turn, stem=Mark(mark.digest, shared) if shared else prompt.head), None
    is_heir = is_next or 2 * (mark.tokens - prompt.head.tokens) > kin.prompt.tokens - kin.prompt.head.tokens
    if not (is_heir or prompt.has_answer or (prompt.is_only_named and not kin.holds_room)):
        return turn, None
    # The engine has counted the earlier prompt, so only what is new has to be estimated.
    known = int(mark.tokens * kin.density)
    computed = known if kin.is_running else min(known, kin.reused)  # Its turn may have been given up.
    turn = replace(
        turn,
        id=kin.id if is_next else turn.id,
        turn=kin.turn + 1,
        engine=kin.engine,
        held_since=kin.held_since,
        tokens=known + prompt.tokens - mark.tokens,
        reused=computed if shared and kin.engine else 0,
        density=kin.density,
        stem=kin.stem if shared >= kin.stem.tokens else prompt.head,
    )
    return turn, kin if is_heir else None


def _ends_at(prompt: Fingerprint, mark: Mark) -> bool:
    return bool(prompt.marks) and prompt.marks[0].digest == mark.digest


def _is_over(thread: Thread, turn: Thread) -> bool:
    """Whether a relative's turn has ended. One that follows it may arrive before another worker has said so."""
    if thread.stage >= Stage.PAUSED:
        return True
    is_elsewhere = thread.is_running and thread.worker != turn.worker
    return is_elsewhere and turn.prompt.has_answer and thread.prompt.tokens < turn.prompt.tokens


def has_gap(ledger: Ledger, prompt: Fingerprint) -> bool:
    """Whether a prompt seems to follow a turn that is not in the ledger, as one is that another worker has just had."""
    if not prompt.has_answer:
        return prompt.is_only_named
    mark, relatives = ledger.relatives(prompt)
    return mark.digest != prompt.previous or not any(_ends_at(other.prompt, mark) for other in relatives)
