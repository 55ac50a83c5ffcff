"""Turns the chunks of one generation into output items."""

from msgspec import Struct

from proxy.translation.call_assembler import CallAssembler
from proxy.translation.output import OutputBuilder
from proxy.translation.repair.markup_scanner import Ending, MarkupScanner
from proxy.translation.repair.quoting import IsInPrompt
from proxy.translation.repair.reasoning_splitter import Piece, ReasoningSplitter
from proxy.translation.repair.slips import Slip
from proxy.translation.text_assembler import TextAssembler
from proxy.translation.toolset import AllowedTools
from proxy.wire.chat import ChatUsage, Chunk, Delta, MalformedReply, state_of
from proxy.wire.codec import Json
from proxy.wire.errors import quoted

# Engines also finish with `abort`, `error` and the like. Only what is listed here is an answer.
_FINISHED = {"stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn"}
_CUT_SHORT = dict.fromkeys(("length", "model_length", "repetition"), "max_output_tokens") | {
    "content_filter": "content_filter"
}


class ReplyOptions(Struct, frozen=True):
    """How a generation's chunks are to be read: which calls are allowed, and what its text is."""

    allowed_tools: AllowedTools
    parallel: bool = True
    json: bool = False
    draft: bool = False
    """The text may yet be replaced by another generation, so it is held back until a call shows that it stands."""
    bare_calls: bool = True
    """An answer that is only a call's JSON is a call. It is not where the caller asked for JSON of that shape."""
    is_in_prompt: IsInPrompt = lambda *_: False


