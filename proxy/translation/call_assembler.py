"""The tool calls of one generation: which of them the request allows, and when each reaches the client."""

import re

from proxy.translation.call_fragments import CallSorter, ModelCall
from proxy.translation.output import OutputBuilder
from proxy.translation.pending_call import PendingCall
from proxy.translation.repair.arguments import with_nulls
from proxy.translation.repair.markup_reader import WrittenCall
from proxy.translation.repair.slips import Slip
from proxy.translation.text_assembler import TextAssembler
from proxy.translation.toolset import AllowedTools
from proxy.wire.chat import CallDelta, FunctionDelta, state_of
from proxy.wire.codec import encode, parse_leniently
from proxy.wire.ids import new_call_id

_NO_FUNCTION = FunctionDelta()
_LONGEST_NAME = 4096
"""A name that has grown to this takes no more pieces. No tool is offered under one of over 64 characters."""


class CallAssembler:
    """Gathers the deltas of one generation into calls, and writes an output item for each that the client runs.

    Items are written by `close`, when the reply is known to stand. Only a call that runs long opens sooner.
    """

    def __init__(
        self, output: OutputBuilder, text_assembler: TextAssembler, allowed_tools: AllowedTools, *, parallel: bool
    ) -> None:
        self._sorter = CallSorter(allowed_tools.needs_arguments)
        self.made = self._sorter.calls
        self.accepted: list[PendingCall] = []
        """The calls that the request allows."""
        self.repairs: list[Slip] = []
        self._output = output
        self._text = text_assembler
        self._allowed_tools = allowed_tools
        self._parallel = parallel
        self._pending: dict[ModelCall, PendingCall] = {}

    def feed(self, delta: CallDelta, *, is_streamed: bool) -> None:
        function = delta.function or _NO_FUNCTION
        fragment = encode(function.arguments).decode() if isinstance(function.arguments, dict) else function.arguments
        name, known = function.name or "", len(self.made)
        if (call := self._sorter.call_for(delta, name, fragment or "")) is None:
            return
        if 0 < known < len(self.made) and self.made[known - 1].name:
            self._decide(self.made[known - 1])
        if known < len(self.made) or any(state_of(delta)):
            self._text.reasoning.keep_call_state(call.call_id, delta)
        if name and not call.is_decided and name != call.name and len(call.name) < _LONGEST_NAME:
            call.name += name
        if not fragment:
            return
        added = call.add(fragment)
        if call.name and not call.is_decided:
            self._decide(call)
        if not (is_streamed and (pending := self._pending.get(call))):
            return
        if pending.item:
            if not pending.arguments:  # Otherwise it opened whole, and this can only be a repeat.
                pending.stream(added)
        elif pending.has_run_long():
            self._text.close("commentary")
            # A client runs calls in the order of their items, so one that is held must not be overtaken.
            earlier = self.accepted[: self.accepted.index(pending)]
            if all(each.item or each.tool.hosted or each.open_early() for each in earlier):
                pending.stream(call.arguments)

    def add_written(self, calls: list[WrittenCall]) -> None:
        """Adds calls that came as text. Some engines leave in the text a call that they have also found."""
        found = {_gist(call.name, call.arguments) for call in self.made}
        for name, arguments, is_untyped in calls:
            if is_untyped and (tool := self._allowed_tools.offered(name)):
                arguments = with_nulls(arguments, tool.schema)
            if _gist(name, arguments) not in found:
                self.made.append(call := ModelCall(new_call_id(), name, is_from_text=True))
                call.add(arguments)

    def _decide(self, call: ModelCall) -> None:
        """Accepts or drops a call whose name is whole."""
        if call.is_decided:
            return
        call.is_decided = True
        if (self.accepted and not self._parallel) or (tool := self._allowed_tools.find(call.name)) is None:
            return
        if not self.accepted:
            self._text.release_held()
            self._text.close("commentary")
        self._pending[call] = pending = PendingCall(self._output, tool, call)
        self.accepted.append(pending)

    def end(self, *, cut_off: bool) -> None:
        """Decides the calls that are left when the generation ends, and reads the arguments of those accepted."""
        for call in self.made:
            if call.name or (call.fragments and not cut_off):
                call.name = call.name or "unnamed_tool"
                self._decide(call)
        for pending in self.accepted:
            call = pending.written
            # One with no arguments is whole if the model went on to the next.
            pending.read(may_be_cut=cut_off and (call is self.made[-1] or bool(call.arguments.strip())))
            found = {
                Slip.FRAGMENTS: call.is_odd,
                Slip.TOOL_NAME: self._allowed_tools.is_misspelt(call.name),
                Slip.ARGUMENTS: pending.arguments and pending.arguments.is_mended and not call.is_from_text,
            }
            self.repairs += [slip for slip, is_found in found.items() if is_found]

    def replace(self, wrong: PendingCall, right: PendingCall) -> None:
        """Puts the call that the model made when it was asked again in the place of a wrong one."""
        wrong.close()
        call = ModelCall(new_call_id() if wrong.item else wrong.written.call_id, right.written.name)
        call.add(right.written.arguments)
        self.accepted[self.accepted.index(wrong)] = pending = PendingCall(self._output, right.tool, call)
        pending.read()

    def discard(self) -> None:
        """Withdraws every call, for a reply that has to be made again."""
        for call in self.accepted:
            call.fault = "the reply was withdrawn"
            call.close()
        self.accepted = []

    def close(self) -> None:
        for call in self.accepted:
            call.close()


def _gist(name: str, arguments: str) -> str:
    """The same for two copies of a call, however each spaces its arguments or quotes their values."""
    return re.sub(r'[\s"\\]', "", name + (encode(parse_leniently(arguments) or {}).decode()))
