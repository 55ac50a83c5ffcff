"""The routes under /v1/responses."""

import asyncio
import random
from contextlib import aclosing, nullcontext
from functools import partial

from msgspec import Raw

from proxy.edge.body import split_body
from proxy.edge.gateway import Gateway
from proxy.edge.idempotency import KeyedTurn, has_key, locator_of, new_turn_locator
from proxy.edge.request import Request
from proxy.edge.response import EventStreamResponse, Response, SseSink, json_response
from proxy.store.backend import StoreError
from proxy.store.doubt import retract
from proxy.store.turns import DONE, Address, StoredTurn, status_of
from proxy.translation.events import EventBuffer
from proxy.turn.approvals import erase_results_in
from proxy.turn.compact_request import compact_history
from proxy.turn.counting import count_input_tokens
from proxy.turn.idempotency import KeyClaim, KeyNote
from proxy.turn.plan import TurnPlan
from proxy.turn.turn import Turn
from proxy.wire.codec import Json
from proxy.wire.errors import ApiError, Cancelled, invalid, missing, not_found
from proxy.wire.events import Event
from proxy.wire.ids import locate
from proxy.wire.request import ResponseRequest, parse_request
from proxy.wire.response import failed

_LARGE_BODY = 2 * 1024 * 1024


async def create(request: Request, gateway: Gateway) -> Response:
    body = await request.body()
    members = await split_body(body, gateway.replays.split_known(request.caller.tenant, body))
    asked = parse_request(members)
    if len(body) > _LARGE_BODY:
        await asyncio.sleep(0)  # That took a while. Let other requests run.
    if asked.options.background:
        return await _create_in_background(request, gateway, asked, members)
    run = partial(_run_keyed_turn, members) if has_key(request) else _run_turn
    del body, members  # The answer may take minutes, and `asked` holds its own copy of what it needs.
    if asked.options.stream:
        return EventStreamResponse(partial(run, request, gateway, asked))
    return json_response(await run(request, gateway, asked, None))


async def _run_turn(
    request: Request,
    gateway: Gateway,
    asked: ResponseRequest,
    sink: SseSink | None,
    key: KeyClaim | None = None,
    next_sequence: int = 0,
) -> Json:
    # Once a tool has started, a repeat of the key can get no turn but this one, so it outlives its client.
    locator, must_finish = (locator_of(key.note.id), key.has_run_tools) if key else (None, None)
    async with gateway.admission.ticket(request.caller, "sse" if sink else "json") as ticket:
        with request.cancel_on_disconnect(ticket.cancel_scope, unless=must_finish):
            plan = await gateway.planner.plan(ticket, asked, locator=locator)
            return await Turn(gateway.resources, plan, ticket, sink, next_sequence=next_sequence, key=key).run()


async def _run_keyed_turn(
    members: dict[str, Raw], request: Request, gateway: Gateway, asked: ResponseRequest, sink: SseSink | None
) -> Json | None:
    keyed = KeyedTurn(request, gateway, asked, sink)
    try:
        key = await keyed.acquire(members)
        members.clear()
        if isinstance(key, KeyClaim):
            async with key.claim:
                await keyed.flush()
                return await _run_turn(request, gateway, asked, sink, key, keyed.next_sequence)
        response = await keyed.earlier_response(key)
    except ApiError as error:
        await keyed.fail(error)
        return None
    if sink:
        await keyed.stream(response)
    return response


async def _create_in_background(
    request: Request, gateway: Gateway, asked: ResponseRequest, members: dict[str, Raw]
) -> Response:
    keyed = KeyedTurn(request, gateway, asked, None)
    key = await keyed.acquire(members) if has_key(request) else None
    if isinstance(key, KeyNote):
        response, address = await keyed.earlier_response(key), keyed.address(key.id)
        if asked.options.stream and not await gateway.store.jobs.read_log(address, 0):
            return EventStreamResponse(lambda sink: KeyedTurn(request, gateway, asked, sink).stream(response))
    else:
        async with key.claim if key else nullcontext():
            plan = await _submit(request, gateway, asked, members, key)
        response, address = plan.response, plan.address
    if not asked.options.stream:
        return json_response(response)
    return EventStreamResponse(
        partial(_follow, request, gateway, address, response, 0, is_creator=not isinstance(key, KeyNote))
    )


async def _submit(
    request: Request, gateway: Gateway, asked: ResponseRequest, members: dict[str, Raw], key: KeyClaim | None
) -> TurnPlan:
    locator = locator_of(key.note.id) if key else new_turn_locator(asked)
    try:
        plan = await gateway.background.submit(request.caller, asked, members, locator)
    except StoreError as error:
        if error.in_doubt:  # If it was stored, a replica would take it for an orphan and run it.
            address = Address.of(request.caller.tenant, locator)
            retraction = gateway.resources.tasks.spawn(retract(gateway.store, address, None))
            if key:
                key.claim.end_after(retraction)
        raise
    if key:
        key.keep()
    return plan


