"""Calls and reasoning that arrive as text."""

import json
import random
import re

import pytest

from tests.support.engine import call, thought
from tests.translation.pure import calls_made, cut_at_random
from tests.translation.repair.replies import LOOKUP, TERN, Reply, however_cut

JSON = '{"name": "lookup", "arguments": {"q": "tern"}}'
HERMES = f"<tool_call>\n{JSON}\n</tool_call>"
XML = "<function=lookup>\n<parameter=q>\ntern\n</parameter>\n</function>"
ARGUMENTS = '{"q": "tern"}'

TAGGED = {
    "hermes": HERMES,
    "hermes, never closed": f"<tool_call>\n{JSON}",
    "hermes, opened twice": f"<tool_call>\n{HERMES}",
    "hermes, a brace too many": f"<tool_call>{JSON}}}</tool_call>",
    "hermes, arguments first": '<tool_call>{"arguments": {"q": "tern"}, "name": "lookup"}</tool_call>',
    "hermes, arguments as a string": f"<tool_call>{json.dumps({'name': 'lookup', 'arguments': ARGUMENTS})}</tool_call>",
    "hermes, as Python": "<tool_call>{'name': 'lookup', 'arguments': {'q': 'tern'}}</tool_call>",
    "hermes, fenced": f"<tool_call>\n```json\n{JSON}\n```\n</tool_call>",
    "hermes, junk in the name": HERMES.replace("lookup", "functions.Lookup"),
    "smollm": f"<tool_call>[{JSON}]</tool_call>",
    "tools tag": f"<tools>\n{JSON}\n</tools>",
    "qwen3-coder": f"<tool_call>\n{XML}\n</tool_call>",
    "qwen3-coder, no opener": f"{XML}\n</tool_call>",
    "qwen3-coder, no wrapper": XML,
    "seed": "<seed:tool_call><function=lookup><parameter=q>tern</parameter></function></seed:tool_call>",
    "llama 3.1": f"<function=lookup>{ARGUMENTS}</function>",
    "llama 3 python tag": '<|python_tag|>{"type": "function", "name": "lookup", "parameters": {"q": "tern"}}<|eom_id|>',
    "lfm": '<|tool_call_start|>[lookup(q="tern")]<|tool_call_end|>',
    "glm": "<tool_call>lookup\n<arg_key>q</arg_key>\n<arg_value>tern</arg_value>\n</tool_call>",
    "glm, on one line": "<tool_call>lookup<arg_key>q</arg_key><arg_value>tern</arg_value></tool_call>",
    "minimax": '<minimax:tool_call>\n<invoke name="lookup">\n<parameter name="q">tern</parameter>\n</invoke>\n'
    "</minimax:tool_call>",
    "deepseek v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>lookup\n"
    f"```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek v3.1": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>lookup<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>",
    "deepseek v3.2": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="lookup">\n'
    '<｜DSML｜parameter name="q" string="true">'
    "tern</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.lookup:0<|tool_call_argument_begin|>"
    f"{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    "mistral": f"[TOOL_CALLS]lookup[ARGS]{ARGUMENTS}",
    "mistral, older": f"[TOOL_CALLS] [{JSON}]",
    "mistral, with its end token": f"[TOOL_CALLS]lookup{ARGUMENTS}</s>",
    "doubled bars": '<｜｜DSML｜｜invoke name="lookup"><｜｜DSML｜｜parameter name="q">tern</｜｜DSML｜｜parameter>'
    "</｜｜DSML｜｜invoke>",
    "lm studio": f"[TOOL_REQUEST]{JSON}[END_TOOL_REQUEST]",
    "carriage returns": XML.replace("\n", "\r\n"),
    "gemma": '<|tool_call>call:lookup{q:<|"|>tern<|"|>}<tool_call|>',
    "harmony": f"<|channel|>commentary to=functions.lookup <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    "harmony, recipient first": "<|start|>assistant to=functions.lookup<|channel|>commentary json<|message|>"
    + ARGUMENTS,
}
BARE = {
    "json": JSON,
    "json with parameters": '{\n  "name": "lookup",\n  "parameters": {"q": "tern"}\n}\n',
    "json in a list": f"[{JSON}]",
    "json in a fence": f"```json\n{JSON}\n```",
    "json as the API has it": f'{{"tool_calls": [{{"id": "1", "type": "function", "function": {JSON}}}]}}',
    "python": '[lookup(q="tern")]',
}


