"""The ways in which a model slips."""

from enum import StrEnum, auto


class Slip(StrEnum):
    """A kind of slip. Its value is the `kind` in the metrics, and an entry of `repairs` in the log."""

    # These are mended.
    CALL_AS_TEXT = auto()
    CALL_IN_REASONING = auto()
    REASONING_AS_TEXT = auto()
    TOOL_NAME = auto()
    ARGUMENTS = auto()
    FRAGMENTS = auto()

    # For these the model is asked again.
    INVALID_ARGUMENTS = auto()
    UNREADABLE_CALL = auto()
    UNKNOWN_TOOL = auto()
    FORBIDDEN_CALL = auto()
    MISSING_CALL = auto()
    NO_ANSWER = auto()


NOT_AN_OBJECT = "they are not one JSON object"


class InvalidArguments(Exception):
    """A call's arguments have no one valid reading. The text says why, for the model and for the client."""
