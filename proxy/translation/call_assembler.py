"""The tool calls of one generation, gathered from their deltas."""

from msgspec import Struct

from proxy.translation.filters import ArgumentFilter
from proxy.translation.object_tracker import ObjectTracker
from proxy.translation.output import OpenItem, OutputBuilder
from proxy.translation.text_assembler import TextAssembler
from proxy.translation.tool_kinds import CLIENT_TOOL_KINDS, ClientToolKind, Streamed
from proxy.translation.toolset import AllowedTools, Tool
from proxy.wire.chat import CallDelta, FunctionDelta
from proxy.wire.codec import Json, encode, is_object
from proxy.wire.ids import new_call_id

_NO_FUNCTION = FunctionDelta()
_LONGEST_ID = 64
_LONGEST_NAME = 4096
"""A name that has grown to this takes no more pieces. No tool is offered under one of over 64 characters."""


class ModelCall(Struct):
    """One call as the model has written it so far."""

    call_id: str
    name: str = ""
    fragments: list[str] = []
    decided: bool = False
    """The name is whole, and the call has been accepted or dropped."""
    item: "_CallItem | None" = None
    _tracker: ObjectTracker | None = None

    def has_whole_arguments(self) -> bool:
        self._tracker = self._tracker or ObjectTracker(self.fragments)
        return self._tracker.is_whole()

    @property
    def arguments(self) -> str:
        return "".join(self.fragments)


class _CallItem:
    """The output item of a call that the client runs. It opens at once if its kind streams, or else when whole."""

    def __init__(self, output: OutputBuilder, tool: Tool, call_id: str) -> None:
        self._output = output
        self._kind: ClientToolKind = CLIENT_TOOL_KINDS[tool.key.kind]
        self._call_id = call_id
        self._opened: OpenItem | None = None
        self._filter: ArgumentFilter | None = None
        if isinstance(form := self._kind.form, Streamed):
            self._filter, self._channel = form.new_filter(), form.channel
            namespace = {"namespace": tool.key.namespace} if tool.key.namespace else {}
            self._open({"name": tool.key.name, form.channel.field: "", **namespace})

    def _open(self, fields: Json) -> None:
        item = {
            "type": self._kind.item_type,
            "id": self._output.next_id(self._kind.id_prefix),
            "call_id": self._call_id,
        }
        self._opened = self._output.open(item | fields | {"status": "in_progress"})

    def write(self, fragment: str) -> None:
        if self._opened and self._filter and (text := self._filter.feed(fragment)):
            self._opened.write(self._channel, text)

    def open_whole(self, arguments: str) -> None:
        if not self._opened and not isinstance(self._kind.form, Streamed):
            self._open(self._kind.form(arguments))

    def close(self, arguments: str, *, whole: bool) -> None:
        if self._opened and self._filter:
            rest = self._filter.end(whole=whole)
            if rest or (whole and not arguments):
                self._opened.write(self._channel, rest)
            whole = whole and not self._filter.is_open
        elif whole:  # Half a command or half a patch is never handed to a client, which might run it.
            self.open_whole(arguments)
        if self._opened:
            self._output.close(self._opened, "completed" if whole else "incomplete")


class CallAssembler:
    """Gathers the deltas of one generation into calls, and writes an output item for each that the client runs."""

    def __init__(
        self, output: OutputBuilder, text_assembler: TextAssembler, allowed_tools: AllowedTools, *, parallel: bool
    ) -> None:
        self.made: list[ModelCall] = []
        self.accepted: list[tuple[Tool, ModelCall]] = []
        """The calls that the request allows, each with its tool."""
        self._output = output
        self._text = text_assembler
        self._allowed_tools = allowed_tools
        self._parallel = parallel
        self._by_id: dict[tuple[int | None, str], ModelCall] = {}
        self._by_index: dict[int | None, ModelCall] = {}
        self._ids: set[str] = set()

    def feed(self, delta: CallDelta) -> None:
        function = delta.function or _NO_FUNCTION
        fragment = encode(function.arguments).decode() if isinstance(function.arguments, dict) else function.arguments
        call = self._continued(delta)
        # Some engines give every call the same id and index, and some end by repeating a call whole.
        if call and function.name and fragment and fragment.startswith("{") and call.has_whole_arguments():
            if delta.id and (function.name, fragment) == (call.name, call.arguments):
                return
            call = None
        call = call or self._start(delta)
        self._text.reasoning.keep_call_state(call.call_id, delta)
        self._by_index[delta.index] = self._by_index[None] = call
        if function.name and not call.decided and function.name != call.name and len(call.name) < _LONGEST_NAME:
            call.name += function.name
        if fragment:
            call.fragments.append(fragment)
            if call.item:
                call.item.write(fragment)
            elif call.name and not call.decided:
                self._decide(call)

    def _continued(self, delta: CallDelta) -> ModelCall | None:
        """The call that a delta continues, if it continues one."""
        if not delta.id:
            return self._by_index.get(delta.index)
        return self._by_id.get((delta.index, delta.id))

    def _start(self, delta: CallDelta) -> ModelCall:
        if self.made and self.made[-1].name and not self.made[-1].decided:
            self._decide(self.made[-1])
        call_id = delta.id
        if not call_id or call_id in self._ids or len(call_id) > _LONGEST_ID:
            call_id = new_call_id()
        self._ids.add(call_id)
        call = ModelCall(call_id)
        if delta.id:
            self._by_id[delta.index, delta.id] = self._by_id[None, delta.id] = call
        self.made.append(call)
        return call

    def _decide(self, call: ModelCall) -> None:
        """Accepts or drops a call whose name is whole."""
        call.decided = True
        if (self.accepted and not self._parallel) or (tool := self._allowed_tools.find(call.name)) is None:
            return
        if self.accepted:
            # A client runs calls in the order of their items, so one that does not stream must not be overtaken.
            _, earlier = self.accepted[-1]
            if earlier.item and is_object(earlier.arguments):
                earlier.item.open_whole(earlier.arguments)
        else:
            self._text.release_held(beside_calls=True)
            self._text.close("commentary")
        self.accepted.append((tool, call))
        if not tool.hosted:
            call.item = _CallItem(self._output, tool, call.call_id)
            call.item.write(call.arguments)

    def decide_rest(self, *, cut_off: bool) -> None:
        """Accepts or drops the calls that are still undecided when the generation ends."""
        for call in self.made:
            if not call.decided and (call.name or (call.fragments and not cut_off)):
                call.name = call.name or "unnamed_tool"
                self._decide(call)

    def close(self, *, cut_off: bool) -> None:
        for _, call in self.accepted:
            if call.item:
                call.item.close(call.arguments, whole=not cut_off or self._ended_before_cut(call))

    def _ended_before_cut(self, call: ModelCall) -> bool:
        if call.arguments.strip():
            return is_object(call.arguments)
        return call is not self.made[-1]  # It takes no arguments, and the model went on to the next.
