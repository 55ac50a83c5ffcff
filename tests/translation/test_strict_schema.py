import json

import pytest

from proxy.translation.strict_schema import find_violation
from tests.translation.pure import calls_made

COUNT = {
    "type": "object",
    "properties": {"n": {"$ref": "#/$defs/n"}},
    "required": ["n"],
    "$defs": {"n": {"type": "integer"}},
}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"n": 1}', None),
        ("One.", "it is not JSON"),
        ('{"x": 1}', "$ breaks the schema's 'required'"),
        ('{"n": "1"}', "$.n breaks the schema's 'type'"),
    ],
)
def test_an_answer_is_held_to_its_schema(text, reason):
    assert find_violation(text, COUNT) == reason


@pytest.mark.parametrize(
    ("text", "unique"),
    [
        ('[{"a": 1, "b": [2]}, {"b": [2.0], "a": 1}]', False),
        ("[null, 1, null]", False),
        ('[1, true, "1", [1], [true], {"a": 0}, {"a": false}, {}, [], [1, 2], [2, 1]]', True),
        ('"aa"', True),
    ],
)
def test_unique_items_are_compared_as_json(text, unique):
    assert find_violation(text, {"uniqueItems": True}) == (None if unique else "$ breaks the schema's 'uniqueItems'")
    assert find_violation(text, {"uniqueItems": False}) is None


def test_unique_items_are_not_compared_in_pairs():
    def work(count):
        return calls_made(find_violation, json.dumps([{"n": n} for n in range(count)]), {"uniqueItems": True})

    work(1)  # The first check imports the library.
    assert work(500) < 15 * work(50)


def doubling(levels):
    steps = {f"s{n}": {"allOf": [{"$ref": f"#/$defs/s{n + 1}"}] * 2} for n in range(levels)}
    return {"$ref": "#/$defs/s0", "$defs": steps | {f"s{levels}": {}}}


@pytest.mark.parametrize(
    "schema",
    [
        {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": "^(a+)+$"},
        {"$ref": "file:///schema.json"},
        {"$ref": "#"},
        {"type": 5},
        doubling(60),
    ],
    ids=["slow pattern", "remote", "endless", "invalid", "exponential"],
)
def test_a_schema_that_cannot_be_checked_cheaply_is_left_to_the_engine(schema):
    assert find_violation(json.dumps("a" * 60 + "b"), schema) is None
