"""Writes the reasoning and the text of one generation as output items."""

from proxy.translation.channels import REFUSAL, TEXT
from proxy.translation.filters import JsonFenceStripper
from proxy.translation.output import OpenItem, OutputBuilder
from proxy.translation.reasoning_writer import ReasoningWriter
from proxy.wire.codec import Json


class TextAssembler:
    """The reasoning item and the message of one generation. Each opens when there is something to put in it.

    With `json`, a Markdown fence around the text is removed. With `draft`, the text is held back until `release_held`.
    """

    def __init__(self, output: OutputBuilder, *, json: bool, draft: bool) -> None:
        self.texts: list[str] = []
        self.reasoning_texts: list[str] = []
        self.logprobs: list[Json] = []
        """The logprobs of text that has not been written yet."""
        self.reasoning = ReasoningWriter(output)
        self._message: OpenItem | None = None
        self._output = output
        self._holding = draft
        self._fence = JsonFenceStripper() if json else None
        self._held: list[str] = []
        self._reasoning_written = 0

    def add_reasoning(self, text: str) -> None:
        self.reasoning_texts.append(text)
        if self.reasoning.item is None:
            if text.isspace():
                return
            text = "".join(self.reasoning_texts[self._reasoning_written :])
        self._reasoning_written = len(self.reasoning_texts)
        self.reasoning.write(text)

    def add_text(self, text: str) -> None:
        if self._fence and not (text := self._fence.feed(text)):
            return
        self.texts.append(text)
        # Whitespace alone opens no message: engines put it beside calls.
        if self._holding or (not self._message and text.isspace()):
            self._held.append(text)
        else:
            self._release(text)

    def add_refusal(self, text: str) -> None:
        self._open_message().write(REFUSAL, text)

    def _release(self, text: str) -> None:
        if self._held:
            text, self._held = "".join(self._held) + text, []
        logprobs, self.logprobs = self.logprobs, []
        (self._message or self._open_message()).write(TEXT, text, logprobs)

    def _open_message(self) -> OpenItem:
        if self._message is None:
            self.reasoning.close()
            item_id = self._output.next_id("msg")
            item = {"type": "message", "id": item_id, "role": "assistant", "status": "in_progress", "content": []}
            self._message = self._output.open(item)
        return self._message

    def end(self) -> None:
        if fence := self._fence:
            self._fence = None
            if rest := fence.end():
                self.add_text(rest)

    def drop_draft(self) -> None:
        self._held = []

    def release_held(self, *, beside_calls: bool) -> None:
        """Writes the text that was held back, and holds no more. Whitespace beside calls is dropped."""
        if (held := "".join(self._held)).strip() or (held and not beside_calls):
            self._release("")
        self._holding, self._held = False, []

    def close(self, phase: str, status: str = "completed") -> None:
        if self._message:
            self._message.item["phase"] = phase
            self._output.close(self._message, status)
            self._message = None
        self.reasoning.close()
