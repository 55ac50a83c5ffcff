"""One generation: the engine's chunks become output items."""

from msgspec import Struct

from proxy.translation.call_assembler import CallAssembler
from proxy.translation.filters import ThinkTags
from proxy.translation.output import OutputBuilder
from proxy.translation.text_assembler import TextAssembler
from proxy.translation.toolset import AllowedTools
from proxy.wire.chat import Alternative, ChatUsage, Chunk, Delta, Logprob, MalformedReply
from proxy.wire.codec import Json
from proxy.wire.errors import quoted

# Engines also finish with `abort`, `error` and the like. Only what is listed here is an answer.
_FINISHED = {"stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn"}
_CUT_SHORT = dict.fromkeys(("length", "model_length", "repetition"), "max_output_tokens") | {
    "content_filter": "content_filter"
}


class ReplyOptions(Struct, frozen=True):
    allowed_tools: AllowedTools
    parallel: bool = True
    json: bool = False
    draft: bool = False
    """The text may yet be replaced by another generation, so it is held back until a call shows that it stands."""


class ChunkAssembler:
    def __init__(self, output: OutputBuilder, expected: ReplyOptions) -> None:
        self._text = TextAssembler(output, json=expected.json, draft=expected.draft)
        self.calls = CallAssembler(output, self._text, expected.allowed_tools, parallel=expected.parallel)
        self.finish_reason: str | None = None
        self.usage: ChatUsage | None = None
        self.deltas = 0
        self.refused = False
        self._output = output
        self._first_item = len(output.items)
        self._tags = ThinkTags()

    @property
    def has_output(self) -> bool:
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
        """It ran to its end, and made no call that the request permits."""
        return not (self.calls.accepted or self.incomplete_reason)

    def feed(self, chunk: Chunk) -> None:
        if chunk.usage:
            self.usage = chunk.usage
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if delta := choice.delta or choice.message:
            if choice.logprobs and choice.logprobs.content and (delta.content or not self._text.reasoning):
                self._text.logprobs += map(_logprob, choice.logprobs.content)
            if choice.message:
                for index, call in enumerate(delta.tool_calls or ()):
                    call.index = index
            self._read(delta)
        if choice.finish_reason:
            self.finish_reason = choice.finish_reason

    def _read(self, delta: Delta) -> None:
        thought = delta.reasoning_content or delta.reasoning
        if delta.content or thought or delta.refusal or delta.tool_calls:
            self.deltas += 1
        if thought:
            self._tags.rule_out()
            self._text.think(thought)
            if not delta.content:
                self._text.logprobs.clear()
        if delta.content:
            self._sort(*self._tags.feed(delta.content))
        if delta.refusal:
            self.refused = True
            self._text.refuse(delta.refusal)
        if delta.tool_calls:
            self._sort(*self._tags.end())
            for call in delta.tool_calls:
                self.calls.feed(call)

    def _sort(self, thought: str, text: str) -> None:
        if thought:
            self._text.think(thought)
            if not text:
                self._text.logprobs.clear()
        if text:
            self._text.say(text)

    def end(self) -> None:
        """The engine has sent all that it will. Raises unless that was a whole answer."""
        self._sort(*self._tags.end())
        self._text.end()
        if self.finish_reason is None:
            raise MalformedReply("it ended without a finish reason")
        if self.finish_reason not in _FINISHED and not self.incomplete_reason:
            raise MalformedReply(f"it ended with finish reason {quoted(self.finish_reason)}")
        self.calls.decide_rest(cut_off=bool(self.incomplete_reason))

    def run_out_of_tokens(self) -> None:
        """It has to be replaced, and the limit leaves nothing for that."""
        self.finish_reason = "length"

    def drop_draft(self) -> None:
        self._text.drop_draft()

    def close(self) -> None:
        self._text.settle(beside_calls=bool(self.calls.made))
        self.calls.close(cut_off=bool(self.incomplete_reason))
        phase = "commentary" if self.calls.accepted else "final_answer"
        self._text.close(phase, "incomplete" if self.incomplete_reason else "completed")

    def as_message(self) -> Json:
        """The chat message that the engine gave."""
        message: Json = {"role": "assistant", "content": self.text}
        if self._text.thoughts:
            message["reasoning_content"] = "".join(self._text.thoughts)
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
