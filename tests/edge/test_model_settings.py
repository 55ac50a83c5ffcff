"""The settings of each model or alias."""

import json
import re
from pathlib import Path

import pytest

from proxy.settings import Settings, SettingsError, load_settings
from proxy.translation.rewrites import IMAGE_PLACEHOLDER
from tests.support.client import after, assistant, function_call, function_output, items_of, text_of, user
from tests.support.engine import PADDING, RESET, Answer, Refusal, script_paused_answer, thought
from tests.support.polling import create_when_accepted
from tests.support.shapes import final_response

SECRET = "a private thought"
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}


def loaded(tmp_path, text, **given):
    (tmp_path / "gateway.toml").write_text(text)
    return load_settings({"config": tmp_path / "gateway.toml", **given})


def test_the_example_in_the_docs_loads(tmp_path):
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    settings = loaded(tmp_path, re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    model = settings.for_model("gpt-4o-mini", settings.aliases()["gpt-4o*"])
    assert (model.context_length, model.defaults["top_k"], model.defaults["temperature"]) == (32768, 20, 0.7)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("context = 1", "model.m.context: no such setting"),
        ("context_length = 0", "model.m.context_length"),
        ('show_reasoning = "no"', "'summary', 'content' or 'hidden'"),
        ('input_modalities = ["image"]', 'takes "text"'),
        ("defaults.temperature = -1", "model.m.defaults.temperature"),
        ('defaults.reasoning.effort = "much"', "model.m.defaults.reasoning.effort"),
        ("defaults.temprature = 1", "write temperature, not temprature"),
        ("defaults.max_tokens = 1", "write max_output_tokens"),
        ("defaults.stream = true", "stream cannot have a default"),
        ("defaults.since = 2027-01-01", "model.m.defaults.since"),
        ('alias_of = "b"', "keep one of the two"),
    ],
)
def test_a_mistake_is_named(tmp_path, line, named):
    with pytest.raises(SettingsError, match=named):
        loaded(tmp_path, f"[model.m]\n{line}", alias=["m=a"])


@pytest.mark.parametrize(
    ("name", "model", "length"),
    [
        ("gpt-4o", "qwen", 5),
        ("gpt-5", "qwen", 4),
        ("codex-1", "qwen", 3),
        ("other", "qwen", 2),
        ("qwen", "qwen", 2),
        ("qwen:latest", "qwen:latest", 2),
        ("gpt-oss", "gpt-oss", 1),
    ],
)
def test_the_most_specific_table_counts(name, model, length):
    tables = {"*": {}, "qwen": {}, "codex-*": {}, "gpt-*": {"alias_of": "qwen"}, "gpt-4o": {}}
    tables = {key: table | {"context_length": rank} for rank, (key, table) in enumerate(tables.items(), 1)}
    assert Settings(model=tables).for_model(name, model).context_length == length


async def test_defaults_fill_in_what_the_caller_left_out(serve_gateway, engine):
    own = {"temperature": 0.6, "top_k": 20, "chat_template_kwargs": {"a": 1}, "truncation": "auto"}
    fast = {"chat_template_kwargs": {"enable_thinking": False}, "reasoning": {"effort": "low"}, "max_output_tokens": 9}
    fast["thinking"] = {"type": "disabled"}
    tables = {"m": {"defaults": own}, "gpt-4o*": {"alias_of": "m", "defaults": fast}}
    gateway = await serve_gateway(engine, model=tables)
    names = ("model", "temperature", "top_k", "chat_template_kwargs", "reasoning_effort", "max_tokens", "thinking")

    def sent():
        return [engine.last.get(name) for name in names]

    response = await gateway.create(input="a", model="gpt-4o-mini", reasoning={"effort": None, "summary": "auto"})
    assert sent() == ["m", 0.6, 20, {"a": 1, "enable_thinking": False}, "low", 9, {"type": "disabled"}]
    assert (response["model"], response["temperature"], response["truncation"]) == ("gpt-4o-mini", 0.6, "auto")
    assert response["reasoning"] == {"effort": "low", "summary": "auto"}
    given = {"temperature": 0, "top_k": 1, "chat_template_kwargs": {"enable_thinking": True, "b": 2}}
    given |= {"reasoning": {"effort": "high"}, "max_output_tokens": 50, "thinking": {"type": "enabled"}}
    response = await gateway.create(input="a", model="gpt-4o", truncation="disabled", **given)
    assert sent() == ["m", 0, 1, {"a": 1, "enable_thinking": True, "b": 2}, "high", 50, {"type": "enabled"}]
    assert response["truncation"] == "disabled"
    await gateway.create(input="a", model=None)
    assert sent() == ["m", 0.6, 20, {"a": 1}, None, None, None]
    await gateway.ok("POST", "/v1/responses/compact", json={"model": "gpt-4o", "input": [user("a"), assistant("A")]})
    assert sent() == ["m", None, 20, {"a": 1, "enable_thinking": False}, None, None, {"type": "disabled"}]
    await gateway.ok("POST", "/v1/chat/completions", json={"model": "gpt-4o", "messages": [user("a")]})
    assert sent() == ["m", *[None] * 6]


async def test_tables_are_reloaded(start_gateway, start_engine, tmp_path):
    engines, path = [start_engine("a"), start_engine("b")], tmp_path / "gateway.toml"
    path.write_text("[model.a]\ndefaults.top_k = 1\n")
    gateway = start_gateway("--config", path, engines=engines)
    await gateway.refused(404, input="a", model="fast")
    path.write_text('[model.fast]\nalias_of = "a"\ndefaults.top_k = 2\n')
    await create_when_accepted(gateway, input="a", model="fast")
    assert engines[0].last["top_k"] == 2


