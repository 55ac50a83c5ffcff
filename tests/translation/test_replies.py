"""An engine's chunks become output items."""

import json
import random
import tracemalloc

import pytest

from proxy.translation.repair.json_fence import JsonFenceStripper
from proxy.translation.repair.reasoning_splitter import ReasoningSplitter
from proxy.wire.chat import MalformedReply
from tests.support.client import WEATHER
from tests.support.engine import call, sse, thought
from tests.translation.pure import cut_at_random, more_arguments, output_of, read_reply, stream_bytes

RUN = {"type": "custom", "name": "run"}


def gist(item):
    if item["type"] == "reasoning":
        return f"thinks {item['summary'][0]['text']}"
    if item["type"] == "message":
        return f"{item['phase']} " + "|".join(part.get("text", part.get("refusal")) for part in item["content"])
    return f"{item['name']} {item.get('arguments', item.get('input'))}"


def named(name, **more):
    return {"tool_calls": [{"function": {"name": name}, **more}]}


REPLIES = {
    "text then a stop": (["a", "b"], ["final_answer ab"]),
    "text then a call": (["a", call("weather")], ["commentary a", "weather {}"]),
    "text after a call": ([call("weather"), "a"], ["commentary a", "weather {}"]),
    "whitespace beside a call": (["\n\n", call("weather"), "\n"], ["weather {}"]),
    "blank lines before the answer": (["\n", " \n", " a\n"], ["final_answer  a\n"]),
    "nothing at all": ([{"role": "assistant", "content": None}], []),
    "both reasoning names": ([{"reasoning": "a", "reasoning_content": "a"}, "b"], ["thinks a", "final_answer b"]),
    "reasoning and text in one delta": ([thought("a") | {"content": "b"}], ["thinks a", "final_answer b"]),
    "think tags": (["<thi", "nk>a</th", "ink>\n\nb"], ["thinks a", "final_answer b"]),
    "empty think tags": (["<think>\n\n</think>\n\nb"], ["final_answer b"]),
    "think tags before a call": (["<think>a</think>", call("weather")], ["thinks a", "weather {}"]),
    "a later tag is text": (["a ", "<think>b</think>"], ["final_answer a <think>b</think>"]),
    "a tag after parsed reasoning is text": ([thought("a"), "<think>"], ["thinks a", "final_answer <think>"]),
    "half a tag is text": (["<thi"], ["final_answer <thi"]),
    "a refusal": (["a", {"refusal": "N"}, {"refusal": "o"}], ["final_answer a|No"]),
    "no arguments": ([call("weather", "")], ["weather {}"]),
    "arguments as an object": ([named("weather", index=0), more_arguments({"a": 1})], ['weather {"a":1}']),
    "a name in pieces": ([named("wea", index=0), named("ther", index=0), more_arguments("{}")], ["weather {}"]),
    "a head on every delta": ([call("weather", '{"a"'), call("weather", ":1}")], ['weather {"a":1}']),
    "an id with no index": ([call("weather", '{"a"'), more_arguments(":1}", None, id="call_1")], ['weather {"a":1}']),
    "interleaved calls": (
        [call("weather", '{"a"'), call("run", '{"input', "2", 1), more_arguments(":1}"), more_arguments('":"b"}', 1)],
        ['weather {"a":1}', "run b"],
    ),
    "a new id at the same index": (
        [call("weather"), call("weather", '{"a":2}', "2")],
        ["weather {}", 'weather {"a":2}'],
    ),
    "whole calls with no id": ([call("weather", "{}", None)] * 2, ["weather {}"] * 2),
    "two calls with one id": (
        [call("weather", {"a": 1}), call("weather", {"a": 2})],
        ['weather {"a": 1}', 'weather {"a": 2}'],
    ),
    "a whole call repeated": ([call("weather")] * 2, ["weather {}"]),
    "whitespace after whole arguments": ([call("weather"), call("weather", "\n")], ["weather {}\n"]),
    "an unknown tool, for the client to refuse": ([call("launch")], ["launch {}"]),
    "a second closer is text": ([" <think>a < b</think>c</think>"], ["thinks a < b", "final_answer c</think>"]),
    "a block that is never closed": (["<think>a</th"], ["thinks a</th"]),
}


@pytest.mark.parametrize(("steps", "expected"), REPLIES.values(), ids=REPLIES)
def test_output_items(steps, expected):
    items = output_of(steps, tools=[WEATHER, RUN])
    assert list(map(gist, items)) == expected
    call_ids = [item["call_id"] for item in items if "call_id" in item]
    assert all(call_ids) and len(set(call_ids)) == len(call_ids)


