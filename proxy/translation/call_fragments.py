"""Sorts the deltas of a generation's tool calls into calls, however oddly an engine cuts and labels them."""

from collections.abc import Callable
from itertools import pairwise

from msgspec import Struct

from proxy.translation.object_tracker import ObjectTracker
from proxy.translation.repair.json_mender import parse
from proxy.wire.chat import CallDelta
from proxy.wire.codec import is_object
from proxy.wire.ids import new_call_id

_LONGEST_ID = 64
_BEFORE_A_VALUE = (":", "[", ",")
_SURELY_CUMULATIVE = 4


class ModelCall(Struct, eq=False):
    """One call as the model has written it so far."""

    call_id: str
    name: str = ""
    fragments: list[str] = []
    size: int = 0
    is_odd: bool = False
    """Its fragments did not simply follow one another."""
    has_own_id: bool = False
    """The engine gave it one."""
    is_from_text: bool = False
    is_decided: bool = False
    """The name is whole, and the call has been accepted or dropped."""
    _is_cumulative: bool = False
    _tracker: ObjectTracker | None = None

    @property
    def arguments(self) -> str:
        return "".join(self.fragments)

    def has_whole_arguments(self) -> bool:
        self._tracker = self._tracker or ObjectTracker(self.fragments)
        return self._tracker.is_whole()

    def add(self, fragment: str) -> str:
        """Takes a fragment of the arguments, and returns what it adds to them."""
        if self._is_cumulative:
            fragment = fragment[self.size :]
        elif self.size == 2 and self.arguments == "{}" and fragment.lstrip().startswith("{"):
            self._replace([])
        self.fragments.append(fragment)
        self.size += len(fragment)
        return fragment

    def may_yet_nest(self) -> bool:
        """Whether the last fragment, which repeats the one before, could still be an object inside it."""
        if not 1 < len(self.fragments) <= _SURELY_CUMULATIVE:
            return False
        before, last = self.fragments[-2:]
        return before.rstrip().endswith(_BEFORE_A_VALUE) and last.startswith(before)

    def notice_repeats(self) -> None:
        """Sees whether each fragment, or the last, has repeated all before it."""
        if len(self.fragments) < 2 or is_object(self.arguments):
            return
        *earlier, last = self.fragments
        if all(later.startswith(each) for each, later in pairwise(self.fragments)):
            self._replace([last])
            self._is_cumulative = True
        elif last.startswith("".join(earlier)):
            self._replace([last])

    def _replace(self, fragments: list[str]) -> None:
        self.fragments, self.size, self._tracker, self.is_odd = fragments, sum(map(len, fragments)), None, True


class CallSorter:
    """Finds the call that each delta belongs to. `needs_arguments` says whether a tool has required members."""

    def __init__(self, needs_arguments: Callable[[str], bool]) -> None:
        self.calls: list[ModelCall] = []
        self._needs_arguments = needs_arguments
        self._by_id: dict[tuple[int | None, str], ModelCall] = {}
        self._by_index: dict[int | None, ModelCall] = {}
        self._ids: set[str] = set()

    def call_for(self, delta: CallDelta, name: str, fragment: str) -> ModelCall | None:
        """The call that a delta continues or starts, or None if it only repeats a call that is whole."""
        call = self._by_id.get((delta.index, delta.id)) if delta.id else self._by_index.get(delta.index)
        if call is None:
            call = self._relabelled(delta, name, fragment)
        elif name and (name != call.name or fragment.startswith("{")) and call.has_whole_arguments():
            # Some engines give every call the same id and index, or none. Others end by repeating a call whole.
            is_same = name == call.name and (call.has_own_id or len(call.fragments) > 1)
            if is_same and parse(fragment) in ({}, parse(call.arguments)):
                call.is_odd = True
                return None
            call = call if is_same and call.arguments == "{}" else None
        call = call or self._start(delta.id)
        if delta.id:
            call.has_own_id = True
            self._by_id[delta.index, delta.id] = self._by_id[None, delta.id] = call
        self._by_index[delta.index] = self._by_index[None] = call
        return call

    def _relabelled(self, delta: CallDelta, name: str, fragment: str) -> ModelCall | None:
        """The call that a delta with a new id continues. Some engines make up an id for each."""
        call = self._by_index.get(delta.index)
        if call is None or (name and name != call.name):
            return None
        is_placeholder = call.size <= len("{}") and self._needs_arguments(call.name)
        if (name or not fragment) and not is_placeholder and call.has_whole_arguments():
            return None
        call.is_odd = True
        return call

    def _start(self, call_id: str | None) -> ModelCall:
        if not call_id or call_id in self._ids or len(call_id) > _LONGEST_ID:
            call_id = new_call_id()
        self._ids.add(call_id)
        self.calls.append(call := ModelCall(call_id))
        return call
