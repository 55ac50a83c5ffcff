"""Whether a call's arguments are whole is known without parsing them for each delta."""

import random

import pytest

from proxy.translation import object_tracker
from proxy.wire.codec import is_object
from tests.translation.pure import calls_made, cut_at_random, output_of


@pytest.mark.parametrize(
    "text", [r' {"a": {"b": "}\"{\\"}, "c": ["\\\"}"]} ' + "\n{}", '{"a": } {}', "}{}", '"{}" {}', "[{}]"]
)
def test_it_agrees_with_a_parser_wherever_the_text_is_cut(text):
    rng = random.Random(0)
    for _ in range(100):
        tracker = object_tracker.ObjectTracker(fragments := [])
        for fragment in cut_at_random(text, rng):
            fragments.append(fragment)
            if rng.random() < 0.7:
                assert tracker.is_whole() == is_object("".join(fragments))


def test_arguments_are_parsed_once_though_each_delta_could_start_a_call(monkeypatch):
    parsed = []
    monkeypatch.setattr(object_tracker, "is_object", lambda text: parsed.append(text) or is_object(text))
    fragments = ['{"a": [', *["{},"] * 500, "{}]}", '{"b": 1}']
    items = output_of({"tool_calls": [{"function": {"name": "weather", "arguments": text}}]} for text in fragments)
    assert [item["arguments"] for item in items] == [*parsed, fragments[-1]]


def test_a_call_with_no_index_is_found_by_its_id_alone():
    def work(count):
        calls = [{"id": f"c{n}", "function": {"name": "weather", "arguments": "{}"}} for n in range(count)]
        return calls_made(output_of, [{"tool_calls": calls}])

    work(1)
    assert work(1000) < 11 * work(100)
