"""A thread as the scheduler sees it."""

from enum import IntEnum

from msgspec import Struct

from proxy.scheduling.fingerprint import NO_MARK, Fingerprint, Mark


class Stage(IntEnum):
    """How far a thread's latest turn has got. The three in the middle hold room on an engine."""

    WAITING = 0
    PREFILL = 1
    """It has been sent, and has no token yet."""
    DECODE = 2
    PAUSED = 3
    """The turn is over, and the room is kept for the next."""
    RELEASED = 4
    """The room has been given up. The engine may still have the thread cached."""


class Thread(Struct, frozen=True, gc=False, array_like=True):
    """One state of a thread. A change makes a new one, which replaces it in the ledger of every worker."""

    id: int
    worker: str
    """The worker that has its latest turn."""
    team: str
    model: str
    prompt: Fingerprint
    limit: float
    """The seconds for which the turn may wait."""
    weight: float = 1
    """Its team's."""
    flex: bool = False
    """It yields to threads that are not."""
    refusable: bool = True
    """False for work that has begun, or that nobody is there to send again."""
    streamed: bool = True

    turn: int = 0
    """How many turns it has had before this one."""
    stage: Stage = Stage.WAITING
    since: float = 0
    """When the turn arrived, started or ended, whichever was last."""
    held_since: float = 0
    engine: str = ""
    """Where it runs, or last ran."""
    tokens: int = 0
    density: float = 1
    """The engine's count of its last prompt's tokens, over the estimate in the fingerprint."""
    reused: int = 0
    """How many of its tokens that engine has computed before."""
    cold: int = 0
    """How many of them the engine is expected to compute for this turn."""
    is_warm: bool = False
    """Whether it is likely that the engine still has most of them."""
    depth: int = 0
    """How large the cache had to be for that, or 0 if a hit would say nothing of its size."""
    is_timed: bool = False
    """Whether the time to its first token shows how fast the engine computes a prompt."""
    stem: Mark = NO_MARK
    """The prefix that it shares with other threads, of which an engine keeps one copy."""
    said: int = 0
    """A digest of the start of its last answer."""
    grace: float = 0
    """For how long it keeps its room when paused."""

    @property
    def holds_room(self) -> bool:
        return Stage.WAITING < self.stage < Stage.RELEASED

    @property
    def is_running(self) -> bool:
        return Stage.WAITING < self.stage < Stage.PAUSED

    @property
    def is_active(self) -> bool:
        """Whether a turn of it is waiting or running."""
        return self.stage < Stage.PAUSED

    @property
    def is_new(self) -> bool:
        """Whether a refusal would interrupt nothing."""
        return self.refusable and not (self.engine or self.prompt.has_answer)

    @property
    def own_tokens(self) -> int:
        return max(self.tokens - self.stem.tokens, 0)
