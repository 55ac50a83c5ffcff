"""A call that the request allows, from its first arguments until its item is closed."""

from proxy.translation.call_fragments import ModelCall
from proxy.translation.channels import Channel
from proxy.translation.output import OpenItem, OutputBuilder
from proxy.translation.repair import names
from proxy.translation.repair.arguments import ArgumentReader, Arguments, FunctionArguments
from proxy.translation.repair.custom_input import CustomInput
from proxy.translation.repair.slips import InvalidArguments
from proxy.translation.tool_kinds import CLIENT_TOOL_KINDS
from proxy.translation.toolset import Tool
from proxy.wire.codec import Json, is_object

LONG_ARGUMENTS = 256
"""Characters after which arguments stream. Shorter ones are held until the reply has ended and they are checked."""


class PendingCall:
    """A call with its tool. The client sees it as `completed` only once its arguments have been read and mended."""

    def __init__(self, output: OutputBuilder, tool: Tool, written: ModelCall) -> None:
        self.tool = tool
        self.written = written
        self.arguments: Arguments | None = None
        """They are set once they are whole and can be read."""
        self.fault: str | None = None
        """Why the arguments are wrong, if they are."""
        self.item: OpenItem | None = None
        self._output = output
        self._form = form = None if tool.hosted else CLIENT_TOOL_KINDS[tool.key.kind].form
        self._may_stream = isinstance(form, Channel)
        self._reader: ArgumentReader = FunctionArguments(tool.key.name, tool.schema)
        if tool.key.kind == "custom":
            self._reader = CustomInput(tool.key.name, tool.schema, takes_patch=tool.takes_patch)
        self._shown: list[str] = []

    def has_run_long(self) -> bool:
        """Whether its arguments should now start to stream. It says so at most once."""
        written = self.written
        if not self._may_stream or written.size < LONG_ARGUMENTS or written.may_yet_nest():
            return False
        written.notice_repeats()
        self._may_stream = written.size < LONG_ARGUMENTS
        return not (self._may_stream or written.has_whole_arguments()) and self._reader.can_stream(written.arguments)

    def open_early(self) -> bool:
        """Opens its item before the reply has ended, if its arguments are whole and right. Returns whether it did."""
        if self.written.has_whole_arguments():
            self.read()
        if not self.arguments or (self.tool.strict and not self.arguments.is_valid):
            self.fault = None
            return False
        self._write(self.arguments)
        return True

    def stream(self, fragment: str) -> None:
        self._show(self._reader.feed(fragment))

    def read(self, *, may_be_cut: bool = False) -> None:
        """Reads the arguments once the reply has ended. Those that the token limit has cut are left unread."""
        self.written.notice_repeats()
        written = self.written.arguments
        if may_be_cut and not is_object(written):
            return
        try:
            if written.strip() in ("", "{}") and names.holds_arguments(self.written.name):
                raise InvalidArguments("they are inside the tool's name")
            arguments = self._reader.whole(written)
            if not arguments.text.startswith("".join(self._shown)):
                raise InvalidArguments("they were begun twice")
            if callable(self._form):
                self._form(arguments.text)
            self.arguments = arguments
        except InvalidArguments as fault:
            if self.tool.hosted:  # Its result will tell the model.
                self.arguments = Arguments(written, is_valid=True)
            else:
                self.fault = str(fault)

    def close(self) -> None:
        """Writes and closes its item, if the client runs it.

        Wrong arguments get no item. If they were streaming, they never get their end, so that no client can run them.
        """
        arguments = None if self.fault else self.arguments
        if not self.fault:
            self._write(arguments)
        if self.item:
            self._output.close(self.item, "completed" if arguments else "incomplete")

    def _write(self, arguments: Arguments | None) -> None:
        """Writes what the item still lacks of the arguments. With none, it writes those that were cut off."""
        if not callable(self._form):
            shown = "".join(self._shown)
            text = arguments.text if arguments else self._reader.cut_off(self.written.arguments)
            self._show(text[len(shown) :] if text.startswith(shown) else "")
        elif arguments and not self.item:  # Half a command or half a patch is never handed to a client.
            self._open(self._form(arguments.text))

    def _show(self, text: str) -> None:
        if isinstance(channel := self._form, Channel) and (text or not self.item):
            _, namespace, name = self.tool.key
            fields = {"name": name, channel.field: ""} | ({"namespace": namespace} if namespace else {})
            (self.item or self._open(fields)).write(channel, text)
            self._shown.append(text)

    def _open(self, fields: Json) -> OpenItem:
        kind = CLIENT_TOOL_KINDS[self.tool.key.kind]
        item = {"type": kind.item_type, "id": self._output.next_id(kind.id_prefix), "call_id": self.written.call_id}
        self.item = self._output.open(item | fields | {"status": "in_progress"})
        return self.item
