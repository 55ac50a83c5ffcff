"""Turns the chunks of one generation into output items."""

from msgspec import Struct

from proxy.translation.call_assembler import CallAssembler
from proxy.translation.filters import ThinkTagSplitter
from proxy.translation.output import OutputBuilder
from proxy.translation.text_assembler import TextAssembler
from proxy.translation.toolset import AllowedTools
from proxy.wire.chat import Alternative, ChatUsage, Chunk, Delta, Logprob, MalformedReply, state_of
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
        self._output = output
        self._first_item = len(output.items)
        self._tags = ThinkTagSplitter()

    @property
    def has_output(self) -> bool:
        """Whether it has opened an output item, after which the request cannot be sent again."""
        return len(self._output.items) > self._first_item

    @property
    def text(self) -> str:
        return "".join(self._text.texts)

    @property
    def incomplete_reason(self) -> str | None:
        """Why the answer is incomplete, if it is."""
        return _CUT_SHORT.get(self.finish_reason or "")

    @property
    def is_text(self) -> bool:
        """Whether it ran to its end without a call that the request allows."""
        return not (self.calls.accepted or self.incomplete_reason)

    def feed(self, chunk: Chunk) -> None:
        if chunk.usage:
            self.usage = chunk.token_counts()
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if delta := choice.delta or choice.message:
            if choice.logprobs and choice.logprobs.content and (delta.content or not self._text.reasoning.item):
                self._text.logprobs += map(_logprob, choice.logprobs.content)
            if choice.message:
                for index, call in enumerate(delta.tool_calls or ()):
                    call.index = index
            self._read(delta)
        if choice.finish_reason:
            self.finish_reason = choice.finish_reason

    def _read(self, delta: Delta) -> None:
        if any(state_of(delta)):
            self._text.reasoning.keep_state(delta)
        reasoning = delta.reasoning_content or delta.reasoning
        if delta.content or reasoning or delta.refusal or delta.tool_calls:
            self.deltas += 1
        if reasoning:
            self._tags.disable()
            self._text.add_reasoning(reasoning)
            if not delta.content:
                self._text.logprobs.clear()
        if delta.content:
            self._add(*self._tags.feed(delta.content))
        if delta.refusal:
            self.refused = True
            self._text.add_refusal(delta.refusal)
        if delta.tool_calls:
            self._add(*self._tags.end())
            for call in delta.tool_calls:
                self.calls.feed(call)

    def _add(self, reasoning: str, text: str) -> None:
        if reasoning:
            self._text.add_reasoning(reasoning)
            if not text:
                self._text.logprobs.clear()
        if text:
            self._text.add_text(text)

    def end(self) -> None:
        """Takes the end of the engine's stream. Raises MalformedReply unless the answer was whole."""
        self._add(*self._tags.end())
        self._text.end()
        if self.finish_reason is None:
            raise MalformedReply("it ended without a finish reason")
        if self.finish_reason not in _FINISHED and not self.incomplete_reason:
            raise MalformedReply(f"it ended with finish reason {quoted(self.finish_reason)}")
        self.calls.decide_rest(cut_off=bool(self.incomplete_reason))

    def run_out_of_tokens(self) -> None:
        """Marks the reply as cut off, when it should be replaced and `max_output_tokens` leaves no room."""
        self.finish_reason = "length"

    def drop_draft(self) -> None:
        """Discards the text that was held back."""
        self._text.drop_draft()

    def close(self) -> None:
        """Writes any text that was held back, and closes the reply's items."""
        self._text.release_held(beside_calls=bool(self.calls.made))
        self.calls.close(cut_off=bool(self.incomplete_reason))
        phase = "commentary" if self.calls.accepted else "final_answer"
        self._text.close(phase, "incomplete" if self.incomplete_reason else "completed")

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


def _alternative(token: Alternative) -> Json:
    logprob = -9999.0 if token.logprob is None else token.logprob
    return {"token": token.token, "logprob": logprob, "bytes": token.bytes or list(token.token.encode())}


def _logprob(token: Logprob) -> Json:
    return _alternative(token) | {"top_logprobs": [_alternative(other) for other in token.top_logprobs or ()]}
