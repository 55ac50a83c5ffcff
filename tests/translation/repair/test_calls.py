"""Calls whose names, arguments or fragments are not quite right."""

import json
import random

import pytest
from jsonschema import Draft202012Validator

from proxy.translation.repair.schema_types import QuickCheck
from tests.support.engine import call
from tests.translation.pure import cut_at_random, more_arguments, read_reply, stream_bytes
from tests.translation.repair.replies import FIELDS, LOOKUP, TERN, Reply

LONG = "word " * 100
NESTED = {
    "type": "object",
    "properties": FIELDS
    | {
        "on": {"type": "boolean"},
        "size": {"type": ["number", "null"]},
        "level": {"enum": [1, 2]},
        "either": {"anyOf": [{"type": "string"}, {"type": "integer"}]},
        "edits": {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/edit"}}, {"type": "null"}]},
    },
    "$defs": {"edit": {"type": "object", "properties": {"line": {"type": "integer"}}}},
}
TOOLS = [LOOKUP | {"parameters": NESTED}]


def function(name):
    return {"type": "function", "name": name}


def fragments(arguments, name="lookup"):
    return [call(name, ""), *map(more_arguments, arguments)]


@pytest.mark.parametrize(
    "name",
    [
        *("get_word<|channel|>commentary", "get_wordcommentary", "get_word\n<arg_key>", "get_word()", '"get_word"'),
        *("functions.get_word", "functions.get_word:0", "default_api:get_word", "dictionary.get_word", "a__get_word"),
        *("get_word_2", "get_word#1", "Get_Word", "GET-WORD", "getWord", "to=functions.get_word"),
    ],
)
def test_a_name_with_junk(name):
    reply = Reply([call(name)], tools=[function("get_word"), function("get_words")])
    assert (reply.calls, reply.repairs) == ([("get_word", {})], ["tool_name"])


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("RUN", "RUN"),
        ("Run", "Run"),
        ("step_2", "step_2"),
        ("Step_2", "step_2"),
        ("step2x", "step2x"),
        ("run_json", "run_json"),
        ("b.read", "b.read"),
    ],
)
def test_a_name_is_never_guessed(name, meant):
    files = {"type": "namespace", "name": "a", "tools": [function("read")]}
    tools = [*map(function, ["run", "Run", "step", "step_2"]), files]
    assert Reply([call(name)], tools=tools).calls == [(meant, {})]


NEARLY_RIGHT = {
    "encoded twice": (json.dumps('{"q":"tern"}'), {"q": "tern"}),
    "encoded three times": (json.dumps(json.dumps('{"n":"7"}')), {"n": 7}),
    "a fence": ('```json\n{"q":"tern"}\n```', {"q": "tern"}),
    "prose": ('Here you are: {"q":"tern"} Done.', {"q": "tern"}),
    "a tag after": ('{"q":"tern"}</tool_call>', {"q": "tern"}),
    "a list of one": ('[{"q":"tern"}]', {"q": "tern"}),
    "a whole call": ('{"name":"lookup","arguments":{"n":"7"}}', {"n": 7}),
    "a wrapper": (json.dumps({"parameters": '{"q":"tern"}'}), {"q": "tern"}),
    "Python": ("{'q': \"it's\", 'on': True}", {"q": "it's", "on": True}),
    "twice over": ('{"q":"tern"}{"q": "tern"}', {"q": "tern"}),
    "between empty ones": ('{}{"q":"tern"}{}', {"q": "tern"}),
    "a brace too many": ('{"q":"tern"}}', {"q": "tern"}),
    "a brace too few": ('{"q":"tern"', {"q": "tern"}),
}
IN_A_VALUE = {
    "raw control characters": ('"x":"one\ntwo\t"', {"x": "one\ntwo\t"}),
    "a stray backslash": (r'"x":"\d+\.\u12"', {"x": r"\d+\.\u12"}),
    "trailing commas": ('"tags":["a", ] ,\n', {"tags": ["a"]}),
    "Python's constants": ('"on":False,"size":None', {"on": False, "size": None}),
    "numbers as strings": ('"n":"7","size":" 1.5","level":"2"', {"n": 7, "size": 1.5, "level": 2}),
    "constants as strings": ('"on":"True","size":"null"', {"on": True, "size": None}),
    "a whole float": ('"n":7.0', {"n": 7}),
    "a list as a string": (r'"tags":"[\"a\", 1.10]"', {"tags": ["a", "1.10"]}),
    "a Python list as a string": ('"tags":"[\'a\']"', {"tags": ["a"]}),
    "deep within": (r'"edits":[{"line":"3"},"{\"line\":4.0}"]', {"edits": [{"line": 3}, {"line": 4}]}),
}


