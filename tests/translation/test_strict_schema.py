import json

import pytest

from proxy.translation import strict_schema
from proxy.translation.strict_schema import find_violation
from tests.translation.pure import calls_made

METASCHEMA = "https://json-schema.org/draft/2020-12/schema"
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
        {"$ref": METASCHEMA},
        {"allOf": [{"$id": METASCHEMA, "$ref": "#"}]},
    ],
    ids=["slow pattern", "remote", "endless", "invalid", "exponential", "metaschema", "rebased"],
)
def test_a_schema_that_cannot_be_checked_cheaply_is_left_to_the_engine(schema):
    assert find_violation(json.dumps("a" * 60 + "b"), schema) is None


@pytest.mark.parametrize(
    ("keyword", "text", "holds"),
    [("anyOf", "1", True), ("anyOf", "null", False), ("oneOf", "1", False), ("oneOf", "1.5", True)],
)
def test_branches_are_counted(keyword, text, holds):
    schema = {"$id": "https://example.com/s", keyword: [{"$ref": "#/$defs/n"}, {"type": "number"}]}
    assert (find_violation(text, schema | {"$defs": COUNT["$defs"]}) is None) == holds


def test_unevaluated_members_are_not_searched_for():
    """The library follows every path to find them, and takes no step in between that could be stopped."""
    steps = {f"s{n}": {"dependentSchemas": {name: {"$ref": f"#/$defs/s{n + 1}"} for name in "ab"}} for n in range(60)}
    schema = {"unevaluatedProperties": False, "type": "array", "$ref": "#/$defs/s0", "$defs": steps | {"s60": {}}}
    assert find_violation('{"a": 1, "b": 1}', schema) == "$ breaks the schema's 'type'"


@pytest.mark.parametrize(
    "wide",
    [{"anyOf": [False] * 500 + [True]}, {f"x{n}": 1 for n in range(500)}, {"allOf": [{"type": "integer"}] * 500}],
)
def test_a_wide_schema_is_not_multiplied_by_a_long_answer(monkeypatch, wide):
    ticks = iter(range(10_000))
    monkeypatch.setattr(strict_schema, "thread_time", lambda: next(ticks) / 1000)
    assert find_violation(json.dumps([1] * 500), {"items": wide, "maxItems": 1}) is None
    assert next(ticks) < 1000
