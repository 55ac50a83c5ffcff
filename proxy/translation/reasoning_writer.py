"""Writes the reasoning items of one generation: what the client is shown, and what is sealed for the model."""

from proxy.translation.entries import Reasoning
from proxy.translation.output import OpenItem, OutputBuilder
from proxy.translation.provider_state import ProviderState, StateFields
from proxy.wire.chat import CallDelta, Delta


class ReasoningWriter:
    """Takes a generation's reasoning and its provider's state. An item opens when there is something to put in it.

    State is sealed into a reasoning item because clients return its `encrypted_content`, and drop fields that they do
    not know. Call `close` before a message or a call opens, and at the end of the reply.
    """

    def __init__(self, output: OutputBuilder) -> None:
        self.item: OpenItem | None = None
        """The reasoning item that is open."""
        self._output = output
        self._channel = output.reasoning_channel
        self._texts: list[str] = []
        self._message = StateFields()
        self._calls: dict[str, StateFields] = {}
        self._unsealed_fields: set[str] = set()
        self._has_unsealed_calls = False

    @property
    def is_shown(self) -> bool:
        """Whether the client may read the reasoning."""
        return self._channel is not None

    def write(self, text: str) -> None:
        item = self.item or self._open()
        self._texts.append(text)
        if self._channel:
            item.write(self._channel, text)

    def keep_state(self, delta: Delta) -> None:
        """Takes the state that a delta has for the message."""
        self._unsealed_fields.update(self._message.feed(delta))

    def keep_call_state(self, call_id: str, delta: CallDelta) -> None:
        """Takes the first delta of each call and any that has state, with the id that the call has in the output."""
        if call_id not in self._calls:
            self._calls[call_id] = StateFields()
        if self._calls[call_id].feed(delta):
            self._has_unsealed_calls = True

    def close(self) -> None:
        """Closes the open item. State that has no item to go in gets one with no text."""
        if self.item or self._unsealed_fields or self._has_unsealed_calls:
            self._output.close(self.item or self._open())
            self.item = None

    def _open(self) -> OpenItem:
        self.item = self._output.open_reasoning(self._take_unsealed)
        return self.item

    def _take_unsealed(self) -> Reasoning:
        """What no earlier item has sealed. A field that has grown is sealed whole again, and the later item counts."""
        message = {name: value for name, value in self._message.whole().items() if name in self._unsealed_fields}
        calls = {call_id: fields.whole() for call_id, fields in self._calls.items()} if self._has_unsealed_calls else {}
        state = ProviderState(self._output.model, message, calls) if message or calls else None
        reasoning = Reasoning("".join(self._texts), state)
        self._texts, self._unsealed_fields, self._has_unsealed_calls = [], set(), False
        return reasoning
