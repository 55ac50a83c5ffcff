"""Reading JSON and streams takes work in proportion to their size."""

import json
import random
import tracemalloc

import pytest

from proxy.wire import chat
from proxy.wire.codec import replace_lone_surrogates


def test_only_lone_surrogates_are_replaced():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices(["\ud83d", "\ude00", "\\", "ud83d", '"', "é", "\n"], k=rng.randint(0, 6)))
        mended = replace_lone_surrogates(json.dumps(text).encode())
        assert json.loads(mended) == text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@pytest.mark.parametrize("escape", [rb"\\", rb"\ud83d", rb"\ud83d\ude00"])
def test_mending_holds_nothing_for_each_escape(escape):
    document = escape * 100_000
    tracemalloc.start()
    try:
        replace_lone_surrogates(document)
        assert tracemalloc.get_traced_memory()[1] < 3 * len(document) + 1_000_000  # Other threads allocate too.
    finally:
        tracemalloc.stop()


def test_an_event_of_many_lines_is_not_decoded_for_each(monkeypatch):
    decoded, read_chunk = [], chat.read_chunk
    monkeypatch.setattr(chat, "read_chunk", lambda document: decoded.append(document) or read_chunk(document))
    event = b'data: {"choices": [\n' + b"data: {},\n" * 999 + b"data: {}]}\n\n"
    assert [len(chunk.choices) for chunk in chat.ChunkReader().feed(event * 2)] == [1000, 1000]
    assert len(decoded) == 4


def test_an_event_cannot_grow_without_end(monkeypatch):
    monkeypatch.setattr(chat, "MAX_CHUNK", 100)
    with pytest.raises(chat.MalformedReply, match="an event of over"):
        list(chat.ChunkReader().feed(b"data: [\n" * 200))
