"""The ways to take a turn. Each returns the Response that the client was promised, or None."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from soak.client import FINISHES, Client, Failure, Refused, Setback
from soak.ledger import UNFINISHED, Json, Turn, Violation, require
from soak.script import pause_for
from soak.sdk import sdk_of
from soak.streams import Socket, ending_of, read_sse
from soak.timeline import PAUSE


async def plain(client: Client, turn: Turn, body: Json) -> Json | None:
    with _noting_failure(turn):
        response: Json = await client.call("POST", "/responses", body)
        require(response["status"] == "completed", "a turn that is left alone completes or fails", response)
        return response
    return None


async def streamed(client: Client, turn: Turn, body: Json, socket: Socket | None, most: int | None) -> Json | None:
    """Over `socket`, or else as SSE. The client hangs up once it has `most` events."""
    events: list[Json] = []
    ended = False
    with _noting_failure(turn):
        if socket:
            ended = await socket.read(body, events, most)
        else:
            ended = await read_sse(client, "/responses", body | {"stream": True}, events, most)
    turn.id = events[0]["response"]["id"] if events else None
    if not ended:
        return None
    response = ending_of(events)
    if response["status"] == "failed":
        client.failed(response)
        turn.reported_failed = True
        return None
    require(response["status"] == "completed", "a turn that is left alone completes or fails", response)
    return response


async def background(client: Client, turn: Turn, body: Json, most: int | None) -> Json | None:
    started = time.monotonic()
    response = await _background(client, turn, body, most)
    if response and response["status"] == "failed":
        client.failed(response)
        # A pause outlasts the soak's short deadline for a first token, but it must not be taken for a lost replica.
        is_excused = client.ledger.timeline.since(started) != {PAUSE} or "engine" in response["error"]["message"]
        require(is_excused, "background turns outlast a pause of both replicas", response["id"], response["error"])
    return response


async def _background(client: Client, turn: Turn, body: Json, most: int | None) -> Json | None:
    """It is polled, streamed or resumed through any replica, and sometimes cancelled."""
    rng, events = client.rng, list[Json]()
    body = body | {"background": True}
    with _noting_failure(turn):
        if rng.random() < 0.5:
            turn.observe(await client.call("POST", "/responses", body))
        else:
            await _follow(client, "/responses", body | {"stream": True}, events, most)
    if events:
        turn.observe(events[0]["response"])
    if turn.id is None:
        return None
    path = f"/responses/{turn.id}"
    if rng.random() < 0.15:
        turn.observe(await client.insist("POST", f"{path}/cancel"))
        require(turn.is_finished, "a cancel ends the turn", turn.id, turn.status)
        client.ledger.deeds["cancels"] += 1
    if not events and rng.random() < 0.5:
        return await client.finished(turn.id, turn.observe)
    await _resume(client, path, events)
    if rng.random() < 0.2:
        await _resume(client, path, again := list[Json]())
        require(again == events, "a resumed stream has the events of the first", turn.id)
    return ending_of(events)


async def retried(client: Client, turn: Turn, body: Json) -> Json | None:
    """Through the SDK, under an `Idempotency-Key`. It times out on a slow turn, and may repeat a finished one."""
    rng, key = client.rng, secrets.token_hex(16)
    body = body | {"stream": rng.random() < 0.4}
    async with sdk_of(client) as sdk:
        try:
            response = await sdk.create(body, key, impatient=pause_for(turn.asked) > 0)
        except Setback:
            return None
        if response["status"] != "completed":
            return None
        turn.observe(response)
        with suppress(Setback):
            if rng.random() < 0.2:
                again = await sdk.create(body, key)
                require(again["id"] == turn.id, "a repeat gets the first one's response", turn.id, again["id"])
                turn.observe(again)
                client.ledger.deeds["repeats of a turn"] += 1
            if rng.random() < 0.05:
                with suppress(Refused):
                    other = await sdk.create(body | {"instructions": "Another."}, key)
                    raise Violation("another body under a key is refused", (turn.id, other["id"]))
    return response


@contextmanager
def _noting_failure(turn: Turn) -> Iterator[None]:
    """Ends the block at a setback."""
    try:
        yield
    except Setback as setback:
        turn.reported_failed = isinstance(setback, Failure)


async def _resume(client: Client, path: str, events: list[Json]) -> None:
    async def attempt() -> None:
        client.ledger.deeds["resumes"] += bool(events)
        position = f"&starting_after={len(events) - 1}" if events else ""
        await _follow(client, f"{path}?stream=true{position}", None, events)

    if not events or events[-1].get("response", {}).get("status", "queued") in UNFINISHED:
        await client.persist(attempt, FINISHES, path)


async def _follow(client: Client, path: str, body: Json | None, events: list[Json], most: int | None = None) -> None:
    try:
        await read_sse(client, path, body, events, most)
    finally:
        # When a follower loses the store, its stream ends in a failure that is its own and not the turn's.
        own = [at for at, event in enumerate(events) if "starting_after" in event.get("error", {}).get("message", "")]
        del events[own[0] if own else len(events) :]
    if own:
        raise client.setback("follower lost the store")