@pytest.mark.parametrize("markup", (TAGGED | BARE).values(), ids=TAGGED | BARE)
def test_a_call_that_is_the_whole_answer(markup):
    for reply in however_cut(f"\n{markup}"):
        assert (reply.calls, reply.text, reply.repairs[0]) == ([TERN], "", "call_as_text")


@pytest.mark.parametrize("markup", TAGGED.values(), ids=TAGGED)
@pytest.mark.parametrize(
    "lead", ["Let me see.\n\n", "Let me see:\n", "Let me see ", "1. Read `a.py`", "好的，", "```\nls\n```\n"]
)
def test_a_call_after_text(lead, markup):
    for reply in however_cut(lead + markup):
        assert (reply.calls, reply.text, reply.items[0]["phase"]) == ([TERN], lead, "commentary")


@pytest.mark.parametrize("markup", TAGGED.values(), ids=TAGGED)
def test_several_calls(markup):
    for reply in however_cut(f"{markup}\n{markup.replace('tern', 'gull')}"):
        assert (reply.calls, reply.text) == ([TERN, ("lookup", {"q": "gull"})], "")
        assert len({item["call_id"] for item in reply.items}) == 2


@pytest.mark.parametrize(
    "text",
    [
        f" to=functions.lookup<|channel|>commentary json<|message|>{ARGUMENTS}",
        f"commentary to=functions.lookup json{ARGUMENTS}",
        f"analysisA bird.assistantcommentary to=functions.lookup json{ARGUMENTS}",
        f"lookup[ARGS]{ARGUMENTS}",
        f"lookup{ARGUMENTS}",
        'call:lookup{q:<|"|>tern<|"|>}',
    ],
)
def test_a_call_whose_special_tokens_the_engine_dropped(text):
    for steps in ([text], re.findall(r"assistant|analysis| ?\w+|.", text)):
        reply = Reply(steps)
        assert (reply.calls, reply.text) == ([TERN], "")


def test_calls_that_are_each_led_into():
    for reply in however_cut(f"First terns:\n{HERMES}\nThen gulls:\n{HERMES.replace('tern', 'gull')}"):
        assert (len(reply.calls), reply.text) == (2, "First terns:\nThen gulls:\n")


def test_null_in_markup_that_has_no_types():
    members = {"a": {"type": ["string", "null"]}, "b": {"type": "string"}, "c": {}}
    markup = "".join(f"<parameter={name}>None</parameter>" for name in members)
    reply = Reply([f"<function=lookup>{markup}</function>"], tools=[LOOKUP | {"parameters": {"properties": members}}])
    assert reply.calls == [("lookup", {"a": None, "b": "None", "c": "None"})]


def test_a_custom_tools_bare_text_in_harmony():
    for reply in however_cut(
        "<|channel|>commentary to=run<|message|>ls -l<|call|>", tools=[{"type": "custom", "name": "run"}]
    ):
        assert [item["input"] for item in reply.items] == ["ls -l"]


@pytest.mark.parametrize("prose", ["I will say what I find.", "And on it goes. " * 200], ids=["short", "long"])
def test_text_after_a_call(prose):
    for reply in however_cut(f"{HERMES}\n{prose}"):
        assert (reply.calls, reply.text) == ([TERN], prose)