SHOWN = {
    "summary": ({"summary": [{"type": "summary_text", "text": SECRET}]}, "response.reasoning_summary_text.delta"),
    "content": (
        {"summary": [], "content": [{"type": "reasoning_text", "text": SECRET}]},
        "response.reasoning_text.delta",
    ),
    "hidden": ({"summary": []}, None),
}


def readable(item):
    return {name: item[name] for name in ("summary", "content") if name in item}


@pytest.fixture(params=SHOWN)
def mode(request):
    return request.param


@pytest.fixture
async def showing(serve_gateway, engine, mode):
    """A gateway that shows the reasoning of `m` in each way in turn."""
    return await serve_gateway(engine, model={"m": {"show_reasoning": mode}})


@pytest.mark.parametrize("body", [{}, {"background": True}], ids=["foreground", "background"])
async def test_reasoning_is_shown_as_set_and_always_returns_to_the_model(showing, engine, mode, body):
    engine.will(Answer([thought(SECRET), "A"]))
    showing.headers["idempotency-key"] = "once"
    events = await showing.all_events(input="a", enable_response_messages=True, **body)
    first = final_response(events)
    assert readable(first["output"][0]) == SHOWN[mode][0]
    assert next((event["type"] for event in events if event.get("delta") == SECRET), None) == SHOWN[mode][1]
    again = await showing.all_events(input="a", enable_response_messages=True, **body)
    assert [event["type"] for event in again] == [event["type"] for event in events]
    assert final_response(again)["output"] == first["output"]
    del showing.headers["idempotency-key"]
    for history in ({"input": "b", **after(first)}, {"input": [user("a"), *first["output"], user("b")]}):
        second = await showing.create(enable_response_messages=True, **history)
        assert engine.last["messages"][1]["reasoning_content"] == SECRET
    inspected = await showing.ok("GET", f"/inspect/responses/{second['id']}/prompt")
    assert {SECRET in json.dumps(seen) for seen in (events, again, second, inspected)} == {mode != "hidden"}


async def test_reasoning_that_was_cut_off_is_kept(showing, engine, mode):
    engine.will(Answer([thought(SECRET), PADDING, RESET]))
    first = await showing.stream_to_end(input="a")
    assert (first["status"], readable(first["output"][0])) == ("failed", SHOWN[mode][0])
    await showing.create(input=[user("a"), *first["output"], user("b")])
    assert engine.last["messages"][1]["reasoning_content"] == SECRET


async def test_a_cancelled_background_turn_is_rebuilt_from_its_log(showing, engine, mode):
    resume = script_paused_answer(engine, thought(SECRET))
    response = await showing.create(input="a", background=True)
    path, events = f"/v1/responses/{response['id']}", []
    async for event in showing.events(f"{path}?stream=true"):
        events.append(event)
        if event["type"] == (SHOWN[mode][1] or "response.output_item.added"):
            await showing.ok("POST", f"{path}/cancel")
    resume.set()
    assert [readable(item) for item in items_of(final_response(events), "reasoning")] == [SHOWN[mode][0]]


async def test_media_that_the_model_does_not_take_is_never_sent(serve_gateway, engine):
    gateway = await serve_gateway(engine, model={"blind": {"alias_of": "m", "input_modalities": ["text"]}})
    history = [user([IMAGE, AUDIO]), function_call("1"), function_output("1", [IMAGE])]
    first = await gateway.create(input=history, model="blind")
    assert [said.count("left out") for _, said in engine.said] == [2, 0, 1]
    for part, word in ((IMAGE, "image"), (AUDIO, "audio")):
        error = await gateway.refused(input=[user([part])], model="blind", **after(first))
        assert (error["code"], error["message"]) == ("invalid_image", f"The model 'blind' takes no {word} input.")
    assert len(engine.requests) == 1
    await gateway.create(input="b", **after(first))
    assert json.dumps(engine.last).count("AAAA") == 3


@pytest.mark.parametrize("part", [IMAGE, AUDIO], ids=["image", "audio"])
async def test_a_tools_media_does_not_end_a_run_on_a_text_only_model(create_response, engine, part):
    refusal = Refusal(400, "m is not a multimodal model")
    engine.default = lambda asked: refusal if "AAAA" in json.dumps(asked) else Answer(["ok"])
    response = await create_response(input="a")
    for turn in range(1, 4):
        added = [function_call(str(turn)), function_output(str(turn), [part, part])]
        response = await create_response(input=added, **after(response))
        assert (text_of(response), json.dumps(engine.last).count("left out")) == ("ok", 2 * turn)
    assert text_of(await create_response(input="b", **after(response))) == "ok"


async def test_a_cap_on_images_leaves_a_tools_newest(gateway, engine):
    refusal = Refusal(400, "At most 1 image(s) may be provided in one prompt.")
    engine.default = lambda asked: refusal if json.dumps(asked).count("base64") > 1 else Answer(["ok"])
    newest = {"type": "input_image", "image_url": "data:image/png;base64,BBBB"}
    await gateway.create(input=[user([IMAGE]), function_call("1"), function_output("1", [IMAGE, newest])])
    assert (json.dumps(engine.last).count(IMAGE_PLACEHOLDER), "BBBB" in json.dumps(engine.last)) == (2, True)