@pytest.mark.parametrize(("written", "meant"), NEARLY_RIGHT.values(), ids=NEARLY_RIGHT)
def test_arguments_that_are_nearly_right(written, meant):
    for steps in ([call("lookup", written)], fragments(written)):
        reply = Reply(steps, tools=TOOLS)
        assert (reply.calls, reply.repairs[-1]) == ([("lookup", meant)], "arguments")


@pytest.mark.parametrize(("members", "meant"), IN_A_VALUE.values(), ids=IN_A_VALUE)
@pytest.mark.parametrize("first", ["", LONG], ids=["held", "streamed"])
def test_values_are_mended_by_the_schema(first, members, meant):
    reply = Reply(fragments(f'{{"q":"{first}",{members}}}'), tools=TOOLS)
    assert json.dumps(reply.calls) == json.dumps([("lookup", {"q": first} | meant)])
    assert (reply.repairs, bool(reply.opened_early)) == (["arguments"], bool(first))


@pytest.mark.parametrize("written", [written for written, _ in NEARLY_RIGHT.values() if "tern" in written])
def test_long_arguments_are_mended_too(written):
    assert Reply(fragments(written.replace("tern", LONG))).calls == [("lookup", {"q": LONG})]


@pytest.mark.parametrize(
    "written",
    [
        '{ "q" : "[1]", "either": "7", "other": "7" }',
        '{"n": "007", "size": "", "on": "yes", "tags": "a, b", "level": 3, "q": null}',
        '{"n": 7.5, "q": {"a": 1}, "tags": "[a]"}',
        '{"input": {"colour": "red"}}',
        r'{"q": "\u00e9\ud83d", "n": "many"}',
    ],
)
def test_a_value_is_never_guessed(written):
    reply = Reply(fragments(written), tools=TOOLS)
    assert (reply.items[0]["arguments"], reply.repairs) == (written, [])


@pytest.mark.parametrize(
    "written",
    [
        *(
            "{city",
            '{"q": tern}',
            '{"q": "te',
            '{"n": 1',
            '{"q": "say "hi" now"}',
            "tern",
            "[1, 2]",
            "7",
            '{"tags": ["a"}}',
        ),
        *(r'{"q": "C:\dir\new"}', r'{"q": "it\'s"}', '{"q":"tern"}{"q":"gull"}', '{"q":"tern"}, "n": 7}'),
        pytest.param('{"n": ' + "1" * 500, id="an endless word"),
        pytest.param('{"x": ' + "[" * 5000 + "]" * 5000 + ",}", id="too deep"),
    ],
)
def test_arguments_with_no_one_reading_never_complete(written):
    for steps in ([call("lookup", written)], fragments(written.replace('{"', f'{{"long": "{LONG}", "', 1))):
        reply = Reply(steps)
        assert reply.faults and not reply.calls
        for item in reply.items:
            with pytest.raises(json.JSONDecodeError):
                json.loads(item["arguments"])


def test_a_brace_is_not_added_where_a_member_is_due():
    tool = LOOKUP | {"parameters": LOOKUP["parameters"] | {"required": ["q", "n"]}}
    assert Reply([call("lookup", '{"q":"tern"')], tools=[tool]).faults


def cumulative(arguments, step):
    return [arguments[:end] for end in range(step, len(arguments) + step, step)]


