"""Listing and deleting what was stored, and the caches that must never change a history."""

import json
import random

import pytest
from openai.types.responses import ResponseItemList

from proxy.history.replays import STRIDE
from tests.support.client import WEATHER, after, assistant, function_call, function_output, user
from tests.support.engine import Answer, call, thought
from tests.translation.pure import messages_of

LONG = user("long " * STRIDE)


async def input_items(gateway, response, **query):
    return await gateway.ok("GET", f"/v1/responses/{response['id']}/input_items", params=query)


async def test_listed_items_are_whole_and_can_be_sent_back(gateway, engine):
    engine.will(Answer([thought("hm"), "Looking.", call("weather")]))
    picture = [{"text": "see", "type": "output_text"}, {"type": "input_image", "image_url": "data:image/png;base64,AA"}]
    echoed = [user(picture), assistant("Nice.") | {"id": None}, function_call("0"), function_output("0"), user("a")]
    first = await gateway.create(input=echoed, tools=[WEATHER], instructions="Not an item.")
    second = await gateway.create(input=[function_output("call_1")], **after(first))
    page = await input_items(gateway, second, order="asc")
    assert len(ResponseItemList.model_validate(page).data) == 9
    for items in (page["data"], [{"id": item["id"]} for item in page["data"]]):
        await gateway.create(input=items)
        assert engine.last["messages"] == engine.requests[1]["messages"]


@pytest.mark.parametrize("order", ["asc", "desc"])
async def test_paging_gives_each_item_once_even_when_ids_repeat(gateway, order):
    first = await gateway.create(input=[user(word) | {"id": "msg_same"} for word in "abc"])
    last = await gateway.create(input="d", **after(first))
    pages = [await input_items(gateway, last, order=order, limit=2)]
    while pages[-1]["has_more"]:
        pages.append(await input_items(gateway, last, order=order, limit=2, after=pages[-1]["last_id"]))
    texts = [item["content"][0]["text"] for page in pages for item in page["data"]]
    assert (texts if order == "asc" else texts[::-1], len(pages)) == (["a", "b", "c", "ok", "d"], 3)


@pytest.mark.parametrize("query", [{"limit": 0}, {"limit": 101}, {"limit": "x"}, {"order": "up"}, {"after": "msg_1"}])
async def test_a_bad_page_is_a_400(gateway, query):
    reply = await gateway.get(f"/v1/responses/{(await gateway.create(input='a'))['id']}/input_items", params=query)
    assert (reply.status_code, [reply.json()["error"]["param"]]) == (400, list(query))


async def test_deleting_a_turn_takes_its_text_and_the_tool_halves_that_it_orphans(gateway, engine):
    engine.will(Answer([call("weather")]), Answer(["secret", call("weather", call_id="call_2")]))
    first = await gateway.create(input="a", tools=[WEATHER])
    middle = await gateway.create(input=[function_output("call_1", "secret")], tools=[WEATHER], **after(first))
    last = await gateway.create(input=[function_output("call_2")], **after(middle))
    await gateway.create(input="warm the caches", **after(last))
    assert "secret" in str(await input_items(gateway, last))

    await gateway.ok("DELETE", f"/v1/responses/{middle['id']}")
    await gateway.create(input="b", **after(last))
    assert engine.last["messages"] == [user("a"), assistant("ok"), user("b")]
    assert "secret" not in str(await input_items(gateway, last))
    assert (await gateway.refused(input="b", **after(middle)))["code"] == "previous_response_not_found"


async def test_an_unstored_turn_leaves_nothing_to_refer_to(gateway):
    response = await gateway.create(input="a", store=False)
    assert (await gateway.get(f"/v1/responses/{response['id']}")).status_code == 404
    assert (await gateway.refused(input="b", **after(response)))["code"] == "previous_response_not_found"
    assert (await gateway.refused(input=[{"id": response["output"][0]["id"]}]))["code"] == "item_not_found"


async def test_a_replayed_reference_does_not_outlive_its_turn(gateway):
    response = await gateway.create(input="a")
    history = [LONG, {"id": response["output"][0]["id"]}, user("b")]
    await gateway.create(input=history)
    await gateway.ok("DELETE", f"/v1/responses/{response['id']}")
    assert (await gateway.refused(input=history))["code"] == "item_not_found"


async def test_a_replay_is_right_however_it_differs_from_those_before(gateway, engine):
    """Items have one size and one ending, so that nothing but their whole text tells histories apart."""
    rng, histories = random.Random(0), [[LONG]]

    def item(role):
        return {"role": role, "content": rng.choice("ab") + "." * 300}

    for _ in range(80):
        history = list(rng.choice(histories[-4:]))
        at = rng.randrange(1, len(history) + 1)
        match rng.choice(["grow", "grow", "call", "edit", "rewind", "retry"]):
            case "grow":
                history += [item("assistant"), item(rng.choice(["user", "developer"]))]
            case "call":
                history += [function_call("1", status="incomplete"), *[function_output("1")] * rng.randrange(2)]
            case "edit" if at < len(history) and "role" in history[at]:
                history[at] = item(history[at]["role"])
            case "rewind":
                del history[at:]
        histories.append(history)
        instructions = rng.choice([None, "Rule."])
        body = json.dumps({"input": history, "instructions": instructions}, indent=rng.choice([None, None, None, 1]))
        await gateway.ok("POST", "/v1/responses", content=body)
        assert engine.last["messages"] == messages_of(history, instructions)


async def test_a_replay_that_was_refused_for_half_a_pair_can_be_mended(gateway, engine):
    history = [LONG, function_call("1")]
    for _ in range(2):
        await gateway.refused(input=history)
    await gateway.create(input=[*history, function_output("1")])
    assert engine.said[-1] == ("tool", "sunny")


async def test_a_replay_that_ends_in_a_reference_is_stored_whole(gateway, engine):
    first = await gateway.create(input=[LONG])
    second = await gateway.create(input=[LONG, {"id": first["output"][0]["id"]}, user("b")])
    await gateway.create(input="c", **after(second))
    assert engine.last["messages"] == [LONG, assistant("ok"), user("b"), assistant("ok"), user("c")]
