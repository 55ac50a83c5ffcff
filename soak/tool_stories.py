"""What users do with tools, all through the SDK. Each story pays an invoice of its own, so its runs can be counted."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count

from soak.client import REFUSAL_CODES, Client, Setback
from soak.ledger import Json, require, text_of
from soak.payments import Payments
from soak.script import MODEL, Order
from soak.sdk import Sdk, sdk_of
from soak.timeline import AFTERMATH, REPLICA_LOST

_MODES = ({}, {}, {"stream": True}, {"background": True}, {"background": True, "stream": True})
_LOOKUP = {"type": "function", "name": "lookup", "parameters": {"type": "object"}}
_SLOW_SECONDS = 1.2
_RECEIPT = re.compile(r"receipt-\w+")
_ON_RECORD = "what ran is on record, and the model sees it"
_serials = count()


class ToolStory:
    def __init__(self, sdk: Sdk, payments: Payments) -> None:
        self._sdk, self._payments = sdk, payments
        self.client, self.ledger, self.rng = sdk.client, sdk.client.ledger, sdk.client.rng
        self._started = time.monotonic()
        # The tool is slow, or the engine after it, or neither. A client times out on most slow ones.
        seconds = self.rng.choice([(_SLOW_SECONDS, 0), (0, _SLOW_SECONDS), (0, 0)])
        self._order = self._new_order()._replace(tool_seconds=seconds[0], engine_seconds=seconds[1])
        self._impatient = any(seconds) and self.rng.random() < 0.6

    async def approval(self) -> None:
        link = self.rng.choice(("chain", "replay", "conversation"))
        body = self._with_tool("always") | (await self._new_conversation() if link == "conversation" else {})
        body["store"] = link != "replay" or self.rng.random() < 0.7
        asked = await self._complete(body | {"input": self._order.text})
        requests = _items(asked["output"], "mcp_approval_request")
        require(len(requests) == 1, "a call that needs approval asks for it", asked["id"], asked["output"])
        answer = {"type": "mcp_approval_response", "approval_request_id": requests[0]["id"]}
        if self.rng.random() < 0.1:
            answer["approve"] = False
        else:
            answer["approve"], self.ledger.warrants[self._order.invoice] = True, "approval"
        earlier = [{"role": "user", "content": self._order.text}, *asked["output"]] if link == "replay" else []
        body |= {"input": [*earlier, answer]} | ({"previous_response_id": asked["id"]} if link == "chain" else {})
        if not answer["approve"]:
            await self._complete(body)
            return

        async def approve(impatient: bool = False) -> None:
            response = await self._complete(body, impatient)
            if body["store"]:  # Else no result is kept, and a repeat is told only that the tool ran.
                self._check_result(response)

        repeat = self.rng.choice(("at once", "later", None))
        await asyncio.gather(approve(self._impatient), *([approve()] if repeat == "at once" else []))
        if repeat == "later":
            await approve()
        self.ledger.tools["repeats answered"] += bool(repeat)

    async def unapproved(self) -> None:
        """A tool that needs no approval, so that only the key keeps it from running again."""
        self.ledger.warrants[key := self._order.invoice] = "Idempotency-Key"
        body = self._with_tool("never") | {"input": self._order.text} | self.rng.choice(_MODES)
        body |= await self._new_conversation() if self.rng.random() < 0.3 else {}
        first = None
        for is_repeat in (False, True):
            try:
                response = await self._sdk.create(body, key, impatient=self._impatient and not is_repeat)
            except Setback as setback:
                self._excuse(str(setback))
                continue
            if response["status"] != "completed":
                self._excuse((response["error"] or {}).get("code", response["status"]))
                continue
            self._check_result(response)
            if first:
                require(response["id"] == first["id"], "a repeat gets the first one's response", key, first["id"])
            self.ledger.acknowledged["SDK with tools"] += not first
            self.ledger.tools["repeats answered"] += is_repeat
            first = response

    async def failure_after_a_tool(self) -> None:
        order = self._order._replace(engine_fails=True)
        self.ledger.warrants[order.invoice] = "Idempotency-Key"
        link = await self._new_conversation()
        body = self._with_tool("never") | link | {"input": order.text} | self.rng.choice(_MODES)
        with suppress(Setback):
            await self._sdk.create(body, order.invoice)
        faults = self.ledger.timeline.since(self._started)
        receipts = self._payments.receipts(order.invoice)
        if receipts and all(kind.startswith("engine") for kind in faults):
            items = await self._items_of(link)
            require([call["output"] for call in _items(items, "mcp_call")] == receipts, _ON_RECORD, link, items)
            heard = text_of(await self._complete(link | {"input": order.text}))
            require(_RECEIPT.findall(heard) == receipts, _ON_RECORD, link, heard)
            self.ledger.deeds["failures after a tool"] += 1

    async def two_loops(self) -> None:
        """Two agents share a conversation, and each has a function call waiting when the other goes on."""
        link = await self._new_conversation()

        async def call() -> str:
            body = link | {"tools": [_LOOKUP], "input": self._new_order().text}
            calls = _items((await self._complete(body))["output"], "function_call")
            require(len(calls) == 1, "two tool loops share a conversation", link, calls)
            return str(calls[0]["call_id"])

        async def answer(call_id: str) -> None:
            output = {"type": "function_call_output", "call_id": call_id, "output": f"result-of-{call_id}."}
            heard = text_of(await self._complete(link | {"tools": [_LOOKUP], "tool_choice": "none", "input": [output]}))
            require(output["output"] in heard, "two tool loops share a conversation", link, call_id, heard)

        call_ids = await asyncio.gather(call(), call())
        await asyncio.gather(*map(answer, call_ids))
        # These retries have no key, so a turn whose answer was lost with its replica may be there twice.
        if "replica kill" not in self.ledger.timeline.since(self._started):
            items = await self._items_of(link)
            for kind in ("function_call", "function_call_output"):
                found = sorted(item["call_id"] for item in _items(items, kind))
                require(found == sorted(call_ids), "a conversation holds exactly its turns", link, kind, found)
        self.ledger.deeds["pairs of tool loops"] += 1

    def _new_order(self) -> Order:
        return Order(self.client.tenant, f"invoice-{next(_serials)}")

    def _with_tool(self, approval: str) -> Json:
        tool = {"type": "mcp", "server_label": "bank", "server_url": self._payments.url, "require_approval": approval}
        return {"model": MODEL, "tools": [tool]}

    async def _new_conversation(self) -> Json:
        return {"conversation": (await self.client.insist("POST", "/conversations"))["id"]}

    async def _items_of(self, link: Json) -> list[Json]:
        return await self.client.items(f"/conversations/{link['conversation']}/items")

    async def _complete(self, body: Json, impatient: bool = False) -> Json:
        """Sends the request, with no key and in any mode, until it completes."""

        async def attempt() -> Json:
            mode = self.rng.choice([mode for mode in _MODES if body.get("store", True) or "background" not in mode])
            response = await self._sdk.create({"model": MODEL} | body | mode, impatient=impatient)
            if response["status"] != "completed":
                raise Setback(response["status"])
            return response

        response = await self.client.persist(attempt, about=self._order.invoice)
        self.ledger.acknowledged["SDK with tools"] += 1
        return response

    def _check_result(self, response: Json) -> None:
        """The answer quotes the results that the model was given."""
        heard, invoice = set(_RECEIPT.findall(text_of(response))), self._order.invoice
        about = (invoice, response["id"], text_of(response))
        if heard:
            shown = {call["output"] for call in _items(response["output"], "mcp_call")}
            require(shown <= heard <= set(self._payments.receipts(invoice)), "a result is the tool's own", *about)
            return
        self.ledger.tools["unknown outcomes"] += 1
        was_lost = self.ledger.timeline.since(self._started) & REPLICA_LOST
        require(was_lost, "an outcome is unknown only if its replica was lost", *about)

    def _excuse(self, cause: str) -> None:
        """A keyed request got no answer. That takes a fault, a full gateway or a starved engine."""
        self.ledger.tools["keyed requests that failed"] += 1
        faults = self.ledger.timeline.since(self._started - AFTERMATH)
        is_load = cause in (*REFUSAL_CODES, "engine_timeout")
        require(faults or is_load, "a keyed request is answered", self._order.invoice, cause)


type Plot = Callable[[ToolStory], Awaitable[None]]
PLOTS: dict[Plot, int] = {
    ToolStory.approval: 6,
    ToolStory.unapproved: 3,
    ToolStory.failure_after_a_tool: 1,
    ToolStory.two_loops: 1,
}


async def tell_tool_story(client: Client, payments: Payments, plot: Plot | None = None) -> None:
    plot = plot or client.rng.choices(list(PLOTS), list(PLOTS.values()))[0]
    async with sdk_of(client) as sdk:
        await plot(ToolStory(sdk, payments))


def _items(items: list[Json], kind: str) -> list[Json]:
    return [item for item in items if item["type"] == kind]