@pytest.mark.parametrize("value", ["tern", LONG], ids=["held", "streamed"])
@pytest.mark.parametrize(
    "deltas",
    [
        lambda text: [call("lookup", ""), *(more_arguments(piece, id=f"c{n}") for n, piece in enumerate(text))],
        lambda text: [call("lookup", piece, f"c{n}") for n, piece in enumerate(["", *text])],
        lambda text: [call("lookup", ""), call("lookup", "", "2"), call("lookup", text, "3")],
        lambda text: [*fragments(text), call("lookup", text, None)],
        lambda text: [call("lookup", text), call("lookup", "{}")],
        lambda text: [call("lookup", "{}"), *map(more_arguments, text)],
        lambda text: [call("lookup", "{}"), call("lookup", text)],
        lambda text: [*fragments(text), more_arguments(text)],
        lambda text: [*fragments(text), call("lookup", text.replace(":", ": "))],
        lambda text: [*fragments(text + text)],
        lambda text: fragments(cumulative(text, 5)),
        lambda text: [call("lookup", piece) for piece in cumulative(text, 3)],
        lambda text: fragments([text[:5], text]),
        lambda text: fragments([*text[:9], text]),
    ],
    ids=[
        *("new ids", "new ids and names", "empty heads", "again with no id", "braces last"),
        *("braces first", "braces, then whole", "again whole", "again with its name"),
        *("again in pieces", "cumulative", "cumulative with names", "cumulative, in two", "begun again"),
    ],
)
def test_odd_fragments_make_one_call(deltas, value):
    reply = Reply(deltas(json.dumps({"q": value}, separators=",:")))
    assert (reply.calls, len(reply.items)) == ([("lookup", {"q": value})], 1) and reply.repairs


def test_an_empty_call_with_an_id_of_its_own_stands_unless_members_are_required():
    steps = [call("lookup"), call(*TERN, "2")]
    assert Reply(steps).calls == [("lookup", {}), TERN]
    assert Reply(steps, tools=[LOOKUP | {"parameters": {"required": ["q"]}}]).calls == [TERN]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("lookup<arg_key>q</arg_key><arg_value>tern</arg_value>", {}),
        ('lookup(q="tern")', ""),
        ("lookup", {"name": "delete", "arguments": {"q": "tern"}}),
    ],
)
def test_a_name_and_arguments_that_are_mixed_up(name, arguments):
    assert Reply([call(name, arguments)]).faults


def test_a_short_call_is_not_overtaken_by_a_long_one():
    second = [call("lookup", '{"q":"', "2", 1), more_arguments(LONG, 1), more_arguments('"}', 1)]
    reply = Reply([call("lookup", '{"q":"tern"}'), *second])
    assert (reply.calls, len(reply.opened_early)) == ([TERN, ("lookup", {"q": LONG})], 2)
    unfinished = Reply([call("lookup", '{"q":'), *second, more_arguments('"tern"}')])
    assert (unfinished.calls, unfinished.opened_early) == (reply.calls, [])


def test_a_call_that_opened_whole_takes_no_repeat():
    second = [call("lookup", f'{{"q":"{LONG}', "2", 1), more_arguments('{"q":"tern"}'), more_arguments('"}', 1)]
    assert Reply([call("lookup", '{"q":"tern"}'), *second]).calls == [TERN, ("lookup", {"q": LONG})]


def test_an_inner_object_that_starts_like_the_whole_is_no_repeat():
    assert Reply(fragments(['{"x":', f'{{"x":"{LONG}', '"}}'])).calls == [("lookup", {"x": {"x": LONG}})]


@pytest.mark.parametrize(
    "head",
    [[call("clock", "", None)], [more_arguments("", id="2"), call("clock", "", None)]],
    ids=["only a name", "an id, and then a name"],
)
def test_a_second_call_at_the_same_index(head):
    reply = Reply([call(*TERN), *head, more_arguments("{}")], tools=[LOOKUP, function("clock")])
    assert reply.calls == [TERN, ("clock", {})]


