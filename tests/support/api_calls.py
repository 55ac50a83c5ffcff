"""Single requests that many tests make, and short ways to build a history."""

import random

from tests.support.client import after, user


async def post_chat(client, **body):
    return await client.post("/v1/chat/completions", json={"model": "m", "messages": [user("a")], **body})


async def get_status(client, path):
    return (await client.get(path)).status_code


async def model_names(client):
    return {card["id"] for card in (await client.ok("GET", "/v1/models"))["data"]}


async def cancel_response(client, response):
    return await client.ok("POST", f"/v1/responses/{response['id']}/cancel")


async def delete_response(gateway, response):
    """Returns the HTTP status of the deletion."""
    return (await gateway.delete(f"/v1/responses/{response['id']}")).status_code


async def create_chain(gateway, *texts, **body):
    """Creates one turn for each text, each following the one before. Returns the responses."""
    turns = []
    for text in texts:
        turns.append(await gateway.create(input=text, **body, **(after(turns[-1]) if turns else {})))
    return turns


def incompressible_text(seed, size):
    """Text that compression cannot hide."""
    return random.Random(seed).randbytes(size // 2).hex()
