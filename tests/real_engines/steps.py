"""Requests and checks that the standalone gateway's tests share with the middleware's."""

import contextlib
import json

from tests.support.processes import until

# The model writes about ten tokens a second, so every turn is short.
SHORT = {"model": "m", "temperature": 0, "max_output_tokens": 8}
ROOMY = SHORT | {"max_output_tokens": 100}
# A turn that goes on until it is stopped.
ENDLESS = {"input": "Count.", "max_output_tokens": 4000, "ignore_eos": True}
# This fills several blocks of an engine's cache.
LONG_QUESTION = f"Go on counting: {', '.join(map(str, range(1, 21)))},"


def system(content):
    return {"role": "system", "content": content}


def call_of(name, arguments):
    """A call in the dialect that both engines' parsers read."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def call_for(city):
    return call_of("weather", {"city": city})


@contextlib.asynccontextmanager
async def expecting_to_stop(engine):
    """Checks by the engine's own figures that an `ENDLESS` turn, begun and stopped in the block, was cut short."""
    await until(lambda: not engine.running_requests())
    before = engine.generated_tokens()
    yield
    await until(lambda: not engine.running_requests())
    assert engine.generated_tokens() - before < ENDLESS["max_output_tokens"]


async def hang_up_on_a_stream(client, engine):
    """Returns the response as it is stored afterwards."""
    async with expecting_to_stop(engine), contextlib.aclosing(client.events(**ENDLESS)) as events:
        response = (await anext(events))["response"]
        async for event in events:
            if event["type"] == "response.output_text.delta":
                break
        await until(engine.running_requests)
    await until(lambda: _is_stored(client, response))
    return await client.retrieve(response)


async def _is_stored(client, response):
    return (await client.get(f"/v1/responses/{response['id']}")).status_code == 200


async def cancel_a_background_turn(client, engine):
    """Returns the cancelled response."""
    async with expecting_to_stop(engine):
        response = await client.create(background=True, **ENDLESS)
        await until(engine.running_requests)
        return await client.ok("POST", f"/v1/responses/{response['id']}/cancel")
