"""What a turn adds to its conversation when it fails after a tool has run, and when it is the retry of such a turn.

A failed turn adds its input and its calls. Its retry starts with those calls as its own output, and adds only the rest.
"""

from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from proxy.bounds.footprint import parsed_size
from proxy.bounds.holding import Holding
from proxy.store.conversations import Conversation
from proxy.store.once import ClaimRow, OwnClaim
from proxy.store.reading import read_row
from proxy.store.records import NO_ITEMS, ItemsRecord, inflate_value
from proxy.store.turns import DELETED, Address, NewTurn, status_of
from proxy.tools.registry import ToolRegistry
from proxy.translation.entries import ControlItem
from proxy.translation.hosted_items import HostedItem, ItemRole
from proxy.turn.plan import TurnPlan
from proxy.turn.resources import TurnResources
from proxy.wire.codec import Json, decode, encode
from proxy.wire.errors import ApiError, Cancelled
from proxy.wire.ids import locate_item

_MOST_ROWS = 64


def _needs_no_answer(registry: ToolRegistry, item: Json) -> bool:
    """Whether an output item can stand in a history that the client has never seen."""
    return item["type"] in ("message", "reasoning") or registry.role_of(item) in (ItemRole.SETUP, ItemRole.CALL)


def new_items(turn: NewTurn, output: Sequence[Json]) -> ItemsRecord | None:
    """What the conversation lacks of a turn with this output. An item of another turn shows that it has the input."""
    own = [item for item in output if (made_by := locate_item(item["id"])) and made_by.turn == turn.address.turn]
    if not own:
        return None
    return ItemsRecord(Raw(turn.input) if len(own) == len(output) else NO_ITEMS, Raw(encode(own)), turn.tokens)


def what_ran(registry: ToolRegistry, turn: NewTurn, output: Sequence[Json]) -> ItemsRecord | None:
    """What a failed turn adds: the calls that the gateway made and what led to them, but no half-written answer."""
    end = max((index for index, item in enumerate(output, 1) if registry.role_of(item) is ItemRole.CALL), default=0)
    return new_items(turn, [item for item in output[:end] if _needs_no_answer(registry, item)])


async def join_what_ran(
    resources: TurnResources, turn: NewTurn, output: Sequence[Json], reason: ApiError
) -> tuple[NewTurn, Conversation | None]:
    """For a background turn that is ended from its log: its record, and the conversation that it joins if any."""
    unfinished = [item for item in output if item.get("status") == "incomplete"]
    if isinstance(reason, Cancelled) and any(map(resources.registry.approval_of, unfinished)):
        return turn, None  # An approved call outlives a cancel, and the turn's replica adds it with its result.
    named = turn.response.get("conversation")
    if named and (items := what_ran(resources.registry, turn, output)):
        try:
            conversation = await resources.store.conversations.get(turn.address.tenant, named["id"])
        except ApiError as error:
            if error.status != 404:
                raise
        else:
            return replace(turn, joins=items), conversation
    return turn, None


class EarlierTry(NamedTuple):
    """What the conversation has of an earlier try of the same request."""

    output: list[Json]
    loaded: int
    """How many of those items are in the history that the turn has loaded. If any is, so is the input."""
    parent: str
    """The key of the row that the request followed."""
    is_answered: bool


class EarlierTries:
    """Finds out whether a turn in a conversation is a retry. Only one that can run tools can be."""

    def __init__(self, resources: TurnResources, plan: TurnPlan) -> None:
        self.lock: OwnClaim | None = None
        """Keeps out other requests with the same approvals, until this turn has joined or failed to."""
        self._resources = resources
        self._plan = plan

    async def find(self) -> EarlierTry | None:
        plan, conversation = self._plan, self._plan.history.conversation
        if not (conversation and plan.options.store):
            return None
        newest = conversation.newest
        if approvals := self._approvals():
            await self._take_lock(conversation, approvals)
            newest = (
                await self._resources.store.conversations.get(plan.caller.tenant, conversation.fields["id"])
            ).newest
        earlier = await self._search(conversation, newest, approvals)
        if earlier and not approvals and await self._has_succeeded(Address.of_row(conversation.partition, newest)):
            return None
        return earlier

    async def _has_succeeded(self, address: Address) -> bool:
        """A turn can end on a call without failing: its answer was empty, or it ran out of tokens."""
        turn = await self._resources.store.turns.get(address)
        return turn is not None and turn.response["status"] in ("completed", "incomplete")

    def _approvals(self) -> list[str]:
        items = [entry.item for entry in self._plan.input.entries if isinstance(entry, ControlItem)]
        hosted = [item for item in items if isinstance(item, HostedItem) and item.item_role is ItemRole.APPROVAL]
        return [getattr(item, item.approval_field) for item in hosted if item.approval_field]

    async def _take_lock(self, conversation: Conversation, approvals: list[str]) -> None:
        once, lost = self._resources.once, None
        place = ClaimRow(conversation.partition, f"w{sha256(encode(sorted(approvals))).hexdigest()[:32]}")
        while not isinstance(held := await once.claim(place, None, 0, lost), OwnClaim):
            lost = await once.wait(place, held)
        self.lock = held

    async def _read(self, partition: str, key: str) -> tuple[ItemsRecord, str]:
        """A row's items and its parent. A row that is gone ends the search."""
        held = Holding()  # The request keeps it, since the items may become the turn's output.
        row = await read_row(self._resources.store.backend, partition, key, held)
        if row is None or status_of(row) == DELETED:
            return ItemsRecord(), ""
        record = await inflate_value(row.data, ItemsRecord, held)
        await held.grow(parsed_size(bytes(record.input)) + parsed_size(bytes(record.output)))
        return record, row.parent

    async def _search(self, conversation: Conversation, key: str, approvals: list[str]) -> EarlierTry | None:
        """Goes back from the row `key` to one with this request's input.

        The same words may be said twice, so they are a retry only of the conversation's last turn, and only if that was
        never answered. An approval is given once, so any turn since it was asked for will do.
        """
        registry, partition = self._resources.registry, conversation.partition
        asked_in = {Address(partition, asked.turn).items for name in approvals if (asked := locate_item(name))}
        output: list[Json] = []
        loaded, is_loaded = 0, False
        for _ in range(_MOST_ROWS):
            if not key or key in asked_in:
                break
            record, parent = await self._read(partition, key)
            is_loaded = is_loaded or key == conversation.newest
            items = [item for item in decode(record.output) if item]
            if not (approvals or _is_unanswered(registry, items)):
                break
            if output and not _is_unanswered(registry, items):
                output, loaded = [], 0  # What came after was a turn of its own.
            output, loaded = items + output, loaded + is_loaded * len(items)
            given = decode(record.input)
            if output and given == decode(self._plan.input.items):
                followed = parent if loaded else self._plan.history.key
                return EarlierTry(output, loaded, followed, not _is_unanswered(registry, output))
            if given and not approvals:
                break
            if given:
                output, loaded = [], 0
            key = parent
        return None


def _is_unanswered(registry: ToolRegistry, output: Sequence[Json]) -> bool:
    """Whether it ends on a result that the model has yet to see."""
    ends_on_call = bool(output) and registry.role_of(output[-1]) is ItemRole.CALL
    return ends_on_call and all(_needs_no_answer(registry, item) for item in output)
