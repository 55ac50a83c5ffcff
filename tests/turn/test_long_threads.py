"""Compaction, truncation and old images: a thread outlives the model's limits."""

import json
import re

import pytest

from proxy.translation.rewrites import IMAGE_PLACEHOLDER
from tests.support.client import WEATHER, after, assistant, function_call, function_output, text_of, user
from tests.support.engine import Answer, Refusal
from tests.support.shapes import portable_messages

RULE = {"role": "developer", "content": "RULE"}
HISTORY = [RULE, {"type": "additional_tools", "tools": [WEATHER]}, user("OLD question"), assistant("OLD answer")]
TRIGGER = {"type": "compaction_trigger"}
OVERFLOW = Refusal(400, "This model's maximum context length is 1000 tokens.")


def sent(engine):
    return json.dumps(portable_messages(engine.last["messages"]))


def facts_in(messages):
    return sorted(set(re.findall(r"fact\d\d", json.dumps(messages))))


def small_model(asked):
    """Takes 4,000 characters, and answers with every fact that it was shown."""
    return OVERFLOW if len(json.dumps(asked["messages"])) > 4000 else Answer([" ".join(facts_in(asked)) or "none"])


def long_history(turns):
    return [item for n in range(turns) for item in (user(f"fact{n:02} " + "pad " * 50), assistant("noted"))]


def managed(threshold=None):
    return {"context_management": [{"type": "compaction", "compact_threshold": threshold}]}


async def compact(gateway, **body):
    return await gateway.ok("POST", "/v1/responses/compact", json={"model": "m", **body})


@pytest.mark.parametrize("way", ["input", "previous response", "trigger, chained", "trigger, replayed"])
async def test_a_summary_replaces_the_history_but_not_its_rules_or_tools(gateway, engine, way):
    stored = await gateway.create(input=HISTORY, generate=False)
    engine.will(Answer(["GIST"]))
    if way.startswith("trigger"):
        response = await gateway.stream_to_end(input=[*HISTORY, TRIGGER])
        assert [item["type"] for item in response["output"]] == ["compaction"]
        link, kept = (after(response), []) if "chained" in way else ({}, [*HISTORY, *response["output"]])
    else:
        response = await compact(gateway, **({"input": HISTORY} if way == "input" else after(stored)))
        link, kept = {}, response["output"]
    assert "OLD answer" in sent(engine) and "GIST" not in str(response) and response["usage"]["total_tokens"] == 15
    await gateway.create(input=[*kept, user("NEXT")], **link)
    assert re.findall("RULE|OLD|GIST|NEXT", sent(engine)) == ["RULE", "GIST", "NEXT"]
    assert engine.last["tools"][0]["function"]["name"] == "weather"


async def test_user_messages_that_a_client_keeps_beside_a_summary_stay(gateway, engine):
    engine.will(Answer(["GIST"]))
    (item,) = (await gateway.create(input=[*HISTORY, TRIGGER], store=False))["output"]
    await gateway.create(input=[user("KEPT"), item, user("NEXT")])
    assert re.findall("KEPT|GIST|NEXT", sent(engine)) == ["KEPT", "GIST", "NEXT"]
    assert (await gateway.with_key("another").refused(input=[item]))["code"] == "invalid_encrypted_content"


@pytest.mark.parametrize(
    "history",
    [long_history(60), [user("a"), function_call("1"), function_output("1", json.dumps(long_history(60)))]],
    ids=["many turns", "one huge result"],
)
async def test_a_history_that_already_overflows_is_compacted_with_nothing_skipped(gateway, engine, history):
    engine.default = small_model
    output = (await compact(gateway, input=history))["output"]
    assert text_of(await gateway.create(input=[*output, user("All?")])).split() == facts_in(history)