class ChunkAssembler:
    """An engine's reply to one chat request. It is fed chunks, and writes reasoning, text and calls to the output.

    `end` is called when the engine has sent all, and `close` once it is known that the reply stands.
    """

    def __init__(self, output: OutputBuilder, expected: ReplyOptions) -> None:
        self._text = TextAssembler(output, json=expected.json, draft=expected.draft)
        self.calls = CallAssembler(output, self._text, expected.allowed_tools, parallel=expected.parallel)
        self.finish_reason: str | None = None
        self.usage: ChatUsage | None = None
        self.deltas = 0
        self.refused = False
        self.has_unreadable_call = False
        """The model began a call that neither the engine nor the gateway can read."""
        self.complaint = ""
        """What the engine said of that call, if anything."""
        self._output = output
        self._expected = expected
        self._first_item = len(output.items)
        self._splitter = ReasoningSplitter(expected.is_in_prompt)
        self._text_scanner = self._new_scanner(bare=expected.bare_calls and not expected.json)
        self._reasoning_scanner: MarkupScanner | None = None

    def _new_scanner(self, *, bare: bool = False, last: bool = False) -> MarkupScanner | None:
        allowed = self._expected.allowed_tools
        return MarkupScanner(allowed, self._expected.is_in_prompt, bare=bare, last=last) if allowed.tools else None

    @property
    def has_output(self) -> bool:
        """Whether it has opened an output item, after which the request cannot be sent again."""
        return len(self._output.items) > self._first_item

    @property
    def text(self) -> str:
        return "".join(self._text.texts)

    @property
    def has_reasoning(self) -> bool:
        return not all(map(str.isspace, self._text.reasoning_texts))

    @property
    def incomplete_reason(self) -> str | None:
        """Why the answer is incomplete, if it is."""
        return _CUT_SHORT.get(self.finish_reason or "")

    @property
    def is_text(self) -> bool:
        """Whether it ran to its end without a call that the request allows."""
        return not (self.calls.accepted or self.incomplete_reason)

    @property
    def repairs(self) -> list[Slip]:
        """The slips that were mended in it."""
        return self.calls.repairs + [Slip.REASONING_AS_TEXT] * self._splitter.has_split

    def start_in_reasoning(self, opener: str) -> None:
        """Says that the prompt ends with this tag, so that the reply's text is reasoning until the tag is closed."""
        if not self._expected.json:  # A grammar lets the model write no closer.
            self._splitter.assume_open(opener)

    def feed(self, chunk: Chunk) -> None:
        if chunk.usage:
            self.usage = chunk.token_counts()
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if choice.finish_reason:
            self.finish_reason = choice.finish_reason
        if delta := choice.delta or choice.message:
            if choice.logprobs and choice.logprobs.content:
                self._text.logprobs.add(choice.logprobs.content)
            self._read(delta, is_streamed=choice.delta is not None)

    def _read(self, delta: Delta, *, is_streamed: bool) -> None:
        if any(state_of(delta)):
            self._text.reasoning.keep_state(delta)
        reasoning = delta.reasoning_content or delta.reasoning
        if delta.content or reasoning or delta.refusal or delta.tool_calls:
            self.deltas += 1
        if reasoning:
            self._splitter.note_parser()
            self._add_reasoning(reasoning)
            if not delta.content:
                self._text.logprobs.tokens.clear()
        if delta.content and self._splitter.is_plain:
            self._add_text(delta.content)
        elif delta.content:
            self._add(self._splitter.feed(delta.content, is_all=not (is_streamed or self.incomplete_reason)))
        if delta.refusal:
            self.refused = True
            self._text.add_refusal(delta.refusal)
        if delta.tool_calls:
            if not self.calls.made:
                self._end_text(beside_calls=True)
            for index, call in enumerate(delta.tool_calls):
                if not is_streamed:
                    call.index = index
                self.calls.feed(call, is_streamed=is_streamed)

    def _add(self, pieces: list[Piece]) -> None:
        for is_reasoning, text in pieces:
            (self._add_reasoning if is_reasoning else self._add_text)(text)

    def _add_reasoning(self, text: str) -> None:
        if scanner := self._reasoning_scanner or self._new_scanner(last=True):
            self._reasoning_scanner, text = scanner, scanner.feed(text)
        if text:
            self._text.add_reasoning(text)

    def _add_text(self, text: str) -> None:
        if self._reasoning_scanner and not text.isspace():
            self._end_reasoning()
        if text := self._text_scanner.feed(text) if self._text_scanner else text:
            self._text.add_text(text)

    def _end_reasoning(self) -> None:
        """The reply does not end of itself in its reasoning, so any call in that was a draft."""
        if self._reasoning_scanner and (held := self._reasoning_scanner.give_up()):
            self._text.add_reasoning(held)
        self._reasoning_scanner = None

    def _end_text(self, *, beside_calls: bool) -> None:
        cut_off = bool(self.incomplete_reason)
        self._add(self._splitter.end(cut_off=cut_off))
        if beside_calls or cut_off:
            self._end_reasoning()
        ending = Ending.CUT_OFF if cut_off else Ending.BESIDE_CALLS if beside_calls else Ending.FINISHED
        if self._text_scanner and (rest := self._text_scanner.end(ending)):
            self._text.add_text(rest)

    def end(self) -> None:
        """Takes the end of the engine's stream. Raises MalformedReply unless the answer was whole."""
        cut_off = bool(self.incomplete_reason)
        self._end_text(beside_calls=bool(self.calls.made))
        if self._reasoning_scanner and (rest := self._reasoning_scanner.end(Ending.FINISHED)):
            self._text.add_reasoning(rest)
        self._text.end()
        if self.finish_reason is None:
            raise MalformedReply("it ended without a finish reason")
        if self.finish_reason not in _FINISHED and not cut_off:
            raise MalformedReply(f"it ended with finish reason {quoted(self.finish_reason)}")
        self._take_calls(self._text_scanner, Slip.CALL_AS_TEXT)
        self._take_calls(self._reasoning_scanner, Slip.CALL_IN_REASONING)
        self.calls.end(cut_off=cut_off)
        if self.finish_reason == "tool_calls" and self._expected.allowed_tools.tools and not self.calls.made:
            self.has_unreadable_call = True  # The engine's parser has swallowed it.

    def _take_calls(self, scanner: MarkupScanner | None, slip: Slip) -> None:
        if scanner and scanner.is_broken:
            self.has_unreadable_call = not self.calls.made
        elif scanner and scanner.calls:
            self.calls.add_written(scanner.calls)
            self.calls.repairs.append(slip)

    def break_off(self, complaint: str) -> None:
        """Ends a reply that the engine gave up, because it could not parse the model's call."""
        self.finish_reason, self.has_unreadable_call, self.complaint = "stop", True, complaint
        self.calls.discard()

    def run_out_of_tokens(self) -> None:
        """Marks the reply as cut off, when it should be replaced and `max_output_tokens` leaves no room."""
        self.finish_reason = self.finish_reason if self.incomplete_reason else "length"

    def drop_draft(self) -> None:
        """Discards the text that was held back."""
        self._text.drop_draft()

    def close(self, *, is_last: bool = True) -> None:
        """Writes what was held back, and closes the reply's items. One that is not the last has no final answer."""
        self._text.release_held()
        phase = "final_answer" if is_last and not self.calls.accepted else "commentary"
        self._text.close(phase, "incomplete" if self.incomplete_reason else "completed")
        self.calls.close()

    def as_message(self) -> Json:
        """The chat message that the engine gave."""
        message: Json = {"role": "assistant", "content": self.text}
        if self._text.reasoning_texts and self._text.reasoning.is_shown:
            message["reasoning_content"] = "".join(self._text.reasoning_texts)
        if self.calls.made:
            message["tool_calls"] = [
                {"id": call.call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.calls.made
            ]
        return message