@pytest.mark.parametrize("steps", [steps for steps, _ in REPLIES.values()], ids=REPLIES)
def test_events_do_not_depend_on_how_bytes_are_split(steps):
    rng, data = random.Random(0), stream_bytes([*steps, "東\u2028😀\x85"])
    whole = read_reply([data], [WEATHER, RUN])
    for _ in range(5):
        reads = cut_at_random(data, rng)
        again = read_reply(reads, [WEATHER, RUN])
        assert without_call_ids(again) == without_call_ids(whole)


def without_call_ids(value):
    """The gateway makes up a random one where the engine's cannot be used."""
    return json.loads(json.dumps(value), object_hook=lambda fields: fields | {"call_id": None})


@pytest.mark.parametrize(
    "respell",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"data: ", b"data:"),
        lambda data: data.replace(b"data: ", b": ping\n\nevent: message\nid: 1\ndata: "),
        lambda data: data.replace(b', "choices"', b',\ndata: "choices"'),
        lambda data: data.removesuffix(b"data: [DONE]\n\n"),
        lambda data: data + sse({"content": "after the end"}),
    ],
    ids=["crlf", "no space", "comments and fields", "several data lines", "no done", "after done"],
)
def test_every_spelling_of_sse_is_read(respell):
    data = stream_bytes([thought("a"), "b"])
    assert read_reply([respell(data)]) == read_reply([data])


@pytest.mark.parametrize("half", [b"\\ud83d", b"\xf0\x9f"], ids=["lone surrogate", "cut utf-8"])
def test_half_a_character_from_the_engine_is_replaced(half):
    (message,), _ = read_reply([stream_bytes(["aHALF"]).replace(b"HALF", half)])
    assert gist(message) == "final_answer a\ufffd"


@pytest.mark.parametrize(
    "data",
    [stream_bytes(["a"], None), stream_bytes(["a"], "abort"), b"data: <html>\n\n" + stream_bytes(["a"]), b""],
    ids=["no finish reason", "aborted", "no chunk", "empty"],
)
def test_what_is_no_whole_answer_fails(data):
    with pytest.raises(MalformedReply):
        read_reply([data])


@pytest.mark.parametrize(
    ("steps", "finish", "statuses"),
    [
        (["a"], "length", ["incomplete"]),
        (["a", call("weather"), call("weather", '{"a', "2", 1)], "length", ["completed", "completed", "incomplete"]),
        ([call("weather", "")], "length", ["incomplete"]),
        ([call("run", '{"input":"rm -r build/')], "length", ["incomplete"]),
        ([call("run", '{"input":"rm -r build/')], "stop", []),
        ([call("shell", '{"commands":["rm -r build/')], "length", []),
    ],
)
def test_only_what_was_cut_off_is_incomplete(steps, finish, statuses):
    items = output_of(steps, finish, tools=[WEATHER, RUN, {"type": "shell"}])
    assert [item["status"] for item in items] == statuses


def without_fence(pieces):
    stripper = JsonFenceStripper()
    return "".join([*map(stripper.feed, pieces), stripper.end()])


@pytest.mark.parametrize(
    ("text", "expected"),
    [('```json\n{"a": "```"}\n```\n', '{"a": "```"}'), ("```\n[1]```", "[1]"), (' {"a": 1}\n', ' {"a": 1}\n')],
)
def test_a_fence_around_json_is_removed(text, expected):
    assert without_fence([text]) == without_fence(text) == expected


def test_a_fence_is_found_however_the_text_is_cut():
    rng, words = random.Random(0), ["```", "`", "json", "j", " ", "\n", "{", "}"]
    for _ in range(2000):
        text = rng.choice(["", "```", "```json"]) + "".join(rng.choices(words, k=rng.randrange(1, 9)))
        assert without_fence(cut_at_random(text, rng)) == without_fence([text]), text


@pytest.mark.parametrize(
    ("new_filter", "opening"),
    [
        (lambda: ReasoningSplitter(lambda *_: False), ""),
        (JsonFenceStripper, ""),
        (JsonFenceStripper, "```json"),
        (JsonFenceStripper, "```json\n{"),
    ],
)
def test_a_blank_does_not_copy_the_blanks_before_it(new_filter, opening):
    text_filter, blanks = new_filter(), " " * 4_000_000
    text_filter.feed(opening + blanks)
    tracemalloc.start()
    try:
        text_filter.feed("\n")
        _, allocated = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert allocated < len(blanks) / 2