@pytest.mark.parametrize(("body", "param"), [({"input": "a"}, "model"), ({"model": "m"}, "input")])
async def test_compaction_needs_a_model_and_a_history(gateway, body, param):
    reply = await gateway.post("/v1/responses/compact", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("answer", [Answer([" "]), Answer(["Half a summ"], "length")], ids=["empty", "cut off"])
async def test_a_bad_summary_never_replaces_a_history(gateway, engine, answer):
    engine.default = answer
    assert "summary" in (await gateway.ask(input=[*HISTORY, TRIGGER])).json()["error"]["message"]


async def test_context_management_compacts_once_reported_usage_passes_its_threshold(create_response, engine):
    full = Answer(["OLD answer"], usage={"prompt_tokens": 2000, "completion_tokens": 1})
    engine.will(full, Answer(["GIST"]), Answer(["REPLY"]))
    first = await create_response(input=[RULE, user("OLD question")], **managed(1000))
    second = await create_response(input="ASK", **managed(1000), **after(first))
    assert [item["type"] for item in second["output"]] == ["compaction", "message"]

    await create_response(input="NEXT", **managed(1000), **after(second))
    chained = sent(engine)
    await create_response(input=[*second["output"], user("NEXT")], **managed(1000))
    assert sent(engine) == chained and len(engine.requests) == 5
    assert re.findall("RULE|OLD|GIST|ASK|REPLY|NEXT", chained) == ["RULE", "GIST", "ASK", "REPLY", "NEXT"]


async def test_context_management_compacts_on_overflow(create_response, engine):
    engine.default = small_model
    response = await create_response(input=[*long_history(30), user("All?")], **managed())
    assert text_of(response).split() == facts_in(long_history(30))


async def test_truncation_drops_old_turns_for_the_engine_but_not_from_the_store(create_response, engine):
    engine.default = small_model
    response = await create_response(input=[RULE, *long_history(90), user("NEXT")], truncation="auto")
    assert (engine.said[0], engine.said[1][0], engine.said[-1]) == (("system", "RULE"), "user", ("user", "NEXT"))
    assert text_of(response).endswith("fact88 fact89") and len(engine.requests) <= 6
    engine.default = Answer(["ok"])
    await create_response(input="again", **after(response))
    assert len(facts_in(engine.last)) == 90


async def test_truncation_shortens_one_long_tool_loop_and_keeps_its_task(gateway, engine):
    engine.default = small_model
    rounds = [item for n in range(40) for item in (function_call(f"c{n}"), function_output(f"c{n}", f"fact{n:02}"))]
    assert text_of(await gateway.create(input=[user("TASK"), *rounds], truncation="auto")).endswith("fact39")
    assert "TASK" in sent(engine)


@pytest.mark.parametrize("options", [{"truncation": "auto"}, managed(), {}], ids=["truncation", "managed", "plain"])
async def test_a_request_that_cannot_fit_is_an_overflow(gateway, engine, options):
    engine.default = small_model
    error = await gateway.refused(input=[*long_history(3), user("huge " * 1000)], **options)
    assert error["code"] == "context_length_exceeded"


def image(name):
    return user([{"type": "input_image", "image_url": f"data:image/png;base64,{name}"}])


@pytest.mark.parametrize(
    ("most", "refusal"),
    [
        (0, Refusal(500, "image input is not supported - hint: you may need to provide the mmproj")),
        (0, Refusal(400, "m is not a multimodal model")),
        (2, Refusal(400, "At most 2 image(s) may be provided in one prompt.")),
    ],
    ids=["llama.cpp", "text only", "a cap"],
)
async def test_old_images_give_way_and_new_ones_are_refused(gateway, engine, most, refusal):
    engine.default = lambda asked: refusal if json.dumps(asked).count("base64,") > most else Answer(["ok"])
    history = [item for name in "ABCDE" for item in (image(name), assistant("seen"))]
    await gateway.stream_to_end(input=[*history, user("And?")])
    assert re.findall(r"base64,(.)", sent(engine)) == list("ABCDE"[5 - most :])
    assert sent(engine).count(IMAGE_PLACEHOLDER) == 5 - most
    assert (await gateway.refused(input=[*history, *[image("N")] * (most + 1)]))["code"] == "invalid_image"


async def test_audio_that_the_engine_cannot_take_is_a_400(gateway, engine):
    engine.default = Refusal(500, "audio input is not supported - hint: you may need to provide the mmproj")
    audio = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    assert "audio" in (await gateway.refused(input=[user([audio])]))["message"]
    assert engine.said == [("user", [audio])]