def any_value(rng, depth=0):
    text = "".join(
        rng.choices(["{}", '{"q":', '"', "\\", "\n", "é😀", "7", ",", "]", "<tool_call>", LONG], k=rng.randrange(4))
    )
    if depth < 3 and rng.random() < 0.5:
        members = [any_value(rng, depth + 1) for _ in range(rng.randrange(3))]
        return rng.choice([members, dict(zip(["q", "x"], members, strict=False))])
    return rng.choice([text, text, 7, 7.0, -1e30, True, None])


def test_well_formed_arguments_come_through_however_they_are_cut():
    rng, tool = random.Random(0), LOOKUP | {"parameters": {"properties": {"n": {"type": "integer"}}}}
    for _ in range(1000):
        value = {"q": any_value(rng), "n": 7, "x": any_value(rng)}
        written = json.dumps(value, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        (item,), events = read_reply([stream_bytes(fragments(cut_at_random(written, rng)))], [tool])
        assert (item["status"], item["arguments"]) == ("completed", written)
        assert "".join(event.get("delta", "") for event in events) == written


def test_the_quick_check_vouches_only_for_what_is_valid():
    rng, vouched = random.Random(0), 0

    def any_schema(depth=0):
        inner = (lambda: any_schema(depth + 1)) if depth < 2 else (lambda: rng.random() < 0.8)
        choices = {
            "type": lambda: rng.choice(["object", "array", "string", "integer", ["number", "null"], "boolean"]),
            "properties": lambda: {"q": inner()},
            "required": lambda: ["q"],
            "additionalProperties": inner,
            "items": inner,
            "enum": lambda: [1, 7, None, "", [7]],
            "anyOf": lambda: [inner(), inner()],
            "oneOf": lambda: [inner(), inner()],
            "$ref": lambda: "#/$defs/number",
            "minLength": lambda: 3,
        }
        return {name: choices[name]() for name in rng.sample(sorted(choices), rng.randrange(3))}

    for _ in range(3000):
        schema, value = any_schema() | {"$defs": {"number": {"type": "number"}}}, any_value(rng)
        check = QuickCheck(value, schema)
        if check.passed and check.is_thorough:
            vouched += 1
            assert Draft202012Validator(schema).is_valid(value), (schema, value)
    assert vouched > 1000


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"properties": {"n": {"anyOf": [{"$ref": "#/properties/n"}] * 100}}},
        {"properties": {"n": {"$ref": "http://127.0.0.1:9/n"}}},
        {"properties": 5, "required": 5, "anyOf": {"a": 1}},
        {"properties": {"n": {"type": {"a": 1}, "enum": 5}}, "required": [["n"]]},
    ],
)
def test_a_schema_that_makes_no_sense_changes_nothing(schema):
    assert Reply([call("lookup", '{"n":"x"}')], tools=[LOOKUP | {"parameters": schema}]).calls == [
        ("lookup", {"n": "x"})
    ]


PATCH = f"*** Begin Patch\n*** Update File: a.py\n@@\n-old\n+{LONG}\n*** End Patch"
PATCH_TOOL = {"type": "custom", "name": "edit", "format": {"syntax": "lark", "definition": 'start: "*** Begin Patch"'}}


def custom_input(written, tool=PATCH_TOOL):
    """The input of the call, which is the same whether its arguments come whole or by the character."""
    replies = [Reply(steps, tools=[tool]) for steps in ([call("edit", written)], fragments(written, "edit"))]
    (text,) = {item["input"] for reply in replies for item in reply.items if item["status"] == "completed"} or {None}
    return text


