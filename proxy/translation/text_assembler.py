"""The reasoning and the text of one generation, as items that open when there is something to put in them."""

from proxy.translation.channels import REFUSAL, SUMMARY, TEXT
from proxy.translation.filters import JsonFence
from proxy.translation.output import OpenItem, OutputBuilder
from proxy.wire.codec import Json


class TextAssembler:
    def __init__(self, output: OutputBuilder, *, json: bool, draft: bool) -> None:
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.logprobs: list[Json] = []
        """Those of text that has not been written yet."""
        self.reasoning: OpenItem | None = None
        self._message: OpenItem | None = None
        self._output = output
        self._holding = draft
        self._fence = JsonFence() if json else None
        self._held: list[str] = []
        self._thoughts_written = 0

    def think(self, text: str) -> None:
        self.thoughts.append(text)
        if self.reasoning is None:
            if text.isspace():
                return
            self.reasoning = self._output.open({"type": "reasoning", "id": self._output.next_id("rs"), "summary": []})
            text = "".join(self.thoughts[self._thoughts_written :])
        self._thoughts_written = len(self.thoughts)
        self.reasoning.write(SUMMARY, text)

    def say(self, text: str) -> None:
        if self._fence and not (text := self._fence.feed(text)):
            return
        self.texts.append(text)
        # Whitespace alone opens no message: engines put it beside calls.
        if self._holding or (not self._message and text.isspace()):
            self._held.append(text)
        else:
            self._release(text)

    def refuse(self, text: str) -> None:
        self._open_message().write(REFUSAL, text)

    def _release(self, text: str) -> None:
        if self._held:
            text, self._held = "".join(self._held) + text, []
        logprobs, self.logprobs = self.logprobs, []
        (self._message or self._open_message()).write(TEXT, text, logprobs)

    def _open_message(self) -> OpenItem:
        if self._message is None:
            self._close_reasoning()
            item_id = self._output.next_id("msg")
            item = {"type": "message", "id": item_id, "role": "assistant", "status": "in_progress", "content": []}
            self._message = self._output.open(item)
        return self._message

    def _close_reasoning(self) -> None:
        if self.reasoning:
            self._output.close(self.reasoning)
            self.reasoning = None

    def end(self) -> None:
        if fence := self._fence:
            self._fence = None
            if rest := fence.end():
                self.say(rest)

    def drop_draft(self) -> None:
        self._held = []

    def settle(self, *, beside_calls: bool) -> None:
        """What was held back stands."""
        if (held := "".join(self._held)).strip() or (held and not beside_calls):
            self._release("")
        self._holding, self._held = False, []

    def close(self, phase: str, status: str = "completed") -> None:
        if self._message:
            self._message.item["phase"] = phase
            self._output.close(self._message, status)
            self._message = None
        self._close_reasoning()
