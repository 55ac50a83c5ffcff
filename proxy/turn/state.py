"""The states that a turn goes through, and the only transitions between them."""

from enum import StrEnum, auto

from proxy.wire.errors import ApiError, Cancelled


class State(StrEnum):
    """Where a turn stands. The final states are the `status` of its log line and its metrics."""

    PENDING = auto()
    """Nothing has been sent to the client. A failure is an HTTP status, and nothing is stored: nobody could name it."""
    QUEUED = auto()
    """A background turn is stored and waits for a slot. The client has its id."""
    IN_PROGRESS = auto()
    """The reply has begun, so a failure has to be told within it, and is stored."""

    COMPLETED = auto()
    INCOMPLETE = auto()
    """The model stopped at a limit."""
    FAILED = auto()
    CANCELLED = auto()
    """The client left, or cancelled it."""
    REFUSED = auto()
    """It was the caller's fault, and was found before the reply began."""
    HANDED_OVER = auto()
    """A background turn was left in the store, for any replica to start again."""


_ANSWERED = {State.COMPLETED, State.INCOMPLETE}
_STOPPED = {State.FAILED, State.CANCELLED, State.HANDED_OVER}

TRANSITIONS: dict[State, set[State]] = {
    State.PENDING: {State.QUEUED, State.IN_PROGRESS, State.REFUSED} | _ANSWERED | _STOPPED,
    State.QUEUED: {State.IN_PROGRESS} | _STOPPED,
    State.IN_PROGRESS: _ANSWERED | _STOPPED,
}
"""The states that each can move to. A state that has no row is final."""


class Lifecycle:
    """The state of one turn, and the error that ended it if one did."""

    __slots__ = ("error", "state")

    def __init__(self) -> None:
        self.state = State.PENDING
        self.error: ApiError | None = None

    @property
    def reply_has_begun(self) -> bool:
        """Whether it is too late to answer with an HTTP status."""
        return self.state is not State.PENDING

    @property
    def is_final(self) -> bool:
        return self.state not in TRANSITIONS

    def move_to(self, state: State, error: ApiError | None = None) -> None:
        if state not in TRANSITIONS.get(self.state, ()):
            raise RuntimeError(f"a turn cannot go from {self.state} to {state}")
        self.state, self.error = state, error

    def begin_reply(self) -> None:
        """Notes that the reply has begun, unless the client had the id already."""
        if self.state is State.PENDING:
            self.move_to(State.IN_PROGRESS)

    def fail(self, error: ApiError) -> None:
        """Moves to the final state that `error` calls for."""
        if isinstance(error, Cancelled):
            self.move_to(State.CANCELLED, error)
        else:
            self.move_to(State.FAILED if self.reply_has_begun or error.status >= 500 else State.REFUSED, error)