@pytest.mark.parametrize(
    ("markup", "arguments"),
    [
        ("<function=lookup><parameter=n>7</parameter><parameter=q>7</parameter></function>", {"n": 7, "q": "7"}),
        ('<function=lookup><parameter=tags>\n["a"]\n</parameter></function>', {"tags": ["a"]}),
        ("<function=lookup><parameter=q>\n  a</parameter> b\n\n</parameter></function>", {"q": "  a</parameter> b\n"}),
        ('<｜DSML｜invoke name="lookup"><｜DSML｜parameter name="x" string="false">1</｜DSML｜parameter>', {"x": 1}),
        ('<|tool_call>call:lookup{n:7,x:{y:[<|"|>a,b:}<|"|>]}}<tool_call|>', {"n": 7, "x": {"y": ["a,b:}"]}}),
        ('<tool_call>{"name": "lookup", "arguments": {"q": "a\n</tool_call>"}}</tool_call>', {"q": "a\n</tool_call>"}),
        ('<tool_call>{"name": "lookup"}</tool_call>', {}),
        ("<tool_call>lookup</tool_call>", {}),
        ("<function=lookup>\n</function>", {}),
    ],
)
def test_values_in_markup(markup, arguments):
    for reply in however_cut(markup):
        assert (reply.calls, reply.text) == ([("lookup", arguments)], "")


QUOTATIONS = [
    "It is written so:\n```\n{}\n```\nThat is all.",
    "~~~xml\n{}\n~~~",
    "````md\n```\n{}\n```\n````",
    "A fence that is never closed:\n```\n{}",
    "1. Write:\n   ```\n   {}\n   ```",
    "Write `{}`",
    "Write ``{}``",
    "The syntax is {}",
    'It said "{}".',
    "For example: {} and so on.",
    "It looks like this:\n{}\nThe engine parses that.",
    "Here is an example of the format.\n\n{}\n\nI have not run it.",
    "**A call:**\n\n{}\n\nThat is all.",
    "A call would look like this:\n\n{}",
    "<pre>\n{}\n</pre>",
    "> {}",
    "- {}",
    "Indented.\n\n    {}",
]


@pytest.mark.parametrize("quotation", QUOTATIONS)
def test_quoted_markup_stays_text(quotation):
    for markup in (HERMES, XML, TAGGED["glm"], TAGGED["mistral"], TAGGED["harmony"]):
        text = quotation.format(markup if quotation.partition("{}")[0].endswith("\n") else markup.replace("\n", ""))
        for reply in however_cut(text):
            assert (reply.calls, reply.text, reply.repairs) == ([], text, [])


@pytest.mark.parametrize("markup", (TAGGED | BARE).values(), ids=TAGGED | BARE)
def test_markup_for_a_tool_that_is_not_on_offer_stays_text(markup):
    for tools in ([LOOKUP | {"name": "other"}], []):
        for reply in however_cut(markup, tools=tools):
            assert (reply.calls, reply.text) == ([], markup)


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "lookup"}',
        '{"name": "lookup", "description": "Finds a word", "parameters": {"type": "object"}}',
        '{"name": "lookup", "kind": "function"}',
        '{"arguments": ["for", "against"]}',
        f"{JSON} is how a call looks.",
        f"Here it is:\n{JSON}",
        "[lookup(word)](https://example.com)",
        "<tool_call> is the tag.",
        "<function=lookup> opens a call to it.",
        'The form:\n<tool_call>{"name": "lookup", "arguments": {...}}\nand so on.',
        '<tool_call>{"name": "lookup", "arguments": {...}}</tool_call>\nThat is the form.',
        '<tools>\n{"name": "lookup", "description": "Finds a word", "parameters": {}}\n</tools>',
        '{"name": "lookup", "parameters": {"type": "object", "properties": {}}}',
        'My tools.\n<tools>\n[{"name": "lookup"}]\n</tools>',
        f"Example 1:\n{HERMES}\nExample 2:\n{HERMES}",
        "lookup(word) finds a word.",
        "analysisResult = 1",
        "</tool_call>",
        "<tool_call>",
        "<tool_c",
    ],
)
def test_what_is_no_call_stays_text(text):
    for reply in however_cut(text):
        assert (reply.calls, reply.text, reply.assembler.has_unreadable_call) == ([], text, False)


