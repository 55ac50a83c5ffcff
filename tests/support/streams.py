"""Ways to read a part of an SSE stream."""

from tests.support.shapes import final_response


def stream_path(response, starting_after=None):
    """The path that streams a background response, from its start or from after one event."""
    position = "" if starting_after is None else f"&starting_after={starting_after}"
    return f"/v1/responses/{response['id']}?stream=true{position}"


async def read_until(events, kind):
    """The next events of a stream, up to the first of this kind."""
    seen = []
    while not seen or seen[-1]["type"] != f"response.{kind}":
        seen.append(await anext(events))
    return seen


async def start_stream(client, path=None, **body):
    """Reads a stream up to its first token. Returns a function that reads the rest, and gives the final Response."""
    stream, events = client.events(path, **body), []
    while not events or events[-1]["type"] != "response.output_text.delta":
        events.append(await anext(stream))

    async def rest():
        return final_response(events + [event async for event in stream])

    return rest


async def wait_until_logged(client, response, kind="output_text.delta"):
    """Returns once an event of this kind is in the store."""
    events = client.events(stream_path(response))
    await read_until(events, kind)
    await events.aclose()
