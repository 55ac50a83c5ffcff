"""Single requests that many tests make, and short ways to build a history."""

import random

from tests.support.client import after, user


async def chat(client, **body):
    return await client.post("/v1/chat/completions", json={"model": "m", "messages": [user("a")], **body})


async def status(client, path):
    return (await client.get(path)).status_code


async def model_names(client):
    return {card["id"] for card in (await client.ok("GET", "/v1/models"))["data"]}


async def cancel(client, response):
    return await client.ok("POST", f"/v1/responses/{response['id']}/cancel")


async def delete(gateway, response):
    return (await gateway.delete(f"/v1/responses/{response['id']}")).status_code


async def chain(gateway, *texts, **body):
    turns = []
    for text in texts:
        turns.append(await gateway.create(input=text, **body, **(after(turns[-1]) if turns else {})))
    return turns


def noise(seed, size):
    """Text that compression cannot hide."""
    return random.Random(seed).randbytes(size // 2).hex()