@pytest.mark.parametrize(
    "wrapped",
    [
        {"input": PATCH},
        {"patch": PATCH},
        {"input": json.dumps({"input": PATCH})},
        {"input": f"```diff\n{PATCH}\n```"},
        {"input": f"apply_patch <<'EOF'\n{PATCH}\nEOF"},
        {"command": ["apply_patch", PATCH]},
        {"input": {"patch": PATCH}},
        json.dumps({"input": PATCH}),
        PATCH,
    ],
)
def test_a_patch_inside_a_wrapper(wrapped):
    assert custom_input(json.dumps(wrapped)) == PATCH


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (json.dumps({"input": 'é😀 "a"\n\\n'}), 'é😀 "a"\n\\n'),
        (json.dumps({"input": f"```\n{PATCH}\n```"}), f"```\n{PATCH}\n```"),
        ('{"input": "a", "why": "b"}', "a"),
        ('{"why": "b", "input": "a"}', "a"),
        ('{"code": "a"}', "a"),
        ('```json\n{"input": "a"}\n```', "a"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ('{"input": "raw\nline \\d \\ud83d"}', "raw\nline \\d \ufffd"),
        (f'{{"input": "{LONG} say "hi" now"}}', f'{LONG} say "hi" now'),
        ('run({"a": "b"})', 'run({"a": "b"})'),
        ('"quoted"', "quoted"),
        ("{}", ""),
        (f'{{"input": "rm -r {LONG}', None),
        ('{"why": "b", "input": "rm -r', None),
    ],
)
def test_a_custom_tools_input(written, text):
    assert custom_input(written, {"type": "custom", "name": "edit"}) == text


def test_any_text_survives_as_a_custom_tools_input():
    rng = random.Random(0)
    for _ in range(300):
        text = rng.choice(["", LONG]) + "".join(rng.choices('"\\/\n\t\0 {}:,un0é東😀\u2028', k=rng.randrange(20)))
        arguments = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5)
        reply = Reply(fragments(cut_at_random(arguments, rng), "edit"), tools=[{"type": "custom", "name": "edit"}])
        assert (reply.items[0]["input"], reply.repairs) == (text, [])


@pytest.mark.parametrize(
    "text", [f"cd src && apply_patch <<'EOF'\n{PATCH}\nEOF", f"edit(`{PATCH}`); test()", f"{PATCH}\n"]
)
def test_a_patch_is_left_in_anything_that_is_more_than_a_wrapper(text):
    assert custom_input(json.dumps({"input": text})) == text


@pytest.mark.parametrize("written", ["", "{}", '{"input": null}', '{"path": "a", "content": "b"}'])
def test_a_patch_tool_with_no_patch(written):
    assert custom_input(written) is None


def test_a_patch_that_is_a_files_content_stays_that():
    creation = {"type": "create_file", "path": "a.py", "content": PATCH}
    (item,) = Reply([call("apply_patch", creation)], tools=[{"type": "apply_patch"}]).items
    assert item["operation"]["type"] == "create_file" and item["operation"]["diff"].startswith("+*** Begin Patch")


@pytest.mark.parametrize("wrapped", [{"input": PATCH}, {"type": "update_file", "path": "a.py", "diff": PATCH}])
def test_a_whole_patch_becomes_an_operation(wrapped):
    (item,) = Reply([call("apply_patch", wrapped)], tools=[{"type": "apply_patch"}]).items
    assert item["operation"] == {"type": "update_file", "path": "a.py", "diff": f"@@\n-old\n+{LONG}\n"}


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("apply_patch", {"type": "update_file", "path": "a"}),
        ("apply_patch", {"type": "update_file", "path": "a", "diff": " "}),
        ("apply_patch", {"type": "create_file", "path": "a"}),
        ("apply_patch", {"type": "erase", "path": "a"}),
        ("apply_patch", {"type": "delete_file"}),
        ("apply_patch", {"path": "b.py", "diff": PATCH}),
        ("apply_patch", {"input": PATCH.replace("@@", "*** Move to: b.py\n@@")}),
        ("shell", '{"commands": ["rm'),
        ("apply_patch", {"type": "delete_file", "diff": PATCH}),
        ("apply_patch", {"type": "update_file", "path": "a", "diff": "@@\n"}),
        ("shell", {"commands": []}),
        ("shell", {"commands": [["ls", "-l"]]}),
        ("local_shell", {}),
    ],
)
def test_a_built_in_call_that_would_be_a_guess_is_not_delivered(kind, arguments):
    reply = Reply([call(kind, arguments)], tools=[{"type": kind}])
    assert reply.faults and not reply.items
