"""Tools become functions, and calls to those functions become the client's items again."""

import json
import re

import pytest
from openai.types.responses import ResponseOutputItem
from pydantic import TypeAdapter

from proxy.wire.tools import ToolChoice
from tests.support.client import WEATHER, function_output, user
from tests.support.engine import call
from tests.translation.pure import calls_made, messages_of, output_of, toolset_of

SEARCH = {"type": "tool_search", "execution": "client"}
SDK_ITEM = TypeAdapter(ResponseOutputItem)


def function(name, **more):
    return {"type": "function", "name": name, **more}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "tools": list(tools)}


def offered(tools, history=(), choice="auto"):
    return list(toolset_of(tools, history).allowed_tools(choice).tools)


def restored(kind, arguments):
    (item,) = output_of([call(kind, arguments)], tools=[SEARCH if kind == "tool_search" else {"type": kind}])
    SDK_ITEM.validate_python(item)
    return item


def test_names_are_safe_and_distinct_and_survive_the_round_trip():
    keys = [
        ("a", "b__c"),
        ("a__b", "c"),
        (None, "a__b__c"),
        (None, "shell"),
        ("a.b", "c"),
        (None, "é 東"),
        (None, "é 西"),
    ]
    keys += [("x" * 80 + end, "y" * 80) for end in "12"] + [("n", end + "y" * 200) for end in "12"]
    tools = [
        {"type": "shell"},
        *(namespace(space, function(name)) if space else function(name) for space, name in keys),
    ]
    _, *names = offered(tools)
    assert len(names) == len(keys) and all(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) for name in names)
    items = output_of([call(name, "{}", f"c{index}", index) for index, name in enumerate(names)], tools=tools)
    assert [(item.get("namespace"), item["name"]) for item in items] == keys


@pytest.mark.parametrize("spelling", ["files__read", "read", "files.read", "functions.files__read", " read\n"])
def test_a_name_that_is_nearly_right_finds_its_tool(spelling):
    (item,) = output_of([call(spelling)], tools=[namespace("files", function("read")), WEATHER])
    assert (item["namespace"], item["name"]) == ("files", "read")


def test_every_declaration_has_a_description_and_an_object_schema():
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "GO"'}
    tools = [function("bare"), function("strict", parameters={}, strict=True), SEARCH]
    tools += [{"type": "custom", "name": "go", "format": grammar}, {"type": "local_shell"}, {"type": "apply_patch"}]
    declared = {
        tool["function"]["name"]: tool["function"] for tool in toolset_of(tools).allowed_tools("auto").declarations
    }
    assert all(type(f["description"]) is str and f["parameters"]["type"] == "object" for f in declared.values())
    assert [name for name, f in declared.items() if "strict" in f] == ["strict"]
    assert grammar["definition"] in declared["go"]["description"]


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("shell", {"commands": ["ls", "pwd"], "timeout_ms": 5}),
        ("local_shell", {"command": ["ls", "-l"], "working_directory": "src"}),
        ("apply_patch", {"type": "update_file", "path": "a", "diff": "@@\n-a\n+b"}),
        ("apply_patch", {"type": "delete_file", "path": "a"}),
        ("tool_search", {"query": "mail"}),
    ],
)
def test_a_call_is_replayed_as_the_model_made_it(kind, arguments):
    messages = messages_of([user("q"), restored(kind, arguments), function_output("call_1")])
    replayed = messages[1]["tool_calls"][0]["function"]
    assert (replayed["name"], json.loads(replayed["arguments"])) == (kind, arguments)


@pytest.mark.parametrize(
    ("kind", "arguments", "expected"),
    [
        ("shell", {"commands": "ls", "timeout_ms": "soon"}, {"commands": ["ls"], "timeout_ms": None}),
        ("shell", {"command": ["echo", "a b"]}, {"commands": ["echo 'a b'"]}),
        (
            "local_shell",
            {"command": "ls | wc", "env": {"N": 1}},
            {"command": ["sh", "-c", "ls | wc"], "env": {"N": "1"}},
        ),
        ("apply_patch", {"operation": {"type": "create", "path": "a", "diff": "+a"}}, {"type": "create_file"}),
    ],
)
def test_an_imperfect_call_reaches_the_client_in_a_valid_form(kind, arguments, expected):
    item = restored(kind, arguments)
    assert expected.items() <= (item.get("action") or item["operation"]).items()


def test_a_file_is_never_created_without_the_text_that_the_model_gave():
    operation = restored("apply_patch", {"type": "create_file", "path": "a", "content": "hello"})["operation"]
    assert operation["type"] != "create_file" or "+hello" in operation["diff"]


def test_calls_of_different_kinds_keep_their_order():
    calls = [call("apply_patch", {"type": "delete_file", "path": "a"}), call("weather", "{}", "call_2", 1)]
    items = output_of(calls, tools=[{"type": "apply_patch"}, WEATHER])
    assert [item["type"] for item in items] == ["apply_patch_call", "function_call"]


def update(**tools):
    return {"type": "configuration_update", "tools": tools}


@pytest.mark.parametrize(
    ("tools", "history", "expected"),
    [
        ([function("a")], [{"type": "additional_tools", "tools": [function("b"), function("a")]}], ["a", "b"]),
        ([function("a")], [update(add=[{"definition": function("b")}], remove=[function("a")])], ["b"]),
        ([function("a"), function("b")], [update(replace=[{"reference": function("b")}])], ["b"]),
        ([function("a")], [update(replace=[]), update(add=[{"reference": function("a")}])], ["a"]),
        ([namespace("n", function("a")), WEATHER], [update(remove=[{"type": "namespace", "name": "n"}])], ["weather"]),
        ([SEARCH, function("a", defer_loading=True)], [], ["tool_search"]),
        (
            [SEARCH],
            [{"type": "tool_search_output", "tools": [function("a", defer_loading=True)]}],
            ["tool_search", "a"],
        ),
        ([function("a", defer_loading=True), {"type": "web_search"}], [], ["a"]),
    ],
    ids=["added", "swapped", "replaced", "restored", "namespace removed", "deferred", "found", "nothing to find it"],
)
def test_history_changes_the_tools(tools, history, expected):
    assert offered(tools, history) == expected


def test_a_later_declaration_redefines_a_tool():
    history = [{"type": "additional_tools", "tools": [function("a", description=age)]} for age in ("old", "new")]
    assert [tool.description for tool in toolset_of([], history).tools] == ["new"]


def test_a_bare_name_chooses_the_tool_outside_any_namespace():
    tools = [namespace("n", function("a"), function("b")), function("a")]
    choices = [ToolChoice("function", "a"), ToolChoice("function", "a", "n"), ToolChoice("function", "b")]
    assert [offered(tools, choice=choice) for choice in choices] == [["a"], ["n__a"], ["n__b"]]


def test_allowed_tools_are_not_each_searched_for_among_all_the_tools():
    def work(count):
        tools = [function(f"f{n}") for n in range(count)]
        choice = TypeAdapter(ToolChoice).validate_python({"type": "allowed_tools", "tools": tools})
        return calls_made(toolset_of(tools).allowed_tools, choice)

    assert work(300) < 15 * work(30)
