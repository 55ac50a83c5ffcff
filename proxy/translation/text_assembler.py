"""Writes the reasoning and the text of one generation as output items."""

import re

from proxy.translation.channels import REFUSAL, TEXT
from proxy.translation.logprobs import PendingLogprobs
from proxy.translation.output import OpenItem, OutputBuilder
from proxy.translation.reasoning_writer import ReasoningWriter
from proxy.translation.repair.json_fence import JsonFenceStripper

_BLANK_LINES = re.compile(r"\A\s*\n")
"""A reasoning parser leaves these before the answer. The first line keeps its indent."""


class TextAssembler:
    """The reasoning item and the message of one generation. Each opens when there is something to put in it.

    With `json`, a Markdown fence around the text is removed. With `draft`, the text is held back until `release_held`.
    """

    def __init__(self, output: OutputBuilder, *, json: bool, draft: bool) -> None:
        self.texts: list[str] = []
        self.reasoning_texts: list[str] = []
        self.logprobs = PendingLogprobs()
        self.reasoning = ReasoningWriter(output)
        self._message: OpenItem | None = None
        self._output = output
        self._holding = draft
        self._fence = JsonFenceStripper() if json else None
        self._held: list[str] = []
        self._blanks: list[str] = []
        self._has_begun = False
        """The message has text that is not blank."""
        self._reasoning_written = 0

    def add_reasoning(self, text: str) -> None:
        self.reasoning_texts.append(text)
        if self.logprobs.tokens:
            self.logprobs.skip_reasoning(text, may_be_absent=len(self.reasoning_texts) == 1 and self.reasoning.is_shown)
        if self.reasoning.item is None:
            if text.isspace():
                return
            text = "".join(self.reasoning_texts[self._reasoning_written :])
        self._reasoning_written = len(self.reasoning_texts)
        self.reasoning.write(text)

    def add_text(self, text: str) -> None:
        if self._fence and not (text := self._fence.feed(text)):
            return
        if not self._has_begun:
            self._blanks.append(text)
            if text.isspace():  # It opens no message: engines put it beside calls.
                return
            text, self._blanks, self._has_begun = _BLANK_LINES.sub("", "".join(self._blanks), count=1), [], True
        self.texts.append(text)
        if self._holding:
            self._held.append(text)
        else:
            self._write(text)

    def add_refusal(self, text: str) -> None:
        self._open_message().write(REFUSAL, text)

    def _write(self, text: str) -> None:
        logprobs = self.logprobs.take(text) if self.logprobs.tokens else ()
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

    def release_held(self) -> None:
        """Writes the text that was held back, and holds no more."""
        if self._held:
            self._write("".join(self._held))
        self._holding, self._held = False, []

    def close(self, phase: str, status: str = "completed") -> None:
        if self._message:
            self._message.item["phase"] = phase
            self._output.close(self._message, status)
            self._message, self._has_begun = None, False
        self.reasoning.close()
