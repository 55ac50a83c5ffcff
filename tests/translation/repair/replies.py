"""Reads scripted replies in every way that an engine may deliver them."""

import json
import random

from proxy.translation.chunk_assembler import ChunkAssembler, ReplyOptions
from proxy.translation.output import OutputBuilder
from proxy.wire.chat import read_chunk
from tests.translation.pure import cut_at_random, toolset_of

FIELDS = {
    "q": {"type": "string"},
    "n": {"type": "integer"},
    "tags": {"type": "array", "items": {"type": "string"}},
}
LOOKUP = {"type": "function", "name": "lookup", "parameters": {"type": "object", "properties": FIELDS}}
TERN = ("lookup", {"q": "tern"})


class Reply:
    """What the client gets of some deltas. A step is text or a delta."""

    def __init__(self, steps, finish="stop", *, tools=(LOOKUP,), whole=False, opener=None, logprobs=None, **options):
        output = OutputBuilder.discarded()
        self.assembler = ChunkAssembler(output, ReplyOptions(toolset_of(tools).allowed_tools("auto"), **options))
        if opener:
            self.assembler.start_in_reasoning(opener)
        for number, step in enumerate(steps):
            delta = {"content": step} if isinstance(step, str) else step
            choice = {"message": delta, "finish_reason": finish} if whole else {"delta": delta}
            if logprobs:
                choice["logprobs"] = {"content": [{"token": token, "logprob": -1} for token in logprobs[number]]}
            self._feed(choice)
        self.opened_early = [item["type"] for item in output.items]
        self.text_so_far = self.assembler.text
        self._feed({"delta": {}, "finish_reason": finish})
        self.assembler.end()
        self.assembler.close()
        self.items, self.repairs = output.items, self.assembler.repairs

    def _feed(self, choice):
        self.assembler.feed(read_chunk(json.dumps({"choices": [choice]}).encode()))

    def _of(self, kind):
        return [item for item in self.items if item["type"] == kind]

    @property
    def parts(self):
        return [part for item in self._of("message") for part in item["content"]]

    @property
    def text(self):
        return "".join(part["text"] for part in self.parts)

    @property
    def reasoning(self):
        return "".join(part["text"] for item in self._of("reasoning") for part in item["summary"])

    @property
    def calls(self):
        done = [item for item in self._of("function_call") if item["status"] == "completed"]
        return [(item["name"], json.loads(item["arguments"])) for item in done]

    @property
    def faults(self):
        return [call.fault for call in self.assembler.calls.accepted if call.fault]


def however_cut(text, finish="stop", field="content", **options):
    """The reply for a text that is not streamed, that comes in one delta, by the character, and cut at random."""
    rng = random.Random(0)
    yield Reply([{field: text}], finish, whole=True, **options)
    for pieces in ([text], text, *(cut_at_random(text, rng) for _ in range(4))):
        yield Reply([{field: piece} for piece in pieces], finish, **options)