async def compact(request: Request, gateway: Gateway) -> Response:
    asked = await _unstored_request(request)
    if not asked.options.model:
        raise missing("model")
    async with gateway.admission.ticket(request.caller, "json") as ticket:
        with request.cancel_on_disconnect(ticket.cancel_scope):
            plan = await gateway.planner.plan(ticket, asked, compacts=True)
            return json_response(await compact_history(gateway.resources, plan, ticket))


async def input_tokens(request: Request, gateway: Gateway) -> Response:
    asked = await _unstored_request(request)
    async with gateway.admission.ticket(request.caller, "json") as ticket:
        with request.cancel_on_disconnect(ticket.cancel_scope):
            count = await count_input_tokens(gateway.resources, await gateway.planner.plan(ticket, asked), ticket)
    return json_response({"object": "response.input_tokens", "input_tokens": count})


async def _unstored_request(request: Request) -> ResponseRequest:
    """The body as a turn that is neither streamed nor stored, whatever it says."""
    ignored = ("stream", "background", "generate", "prompt_cache_options")
    members = {name: value for name, value in (await request.members()).items() if name not in ignored}
    return parse_request(members | {"store": Raw(b"false")})


def address_of(request: Request) -> Address:
    """Where the response that the path names would be, if it is the caller's."""
    if locator := locate(request.path_param("id"), "resp"):
        return Address.of(request.caller.tenant, locator)
    raise not_found("response", request.path_param("id"))


async def _stored_turn(request: Request, gateway: Gateway) -> StoredTurn:
    if turn := await gateway.store.turns.get(address_of(request)):
        return turn
    raise not_found("response", request.path_param("id"))


async def retrieve(request: Request, gateway: Gateway) -> Response:
    turn, address = await _stored_turn(request, gateway), address_of(request)
    if request.query.get("stream", "").lower() not in ("true", "1"):
        return json_response(turn.response)
    start = request.query_int("starting_after", -1, -1, 2**48) + 1
    if not turn.response["background"]:
        raise invalid("stream", "Only a response that was created with 'background: true' can be streamed again.")
    if status_of(turn.row) == DONE and not await gateway.store.jobs.read_log(address, 0):
        message = "The events of this response have expired. Retrieve it without 'stream'."
        raise invalid("stream", message, "events_expired")
    return EventStreamResponse(partial(_follow, request, gateway, address, turn.response, start))


async def _follow(
    request: Request,
    gateway: Gateway,
    address: Address,
    response: Json,
    start: int,
    sink: SseSink,
    is_creator: bool = False,
) -> None:
    """Streams a background turn's log from the event numbered `start`. `is_creator` is for the turn's own request."""
    first = start
    with gateway.in_flight.reader(None if is_creator else request.caller) as reading:
        try:
            with request.cancel_on_disconnect(reading), reading:
                await sink.start()
                async with aclosing(gateway.tailer.chunks(address, start)) as chunks:
                    async for chunk in chunks:
                        start = chunk.end
                        await sink.send_chunk(chunk)
                        if chunk.is_terminal:
                            return
                if not (turn := await gateway.store.turns.get(address)):
                    raise Cancelled
                ending = EventBuffer(next_sequence=start)
                # A power cut can lose events that a reader has had, and a cancel then ends the log short of it.
                if turn.response["status"] in ("cancelled", "failed") and (
                    start > first or (start and not await gateway.store.jobs.read_log(address, start - 1))
                ):
                    ending.emit_status(turn.response)
            await sink.finish(ending.take())
        except ApiError as error:
            await sink.finish(_cut_off(response, start, error))


def _cut_off(response: Json, sequence: int, error: ApiError) -> list[Event]:
    """The end of a stream whose log is gone or out of reach. Clients take a stream that just stops for a success."""
    events = EventBuffer(next_sequence=sequence)
    if not isinstance(error, Cancelled):
        advice = f"Only this stream has failed: resume it with starting_after={sequence - 1}."
        error = ApiError(503, error.code, f"{error.message} {advice}")
    events.emit_end(failed(response, error), error)
    return events.take()


async def delete(request: Request, gateway: Gateway) -> Response:
    address = address_of(request)
    await erase_results_in(gateway.resources, address.partition, address.response, ancestors=False)
    if not await gateway.store.turns.delete(address):
        raise not_found("response", request.path_param("id"))
    return json_response({"id": request.path_param("id"), "object": "response", "deleted": True})


async def cancel(request: Request, gateway: Gateway) -> Response:
    turn = await _stored_turn(request, gateway)
    if not turn.response["background"]:
        raise invalid(None, "Only a background response can be cancelled. To stop another, close its connection.")
    pause = 0.05
    while status_of(turn.row) != DONE:
        await gateway.background.cancel(address_of(request))
        if status_of((turn := await _stored_turn(request, gateway)).row) != DONE:
            pause *= 2
            await asyncio.sleep(random.uniform(pause / 2, pause))  # Another cancel took it from us. Let that finish.
            turn = await _stored_turn(request, gateway)
    return json_response(turn.response)


async def input_items(request: Request, gateway: Gateway) -> Response:
    address, options = address_of(request), request.page_options()
    if (listing := await gateway.listings.up_to(address.partition, address.response)) is None:
        raise not_found("response", request.path_param("id"))
    return json_response(await listing.page(*options, skip_last_output=True))
