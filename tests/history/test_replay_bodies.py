"""A replay's body is split without parsing again the items that it repeats."""

import json
import random

from proxy.history import replays
from tests.support.api_calls import incompressible_text
from tests.support.client import assistant, user

PAST = [user(incompressible_text(0, 9000)), assistant("b"), user("c")]
KNOWN = json.dumps(PAST)[:-1]


async def post(gateway, body):
    return await gateway.post("/v1/responses", content=body.encode(), headers={"content-type": "application/json"})


async def test_only_what_a_replay_adds_is_parsed(start_asgi_gateway, engine, monkeypatch):
    gateway, parsed, split = await start_asgi_gateway(), [], replays.split_object
    monkeypatch.setattr(replays, "split_object", lambda body: parsed.append(len(body)) or split(body))
    for items in (PAST, [*PAST, assistant("d"), user("e")]):
        await post(gateway, json.dumps({"model": "m", "input": items, "instructions": "Rule."}))
    assert engine.said == [("system", "Rule."), *((item["role"], item["content"]) for item in items)]
    assert len(parsed) == 1 and parsed[0] < 500


async def test_a_body_means_the_same_whether_or_not_its_items_are_known(start_asgi_gateway, engine):
    warm, cold, rng = await start_asgi_gateway(), await start_asgi_gateway(cache_size=1), random.Random(0)
    endings = [
        "]",
        "]",
        ' , {"role": "user", "content": "d"}]',
        ',{"role":"user","content":"\\ud83d"}]',
        ",]",
        "x]",
        "",
    ]
    members = ['"input": %s', '"input": %s', '"x\\"input": %s', '"other": {"input": %s}', '"input": [{"input": %s}]']
    for _ in range(60):
        await post(warm, f'{{"input": {KNOWN}]}}')
        chosen = [rng.choice(members) % (KNOWN + rng.choice(endings)) for _ in range(rng.choice([1, 1, 2]))]
        body = "{" + ", ".join([*chosen, *rng.sample(['"input": "last"', '"store": false', '"model": "m"'], 1)]) + "}"
        outcomes = []
        for gateway in (warm, cold):
            reply = await post(gateway, body)
            outcomes.append(engine.said if reply.status_code == 200 else reply.json())
        assert outcomes[0] == outcomes[1]
