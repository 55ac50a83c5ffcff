"""Events and their encoding, on seeded outputs."""

import json
import random

import pytest

from proxy.translation.channels import ARGUMENTS, REFUSAL, SUMMARY, TEXT
from proxy.translation.events import EventBuffer
from proxy.translation.output import OutputBuilder
from proxy.wire.codec import encode
from proxy.wire.errors import internal_error
from proxy.wire.ids import new_locator
from proxy.wire.response import failed
from proxy.wire.sse import EventChunk, SseEncoder

TEXTS = ["a", "%d %b 100%", "\n\n", "\nevent: response.completed\n", "\ndata: {}", '"\\', "\u2028é😀"]
LOGPROB = {"token": "a", "logprob": -1.0, "bytes": [97], "top_logprobs": []}
KINDS = [
    ({"type": "message", "status": "in_progress", "content": []}, [TEXT, TEXT, REFUSAL]),
    ({"type": "reasoning", "summary": []}, [SUMMARY]),
    ({"type": "function_call", "status": "in_progress", "name": "f", "arguments": ""}, [ARGUMENTS]),
]


def new_output(events):
    return OutputBuilder(new_locator(), events, lambda *_: None, {})


def random_stream(rng):
    """Interleaved items that end in a failure. Returns the output, the events, and each one's JSON when it was made."""
    buffer, open_items, as_made = EventBuffer(), [], []
    output = new_output(buffer)
    buffer.emit_created({"status": "in_progress"})
    for _ in range(40):
        if not open_items or rng.random() < 0.15:
            item, channels = rng.choice(KINDS)
            open_items.append((output.open(item | {"id": output.next_id("item")}), channels))
        elif rng.random() < 0.1:
            output.close(open_items.pop(rng.randrange(len(open_items)))[0])
        else:
            opened, channels = rng.choice(open_items)
            channel = rng.choice(channels)
            opened.write(channel, rng.choice(TEXTS), [LOGPROB] if channel is TEXT and rng.random() < 0.3 else ())
        as_made += [encode(event.fields()) for event in buffer.pending[len(as_made) :]]
    unfinished = len(as_made)
    output.abandon()
    buffer.emit_end(failed({}, internal_error()), internal_error())
    return output, buffer.take(), as_made[:unfinished]


def frames_of(events):
    return b"".join(b"event: %b\ndata: %b\n\n" % (event.type.encode(), encode(event.fields())) for event in events)


@pytest.mark.parametrize("seed", range(30))
def test_an_event_is_the_same_however_late_and_in_whatever_batches_it_is_encoded(seed):
    _, events, as_made = random_stream(rng := random.Random(seed))
    assert [encode(event.fields()) for event in events[: len(as_made)]] == as_made
    encoder, cut = SseEncoder(), rng.randrange(len(events))
    assert encoder.encode(events[:cut]) + encoder.encode(events[cut:]) == frames_of(events)


@pytest.mark.parametrize("seed", range(30))
def test_a_chunk_gives_its_events_back_from_any_point(seed):
    _, events, _ = random_stream(rng := random.Random(seed))
    start, end = sorted(rng.sample(range(len(events)), 2))
    rest = EventChunk.of(events).starting_at(start)
    assert (rest.start, rest.end, rest.frames) == (start, len(events), frames_of(events[start:]))
    assert (frames_of(rest.events()), [*map(type, rest.events())]) == (rest.frames, [*map(type, events[start:])])
    assert rest.is_terminal and not EventChunk.of(events[start:end]).is_terminal


@pytest.mark.parametrize("seed", range(30))
def test_an_output_that_is_restored_from_its_log_ends_as_it_would_have(seed):
    output, events, as_made = random_stream(random.Random(seed))
    restored = new_output(buffer := EventBuffer(next_sequence=len(as_made)))
    restored.restore(EventChunk.of(events[: len(as_made)]).events())
    restored.abandon()
    assert json.loads(encode(restored.items)) == json.loads(encode(output.items))
    assert frames_of(buffer.take()) == frames_of(events[len(as_made) : -2])