def test_what_the_model_was_given_to_read_stays_text():
    reply = Reply([HERMES], is_in_prompt=lambda text, roles: text == HERMES and "tool" in roles)
    assert (reply.calls, reply.text) == ([], HERMES)


@pytest.mark.parametrize(
    "markup",
    [
        '<tool_call>{"name": "lookup", "arguments": {"q": tern}}</tool_call>',
        '<tool_call>{"name": "lookup", "arguments": {"q": "tern"}</tool_call>',
        "<function=lookup>\n<parameter=q>\ntern\n</function>",
        "<function=lookup><parameter=q>a</parameter></function> b</parameter></function>",
        '{"name": "lookup", "arguments": {"q": "te',
        '<|tool_call>call:lookup{q:<|"|>tern',
        f'{HERMES}<tool_call>{{"name": "lookup", "arguments": ',
        "<|tool_call_start|>[lookup(q=tern)]<|tool_call_end|>",
        "<function=lookup>\n<parameter=q>\ntern\n<parameter=n>\n3\n</parameter>\n</function>",
        "<tool_call>lookup<arg_key>q</arg_key><arg_value>a<arg_key>n</arg_key><arg_value>3</arg_value></tool_call>",
        "<tool_call>lookupq</arg_key><arg_value>tern</arg_value></tool_call>",
        '<tool_call>lookup({"q": "tern"})</tool_call>',
    ],
)
def test_markup_that_cannot_be_read_is_neither_shown_nor_run(markup):
    for reply in however_cut(markup):
        assert (reply.items, reply.assembler.has_unreadable_call) == ([], True)


@pytest.mark.parametrize("markup", [HERMES, XML, TAGGED["glm"], TAGGED["deepseek v3.1"], TAGGED["harmony"]])
def test_markup_that_the_token_limit_cuts_is_not_shown(markup):
    for end in range(markup.index(">") + 1, re.search("</|<.call|<.tool.call.end", markup).end()):
        reply = Reply(["Let me see.\n", markup[:end]], "length")
        assert (reply.text, reply.calls) == ("Let me see.\n", []), markup[:end]


@pytest.mark.parametrize("left", ["</tool_call>", "<tool_call>\n", HERMES])
def test_markup_that_a_parser_leaves_beside_its_call_is_dropped(left):
    for steps in ([left, call("lookup", '{"q":"tern"}')], [call("lookup", '{"q":"tern"}'), left]):
        reply = Reply(steps)
        assert (reply.calls, reply.text) == ([TERN], "")


@pytest.mark.parametrize("markup", [HERMES, XML])
def test_a_call_that_ends_the_reasoning(markup):
    replies = [*however_cut(f"I need it.\n{markup}\n", field="reasoning"), *however_cut(f"<think>I need it.\n{markup}")]
    for reply in [*replies, Reply([thought(f"I need it.\n{markup}"), "\n\n"])]:
        assert (reply.reasoning, reply.calls) == ("I need it.\n", [TERN]) and "call_in_reasoning" in reply.repairs


@pytest.mark.parametrize(
    ("more", "then", "calls"),
    [("\nNo, I know it.", [], []), ("", ["A seabird."], []), ("", [call("lookup")], [("lookup", {})])],
    ids=["more reasoning", "an answer", "another call"],
)
def test_a_call_that_the_model_only_considered(more, then, calls):
    reply = Reply([*map(thought, f"Perhaps.\n{HERMES}{more}"), *then])
    assert (reply.reasoning, reply.calls) == (f"Perhaps.\n{HERMES}{more}", calls)


def test_reasoning_that_is_cut_off_keeps_its_markup():
    assert Reply([thought(text := f"Perhaps.\n{HERMES[:30]}")], "length").reasoning == text


