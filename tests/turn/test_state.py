"""A turn's states."""

import pytest

from proxy.turn.state import TRANSITIONS, Lifecycle, State
from proxy.wire.errors import Cancelled, internal_error, invalid


def lifecycle_in(state):
    lifecycle = Lifecycle()
    if state is not State.PENDING:
        lifecycle.move_to(state)
    return lifecycle


@pytest.mark.parametrize(
    ("state", "after_a_callers_fault"),
    [(State.PENDING, State.REFUSED), (State.QUEUED, State.FAILED), (State.IN_PROGRESS, State.FAILED)],
)
def test_any_error_can_end_a_turn_in_any_state(state, after_a_callers_fault):
    endings = {invalid(None, "no"): after_a_callers_fault, internal_error(): State.FAILED, Cancelled(): State.CANCELLED}
    for error, final in endings.items():
        (lifecycle := lifecycle_in(state)).fail(error)
        assert (lifecycle.state, lifecycle.error, lifecycle.is_final) == (final, error, True)


@pytest.mark.parametrize("final", [state for state in State if state not in TRANSITIONS])
def test_a_turn_ends_once(final):
    for state in State:
        with pytest.raises(RuntimeError, match=f"from {final}"):
            lifecycle_in(final).move_to(state)


def test_a_heartbeat_does_not_take_a_turn_out_of_the_queue():
    (lifecycle := lifecycle_in(State.QUEUED)).begin_reply()
    assert lifecycle.state is State.QUEUED
