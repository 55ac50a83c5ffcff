"""Entries become chat messages, in the shape that strict engines and chat templates all accept.

Entries are first grouped into rounds. A round is one assistant message, the results of its calls, and the user message
that follows. No two neighbouring messages then share a role, and each call is followed by its result.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter

from msgspec import Struct, field

from proxy.translation.entries import (
    Content,
    Deletion,
    Entry,
    Message,
    Reasoning,
    SetAside,
    ToolCall,
    ToolKey,
    ToolResult,
    joined,
)
from proxy.translation.provider_state import ProviderState
from proxy.translation.tool_kinds import CLIENT_TOOL_KINDS
from proxy.translation.toolset import function_name
from proxy.wire.chat import STATE_FIELDS
from proxy.wire.codec import Json


class Pair(Struct):
    """A call with its results."""

    call: ToolCall
    optional: bool
    results: list[ToolResult] = []
    last_result_at: int | None = None
    batch: object = None
    """Once the call has been set aside, something that only the calls of the same turn share."""
    returns_at: int | None = None
    """The position of the result at which a call that was set aside comes back."""


type AsideCalls = Sequence[tuple[ToolCall, object]]
"""Calls that have been set aside, each with its batch, oldest first."""

_MOST_ASIDE = 256
"""Calls that are carried from turn to turn. The result of an older one has the whole history paired again."""


class Round(Struct):
    """One assistant message, the results of its calls, and the user message that follows."""

    reasoning: list[str] = []
    texts: list[Content] = []
    pairs: list[Pair] = []
    user: list[Content] | None = None
    states: tuple[ProviderState, ...] = ()

    def add_user_content(self, pieces: list[Content]) -> None:
        if self.user is None:
            self.user = []
        self.user += pieces

    def add_assistant_part(self, part: Pair | Entry) -> None:
        if type(part) is Pair:
            self.pairs.append(part)
        elif type(part) is Message:
            self.texts += part.pieces
        elif type(part) is Reasoning:
            if part.text:
                self.reasoning.append(part.text)
            if part.state:
                self.states += (part.state,)

    def takes_hosted_call(self, pair: Pair) -> bool:
        """Whether a hosted call that follows this round's results was made together with its calls.

        Each hosted item holds its own result, so the order of items cannot tell. But a provider that signs calls starts
        every reply with state, and refuses a message that has the later calls of a reply without the first.
        """
        return self.user is None and _is_hosted(pair) and any(state.calls for state in self.states)


def _is_hosted(pair: Pair) -> bool:
    return pair.call.tool.kind not in CLIENT_TOOL_KINDS


class Grouping(Struct):
    """Some entries grouped into rounds, with any fault in how their calls and results pair up."""

    system: list[Content] = []
    """The text of the system messages that come before everything else."""
    rounds: list[Round] = field(default_factory=lambda: [Round()])
    settled_rounds: int = 0
    """How many rounds later entries will leave as they are."""
    settled_entries: int = 0
    unanswered_call_id: str | None = None
    """The id of a call with no output."""
    orphan_result_id: str | None = None
    has_orphan_results: bool = False
    aside: AsideCalls = ()
    """The calls that are set aside where the settled entries end."""


class Pairing(Struct):
    """The calls among some entries, each matched with its results."""

    pairs: dict[int, Pair] = {}
    """Each call, by its position."""
    aside: list[tuple[int, Pair]] = []
    """The calls that were set aside, each after the position that it came from."""
    returning: dict[int, Pair] = {}
    """The calls that were set aside, by the position of their first result."""
    orphan_result_id: str | None = None
    """The id of an output with no call."""
    has_orphan_results: bool = False
    """Some output has no call among these entries, though a deletion may excuse it."""

    def aside_at(self, position: int) -> AsideCalls:
        """The calls from before `position` that are set aside, and have not come back by then."""
        return [
            (pair.call, pair.batch)
            for origin, pair in self.aside
            if origin < position and (pair.returns_at is None or pair.returns_at >= position)
        ]


def pair_up(entries: Sequence[Entry], aside: AsideCalls = ()) -> Pairing:
    """Matches results to calls. `aside` has the calls that were set aside before these entries.

    Engines reuse ids, so a result goes to the oldest waiting call with its id. Among calls that were set aside it goes
    to the newest turn's, since an older one has probably been given up.
    """
    pairing = Pairing()
    waiting: dict[str, deque[Pair]] = {}
    recent: list[tuple[int, Pair]] = []  # Since the last `SetAside` or `Deletion`.
    stacks: dict[str, list[Pair]] = {}
    answered: dict[str, Pair] = {}
    after_gap = False

    def set_aside(placed: list[tuple[int, Pair]]) -> None:
        pairing.aside += placed
        for _, batch in groupby((pair for _, pair in placed), attrgetter("batch")):
            for pair in reversed(list(batch)):
                stacks.setdefault(pair.call.call_id, []).append(pair)

    if aside:
        set_aside([(-1, Pair(call, False, batch=batch)) for call, batch in aside])
    for position, entry in enumerate(entries):
        if type(entry) is ToolCall:
            pair = pairing.pairs[position] = Pair(entry, entry.optional)
            queue = waiting.setdefault(entry.call_id, deque())
            if queue and queue[-1].optional:
                queue.clear()
            queue.append(pair)
            recent.append((position, pair))
        elif type(entry) is ToolResult:
            ahead = waiting.get(entry.call_id)
            if stacks.get(entry.call_id) and not (ahead and not ahead[-1].optional):
                pair = answered[entry.call_id] = pairing.returning[position] = stacks[entry.call_id].pop()
                pair.returns_at = position
            elif ahead:
                answered[entry.call_id] = ahead.popleft()
            if entry.call_id in answered:
                answered[entry.call_id].results.append(entry)
                answered[entry.call_id].last_result_at = position
                continue
            pairing.has_orphan_results = True
            if pairing.orphan_result_id is None and not (after_gap and entry.stored):
                pairing.orphan_result_id = entry.call_id
        elif type(entry) is SetAside:
            unanswered, batch = [(at, pair) for at, pair in recent if not (pair.results or pair.optional)], object()
            for _, pair in unanswered:
                pair.batch = batch
                waiting.pop(pair.call.call_id, None)
            set_aside([*unanswered, *((position, Pair(call, False, batch=object())) for call in entry.calls)])
            recent = []
        elif type(entry) is Deletion:
            # The deletion may have taken the results of these calls, and the calls of results to come.
            after_gap = True
            answered.clear()
            for _, pair in recent:
                pair.optional = True
            recent = []
    return pairing


def _is_in_assistant_message(entry: Entry, pair: Pair | None) -> bool:
    """Whether it goes into an assistant message. A call that was cut off and never answered does not."""
    if pair:
        return not pair.batch and (bool(pair.results) or not pair.optional)
    return isinstance(entry, Message | Reasoning)


def group(entries: Sequence[Entry], aside: AsideCalls = ()) -> Grouping:
    """Groups entries into rounds. `aside` has the calls that were set aside before them."""
    pairing = pair_up(entries, aside)
    grouping = Grouping(orphan_result_id=pairing.orphan_result_id, has_orphan_results=pairing.has_orphan_results)
    rounds = grouping.rounds
    assistant_open = False  # Whether the last round's assistant message can still grow.
    last_result = -1
    for position, entry in enumerate(entries):
        pair = pairing.pairs.get(position)
        if type(entry) is Message and entry.role == "system" and len(rounds) == 1 and rounds[0].user is None:
            grouping.system += entry.pieces
        elif type(entry) is Message and entry.role != "assistant":
            # A later system item stays where it is, as user text: hoisting it would rewrite the prefix.
            rounds[-1].add_user_content(entry.pieces)
            assistant_open = False
        elif (returning := pairing.returning.get(position)) or _is_in_assistant_message(entry, pair):
            pair, last = pair or returning, rounds[-1]
            is_sibling = returning and last.pairs and last.pairs[-1].batch is returning.batch and last.user is None
            if not (assistant_open or is_sibling or (pair and last.states and last.takes_hosted_call(pair))):
                # A call with no result may yet be set aside, and its round with it.
                if last_result < position and not (pair and not pair.results):
                    grouping.settled_rounds, grouping.settled_entries = len(rounds), position
                rounds.append(Round())
            assistant_open = not returning
            rounds[-1].add_assistant_part(pair or entry)
            if pair:
                last_result = max(last_result, len(entries) if pair.last_result_at is None else pair.last_result_at)
                if not pair.results and grouping.unanswered_call_id is None:
                    grouping.unanswered_call_id = pair.call.call_id
        elif type(entry) is ToolResult and rounds[-1].pairs:
            assistant_open = False
    if pairing.aside:
        grouping.aside = pairing.aside_at(grouping.settled_entries)[-_MOST_ASIDE:]
    return grouping


def render(rounds: Sequence[Round], renames: Mapping[ToolKey, str]) -> list[Json]:
    """The chat messages of some rounds. `renames` has the tools whose usual function name another had taken."""
    messages: list[Json] = []
    for round_ in rounds:
        pairs = round_.pairs
        if round_.states:
            message, pairs = _assistant_with_state(round_, renames)
            messages.append(message)
        elif round_.texts or pairs or round_.reasoning:
            messages.append(_assistant(round_, pairs, renames))
        attachments: list[Content] = []
        for pair in pairs:
            pieces = [piece for result in pair.results for piece in result.pieces]
            text = joined(pieces)
            if media := [piece for piece in pieces if not isinstance(piece, str)]:
                attachments += [f"Attached to the result of call {pair.call.call_id}:", *media]
                text = text or "The result is attached to the next message."
            messages.append({"role": "tool", "tool_call_id": pair.call.call_id, "content": text})
        if attachments or round_.user is not None:
            messages.append({"role": "user", "content": _content(attachments + (round_.user or []))})
    return messages


def _assistant_with_state(round_: Round, renames: Mapping[ToolKey, str]) -> tuple[Json, list[Pair]]:
    """The assistant message with its provider's state, and its calls in the order in which the model made them."""
    calls = next((state.calls for state in reversed(round_.states) if state.calls), {})
    named = {pair.call.call_id: pair for pair in round_.pairs}
    # A hosted call goes by its item's id and not by the model's, so those are matched in order.
    unnamed = iter(
        sorted((pair for pair in round_.pairs if pair.call.call_id not in calls), key=_is_hosted, reverse=True)
    )
    matched = [
        (pair, fields) for call_id, fields in calls.items() if (pair := named.get(call_id) or next(unnamed, None))
    ]
    taken = {id(pair) for pair, _ in matched}
    pairs = [*(pair for pair, _ in matched), *(pair for pair in round_.pairs if id(pair) not in taken)]
    message = _assistant(round_, pairs, renames)
    for position, (_, fields) in enumerate(matched):
        message["tool_calls"][position] |= fields
    for state in round_.states:
        message |= state.message
    return message, pairs