ANALYSIS = "<|channel|>analysis<|message|>A bird.<|end|>"


@pytest.mark.parametrize(
    "text",
    [
        " <think>A bird.</think>\n\nA seabird.",
        "<thinking>A bird.</thinking>A seabird.",
        "<seed:think>A bird.</seed:think>A seabird.",
        "[THINK]A bird.[/THINK]A seabird.",
        "◁think▷A bird.◁/think▷A seabird.",
        "<|START_THINKING|>A bird.<|END_THINKING|><|START_RESPONSE|>A seabird.<|END_RESPONSE|>",
        f"{ANALYSIS}<|start|>assistant<|channel|>final<|message|>A seabird.<|return|>",
        f"<|start|>assistant{ANALYSIS}<|channel|>final <|constrain|>json<|message|>A seabird.",
    ],
)
def test_reasoning_as_text(text):
    for reply in however_cut(text):
        assert (reply.reasoning, reply.text, reply.repairs) == ("A bird.", "A seabird.", ["reasoning_as_text"])


def test_harmony_with_a_preamble_and_a_call():
    preamble = "<|start|>assistant<|channel|>commentary<|message|>Let me see.<|end|>"
    for reply in however_cut(f"{ANALYSIS}{preamble}<|start|>assistant{TAGGED['harmony']}"):
        assert (reply.reasoning, reply.text, reply.calls) == ("A bird.", "Let me see.", [TERN])


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("A bird.\n</think>\n\nA seabird.", "A bird.\n", "A seabird."),
        ("</think>\n\nA seabird.", "", "A seabird."),
        ("Close it with </think> and go on.", "", None),
        ("It ends so:\n```\n</think>\n```", "", None),
        ("Write:\n<think>\nfirst\n</think>\nand then the answer.", "", None),
    ],
)
def test_a_closer_with_no_opener(text, reasoning, answer):
    reply = Reply([text], whole=True)
    assert (reply.reasoning, reply.text) == (reasoning, answer or text)


def test_a_template_that_opens_the_block():
    for text in ("A bird.</think>A seabird.", "<think>A bird.</think>A seabird."):
        for reply in however_cut(text, opener="<think>"):
            assert (reply.reasoning, reply.text) == ("A bird.", "A seabird.")
    for reply in however_cut("A bird", "length", opener="<think>"):
        assert (reply.reasoning, reply.text) == ("A bird", "")
    for reply in however_cut("A seabird.", opener="<think>"):
        assert reply.text == "A seabird."
    parsed = Reply([thought("A bird."), "A seabird."], opener="<think>")
    assert (parsed.reasoning, parsed.text_so_far, parsed.repairs) == ("A bird.", "A seabird.", [])


def test_tags_that_the_prompt_asks_for_are_the_answer():
    text = "<thinking>A bird.</thinking><answer>A seabird.</answer>"
    for reply in however_cut(text, is_in_prompt=lambda tag, roles: tag == "<thinking>" and "system" in roles):
        assert (reply.reasoning, reply.text) == ("", text)


@pytest.mark.parametrize("text", ["A", "a < b, and x[0]", "```py\nx", '{"name": "Ada"', "[1]", "Use `<tool_call>` now"])
def test_ordinary_text_is_not_held_back(text):
    assert Reply(text).text_so_far == text


@pytest.mark.parametrize(
    "start", ["<tool_call>", 'So.\n<tool_call>{"name": "lookup", ...}</tool_call>', '{"input": "a"}', f"See:\n{XML}"]
)
def test_prose_after_a_tag_flows_again(start):
    assert Reply(start + " and so on" * 200).text_so_far.endswith("and so on")


def test_prose_after_a_tag_outlasts_the_token_limit():
    assert Reply([text := "So.\n<tool_call>\n名前と引数"], "length").text == text


def test_a_call_that_the_engine_announces_and_does_not_give():
    assert Reply(["Let me look."], "tool_calls").assembler.has_unreadable_call


