"""Drives the translation with no server: items to messages, and an engine's bytes to events."""

import copy
import cProfile
import json
from itertools import pairwise

from proxy.tools.registry import HOSTED_TOOLS
from proxy.translation.chunk_assembler import ChunkAssembler, ReplyOptions
from proxy.translation.controls import oldest_first
from proxy.translation.events import EventBuffer
from proxy.translation.lowering import lower
from proxy.translation.output import OutputBuilder
from proxy.translation.tool_changes import ToolChanges
from proxy.translation.toolset import Toolset
from proxy.translation.transcript import Transcript
from proxy.wire.chat import ChunkReader
from proxy.wire.codec import validate
from proxy.wire.ids import Locator
from proxy.wire.items import fill_type
from proxy.wire.sse import SseEncoder
from tests.support.client import WEATHER
from tests.support.engine import sse


def entries_of(items):
    items = copy.deepcopy(items)
    for item in items:
        fill_type(item)
    return [entry for item in validate(HOSTED_TOOLS.items_adapter, items, "input") for entry in lower(item, "input")]


def messages_in(transcript, instructions=None):
    """Also checks that the encoded messages, which are what an engine gets, say the same."""
    prompt = transcript.prompt(instructions)
    assert json.loads(b"[%b]" % b",".join(prompt.encoded)) == prompt.messages
    return prompt.messages


def messages_of(items, instructions=None):
    return messages_in(Transcript().extend(entries_of(items)), instructions)


def toolset_of(tools, history=()):
    control_items = Transcript().extend(entries_of(list(history))).control_items
    changes = ToolChanges()
    changes.declare(validate(HOSTED_TOOLS.tools_adapter, list(tools), "tools"))
    for control in oldest_first(control_items.declarations):
        changes.apply(control.item)
    return Toolset(changes.tools())


def stream_bytes(steps, finish="stop"):
    """Each step is text or a delta."""
    deltas = ({"content": step} if isinstance(step, str) else step for step in steps)
    return b"".join(map(sse, deltas)) + sse({}, finish) + b"data: [DONE]\n\n"


def read_reply(reads, tools=(WEATHER,), **expected):
    """The output items and the events that these reads from an engine give."""
    events, reader = EventBuffer(), ChunkReader()
    output = OutputBuilder(Locator("0" * 16, "1" * 32), events, lambda *_: None, {})
    reply = ChunkAssembler(output, ReplyOptions(toolset_of(tools).allowed_tools("auto"), **expected))
    for data in reads:
        for chunk in reader.feed(data):
            reply.feed(chunk)
    reply.end()
    reply.close()
    frames = SseEncoder().encode(events.take()).split(b"\n\n")[:-1]
    return output.items, [json.loads(frame.partition(b"data: ")[2]) for frame in frames]


def output_of(steps, finish="stop", **options):
    return read_reply([stream_bytes(steps, finish)], **options)[0]


def more_arguments(text, index=0, **more):
    return {"tool_calls": [{"index": index, "function": {"arguments": text}, **more}]}


def cut_at_random(whole, rng):
    """Any sequence, in pieces that are all tiny or mostly long."""
    chance = rng.choice((0.05, 0.3, 1))
    cuts = [0, *(at for at in range(1, len(whole)) if rng.random() < chance), len(whole)]
    return [whole[start:end] for start, end in pairwise(cuts)]


def calls_made(function, *arguments):
    """A measure of work that does not depend on the machine."""
    with cProfile.Profile() as profile:
        function(*arguments)
    return sum(entry.callcount for entry in profile.getstats())