def _assistant(round_: Round, pairs: Sequence[Pair], renames: Mapping[ToolKey, str]) -> Json:
    message: Json = {"role": "assistant", "content": joined(round_.texts)}
    if round_.reasoning:
        # Each engine reads one of these two names, and none minds the other.
        message["reasoning_content"] = message["reasoning"] = "\n\n".join(round_.reasoning)
    if pairs:
        message["tool_calls"] = [
            {
                "id": call.call_id,
                "type": "function",
                "function": {"name": renames.get(call.tool) or function_name(call.tool), "arguments": call.arguments},
            }
            for call in (pair.call for pair in pairs)
        ]
    return message


def without_reasoning(messages: list[Json]) -> list[Json]:
    """Chat messages as a client may see them when reasoning is hidden. A provider's state may repeat the reasoning."""
    hidden = ("reasoning", "reasoning_content", *STATE_FIELDS)
    return [{name: value for name, value in message.items() if name not in hidden} for message in messages]


def _content(pieces: list[Content]) -> str | list[Json]:
    """A user message's content. It is a string unless there is media, since many templates print a list as it is."""
    parts: list[Json] = []
    start = 0
    for position, piece in enumerate(pieces):
        if not isinstance(piece, str):
            text = joined(pieces[start:position])
            parts += [{"type": "text", "text": text}, piece] if text else [piece]
            start = position + 1
    text = joined(pieces[start:])
    if not parts:
        return text
    return [*parts, {"type": "text", "text": text}] if text else parts
