"""What users do. Each story has its own chain or conversation, so the ledger knows what it must hold."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count, takewhile

from soak import audit, transports
from soak.client import Client
from soak.ledger import Conversation, Json, Turn, require, text_of
from soak.part import Part
from soak.payments import Payments
from soak.script import MODEL, Passage, question
from soak.streams import Socket
from soak.tool_stories import tell_tool_story

_TRANSPORTS = {"JSON": 40, "SSE": 28, "WebSocket": 17, "background": 15}
_SDK_SHARE = 0.03
_PAUSE_AFTER_SETBACK = 0.2
_serials = count()


class Story:
    def __init__(self, client: Client, goes_on: Callable[[], bool]) -> None:
        self.client, self.ledger, self.rng = client, client.ledger, client.rng
        self._goes_on = goes_on
        self._socket = Socket(client)
        self._uses_sdk = self._sometimes(_SDK_SHARE)

    async def tell(self, payments: Payments) -> None:
        plots: dict[Callable[[], Awaitable[None]], int] = {
            self._chain: 10,
            self._conversation: 4,
            self._replay: 3,
            self._unstored_chain: 1,
            self._left_running: 2,
            self._long_background: 1,
            partial(tell_tool_story, self.client, payments): 2,
        }
        try:
            await self.rng.choices(list(plots), list(plots.values()))[0]()
        finally:
            await self._socket.close()

    async def visit(self, replica: Part) -> None:
        """One turn of each kind at once. All go to this replica."""
        story = Story(replace(self.client, replicas=[replica]), self._goes_on)
        try:
            await asyncio.gather(*(story._take(story._new_turn(), transport) for transport in _TRANSPORTS))
        finally:
            await story._socket.close()

    def _sometimes(self, share: float) -> bool:
        return self.rng.random() < share

    def _steps(self, most: int) -> Iterator[int]:
        return takewhile(lambda _: self._goes_on(), range(self.rng.randint(2, most)))

    def _new_turn(self, parent: Turn | None = None, before: list[Passage] | None = None, stored: bool = True) -> Turn:
        rng, tenant = self.rng, self.client.tenant
        pause = rng.choice((0.2,) if self._uses_sdk else (0.01, 0.05)) if self._sometimes(0.15) else 0
        padding = rng.randbytes(1500).hex() if self._sometimes(0.1 if stored else 0.5) else ""
        asked = question(tenant, next(_serials), rng.randint(0, 6), pause, padding)
        # The long ones are stored once for a whole tree.
        instructions = rng.choice((None, None, f"{tenant} is brief.", f"{tenant} is {'very ' * 150}thorough."))
        turn = Turn(tenant, asked, parent, tuple(before or ()), instructions, stored)
        if stored:
            self.ledger.turns.append(turn)
        return turn

    async def _send(self, turn: Turn, transport: str, **fields: object) -> Json | None:
        client, body = self.client, _body(turn) | fields
        most = self.rng.randint(1, 8) if self._sometimes(0.4 if transport == "background" else 0.05) else None
        if transport == "JSON":
            response = await transports.plain(client, turn, body)
        elif transport == "SDK":
            response = await transports.retried(client, turn, body)
        elif transport == "background":
            response = await transports.background(client, turn, body, most)
        else:
            socket = self._socket if transport == "WebSocket" else None
            response = await transports.streamed(client, turn, body, socket, most)
        if response:
            self.ledger.acknowledged[transport] += 1
        else:
            await asyncio.sleep(_PAUSE_AFTER_SETBACK)
        return response

    async def _take(self, turn: Turn, transport: str = "", **fields: object) -> bool:
        """Whether the turn was acknowledged."""
        names = [name for name in _TRANSPORTS if turn.stored or name != "background"]
        if self._uses_sdk and turn.stored:
            transport = transport or "SDK"
        transport = transport or self.rng.choices(names, [_TRANSPORTS[name] for name in names])[0]
        if response := await self._send(turn, transport, **fields):
            turn.observe(response)
        return response is not None

    async def _chain(self) -> None:
        tree: list[Turn] = []
        for _ in self._steps(120 if self._sometimes(0.02) else 16):
            parent = (self.rng.choice(tree) if self._sometimes(0.15) else tree[-1]) if tree else None
            self.ledger.deeds["forks"] += bool(tree) and parent is not tree[-1]
            turns = [self._new_turn(parent) for _ in range(2 if tree and self._sometimes(0.05) else 1)]
            if len(turns) == 1:
                await self._take(turns[0])
            else:
                await asyncio.gather(self._take(turns[0], "JSON"), self._take(turns[1], "SSE"))
                self.ledger.deeds["forks"] += 1
            tree += [turn for turn in turns if turn.is_finished]
            if tree and self._sometimes(0.03):
                await self._delete(tree.pop(self.rng.randrange(len(tree))))
            if tree and self._sometimes(0.02):
                await self._pry(tree[-1])

    async def _delete(self, turn: Turn) -> None:
        # It is not found when an earlier try landed, though its reply was lost.
        await self.client.find("DELETE", f"/responses/{turn.id}")
        turn.deleted = True
        self.ledger.deeds["deletes"] += 1
        await audit.check_absent(self.client, turn, "a deleted turn is gone")

    async def _pry(self, turn: Turn) -> None:
        stranger, promise = self.client.stranger(), "another tenant's id is an unknown id"
        await audit.check_absent(stranger, turn, promise)
        require(await stranger.find("DELETE", f"/responses/{turn.id}") is None, promise, turn.id)
        self.ledger.deeds["tries at another tenant's id"] += 1

    async def _conversation(self) -> None:
        conversation = Conversation(self.client.tenant, (await self.client.insist("POST", "/conversations"))["id"])
        self.ledger.conversations.append(conversation)
        taken: list[Turn] = []
        for _ in self._steps(16):
            turns = [self._new_turn(before=conversation.passages) for _ in range(2 if self._sometimes(0.1) else 1)]
            conversation.pending, taken = turns, taken + turns
            if len(turns) == 1:
                await self._take(turns[0], conversation=conversation.id)
            else:
                await self._race(conversation, *turns)
            conversation.failed += [turn for turn in turns if turn.reported_failed]
            if any(turn.is_in_doubt for turn in turns):
                return  # It may yet land, so nothing after it could be predicted. The audit settles it.
            if len(turns) > 1 or conversation.failed:
                conversation.observe(await self.client.listed(f"/conversations/{conversation.id}/items"))
            else:
                conversation.passages += turns[0].exchange() if turns[0].status == "completed" else []
                conversation.pending = []
        if self._sometimes(0.1):
            await self.client.find("DELETE", f"/conversations/{conversation.id}")
            conversation.deleted = True
            self.ledger.deeds["deletes"] += 1
            for turn in taken:
                turn.before = ()

    async def _race(self, conversation: Conversation, *turns: Turn) -> None:
        """Two turns at once. One of them may find the other there already."""
        responses = await asyncio.gather(*(self._send(turn, "JSON", conversation=conversation.id) for turn in turns))
        for turn, rival, response in zip(turns, reversed(turns), responses, strict=True):
            if response and text_of(response) != turn.expected:
                turn.before += tuple(rival.whole_exchange())
                turn.expect()
            if response:
                turn.observe(response)
        self.ledger.deeds["races on a conversation"] += 1

    async def _replay(self) -> None:
        said: list[Passage] = []
        stored = self._sometimes(0.3)
        for _ in self._steps(16):
            turn = self._new_turn(before=said, stored=stored)
            if await self._take(turn, input=[{"role": role, "content": text} for role, text in (*said, turn.asked)]):
                said += turn.exchange()
                self.ledger.deeds["replays"] += 1

    async def _unstored_chain(self) -> None:
        turn = None
        for _ in self._steps(16):
            if not await self._take(turn := self._new_turn(turn, stored=False), "WebSocket"):
                return

    async def _long_background(self) -> None:
        """So that some are always running when a fault strikes."""
        tenant = self.client.tenant
        turns = [Turn(tenant, question(tenant, next(_serials), words=8, pause=0.1)) for _ in range(3)]
        self.ledger.turns += turns
        await asyncio.gather(*(self._take(turn, "background") for turn in turns))

    async def _left_running(self) -> None:
        """Nobody looks at this background turn again before the audit."""
        turn = self._new_turn()
        turn.observe(await self.client.insist("POST", "/responses", _body(turn) | {"background": True}))
        self.ledger.acknowledged["background"] += 1


def _body(turn: Turn) -> Json:
    body = {"model": MODEL, "input": turn.asked.text, "instructions": turn.instructions, "store": turn.stored}
    return body | {"previous_response_id": turn.parent and turn.parent.id}