def test_well_formed_text_comes_through_however_it_is_cut():
    """Answers about these very formats, with the markup quoted as Markdown does it."""
    rng = random.Random(0)
    tags = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<function=lookup>", "[TOOL_CALLS]", "<|channel|>"]
    words = [*tags, "lookup", "a", "<", "[", "{", "}", '"name":', "東😀", "|", "</", "<|"]
    markups = list((TAGGED | BARE).values())

    def paragraph():
        markup, sentence = rng.choice(markups), " ".join(["So", *rng.choices(words, k=rng.randrange(6)), "it is."])
        one_line = markup.replace("\n", "").replace("`", "")
        return rng.choice([sentence, f"````\n{markup}\n````", f"Use `{one_line}` here.", f"> {one_line}", "Yes."])

    for _ in range(1500):
        text = "\n\n".join(paragraph() for _ in range(rng.randrange(1, 5)))
        reasoning = "\n\n".join(paragraph() for _ in range(rng.randrange(3)))
        reply = Reply([*map(thought, cut_at_random(reasoning, rng)), *cut_at_random(text, rng)])
        assert (reply.reasoning, reply.text, reply.calls, reply.repairs) == (reasoning, text, [], [])


def test_any_text_is_read_alike_however_it_is_cut():
    rng = random.Random(0)
    words = [*TAGGED.values(), *BARE.values(), "<tool_call>", "</tool_call>", "<think>", "a</think>", "\n", "\n", "So."]
    words += ["`", "```\n", ":", " ", "<", "[", ANALYSIS, "<function=other>"]
    for _ in range(1500):
        text = "".join(rng.choices(words, k=rng.randrange(1, 5)))
        first, second = Reply([text]), Reply(cut_at_random(text, rng))
        assert (first.reasoning, first.text, first.calls) == (second.reasoning, second.text, second.calls), text


@pytest.mark.parametrize(
    ("start", "repeated"), [("", "`<tool_call>` "), ("", "<tool_call>\n"), (XML[:32], "word "), ("", " "), ("", HERMES)]
)
def test_work_grows_with_the_length_of_the_text(start, repeated):
    def work(count):
        return calls_made(Reply, [start, *[repeated] * count])

    assert work(2000) < 15 * work(200)


@pytest.mark.parametrize(
    ("steps", "tokens", "expected"),
    [
        (
            [thought("A think.") | {"content": "\n\nthink"}],
            [["<think>", "A", " think", ".", "</think>", "\n\n", "think", "<|im_end|>"]],
            ["think"],
        ),
        (["<think>a</think>a b"], [["<think>", "a", "</think>", "a", " b", "</s>"]], ["a", " b"]),
        (
            [thought("a"), "\n\n", "a", " <", "b", ""],
            [["a"], ["\n\n"], ["a"], [" <"], ["b"], ["</s>"]],
            ["a", " <", "b"],
        ),
        ([f"So.\n{XML}"], [["So", ".\n", "<", XML[1:]]], ["So", ".\n"]),
        (
            [f"{ANALYSIS}<|start|>assistant<|channel|>final<|message|>a"],
            [re.split(r"(<\|\w+\|>)", f"{ANALYSIS}<|start|>assistant<|channel|>final<|message|>a")],
            ["a"],
        ),
        ([thought("é Yes") | {"content": "Yes"}], [["\ufffd", " Yes", "</think>", "Yes", "</s>"]], ["Yes"]),
        (["a b"], [["token_id:1", "token_id:2"]], ["token_id:1", "token_id:2"]),
    ],
    ids=["whole", "tags", "streamed", "a call", "harmony", "reasoning that is not spelt", "ids"],
)
def test_logprobs_cover_the_text_and_nothing_else(steps, tokens, expected):
    (part,) = Reply(steps, whole=len(steps) == 1, logprobs=tokens).parts
    assert [each["token"] for each in part["logprobs"]] == expected
