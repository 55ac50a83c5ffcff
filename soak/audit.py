"""After the faults: everything in the ledger is read back and continued."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from soak.client import Client
from soak.ledger import Conversation, Json, Ledger, Turn, Violation, require
from soak.script import MODEL, question

_AUDITORS = 48
_LISTED_SHARE = 0.05


def _continuation(turn: Turn, **link: object) -> Json:
    return {"model": MODEL, "input": turn.asked.text, "store": False, **link}


async def check_absent(client: Client, turn: Turn, promise: str) -> None:
    body = _continuation(Turn(client.tenant, question(client.tenant, 0)), previous_response_id=turn.id)
    require(await client.find("GET", f"/responses/{turn.id}") is None, promise, turn.id, "can be read")
    require(await client.find("POST", "/responses", body) is None, promise, turn.id, "can be chained")


async def _check_turn(client: Client, turn: Turn) -> None:
    if turn.deleted:
        await check_absent(client, turn, "a deleted turn is gone")
        return
    if (response := await client.find("GET", f"/responses/{turn.id}")) is None:
        require(turn.status is None, "an acknowledged turn can be read", turn.id, turn.status)
        return
    turn.observe(response)
    if not turn.is_finished:
        await client.finished(response["id"], turn.observe)
    child = Turn(turn.tenant, question(turn.tenant, 0), turn)
    response = await client.find("POST", "/responses", _continuation(child, previous_response_id=turn.id))
    require(response, "an acknowledged turn can be chained", turn.id)
    child.observe(response)
    if client.rng.random() < _LISTED_SHARE:
        listed = await client.listed(f"/responses/{turn.id}/input_items")
        require(listed == [*turn.history(), turn.asked], "a turn lists its exact history", turn.id)
    client.ledger.audited[f"{turn.status} turns"] += 1


async def _check_conversation(client: Client, conversation: Conversation) -> None:
    path = f"/conversations/{conversation.id}"
    exists = await client.find("GET", path) is not None
    require(exists != conversation.deleted, "a conversation lasts until it is deleted", conversation.id, exists)
    if exists:
        require(await client.stranger().find("GET", path) is None, "another tenant's id is an unknown id", path)
        conversation.observe(await client.listed(f"{path}/items"))
        turn = Turn(client.tenant, question(client.tenant, 0), before=tuple(conversation.passages))
        turn.observe(await client.insist("POST", "/responses", _continuation(turn, conversation=conversation.id)))
        client.ledger.audited["conversations"] += 1


async def audit(ledger: Ledger, client_of: Callable[[str], Client]) -> None:
    async def work(checks: Iterator[Callable[[], Awaitable[None]]]) -> None:
        for check in checks:
            try:
                await check()
            except Violation as violation:
                ledger.record(violation)

    turns = (partial(_check_turn, client_of(turn.tenant), turn) for turn in ledger.turns if turn.id)
    conversations = (partial(_check_conversation, client_of(each.tenant), each) for each in ledger.conversations)
    for checks in (turns, conversations):
        await asyncio.gather(*(work(checks) for _ in range(_AUDITORS)))
