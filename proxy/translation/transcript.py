"""A history that is translated and encoded once, however often it is extended or forked."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct, field
from msgspec.structs import replace

from proxy.translation.controls import ControlItems
from proxy.translation.entries import (
    CompactionTrigger,
    Content,
    ControlItem,
    Deletion,
    Entry,
    Message,
    Reasoning,
    SetAside,
    Summary,
    ToolCall,
    ToolKey,
    ends_a_request,
    is_message_from,
    joined,
)
from proxy.translation.footprint import footprint
from proxy.translation.rewrites import with_placeholders
from proxy.translation.rounds import Grouping, group, pair_up, render
from proxy.wire.codec import Json, decode, encode
from proxy.wire.errors import ApiError, invalid, quoted

SUMMARY_HEADING = "The earlier part of this conversation was replaced by this summary:"
_JOINED_RUNS = 16
_SHORT_RUN = 8192
_LONG_RUN = 1024 * 1024
_LINK_SIZE, _ROUND_SIZE, _PAIR_SIZE, _TAIL_ENTRY_SIZE = 1200, 350, 200, 24
_CONTINUE = {"role": "user", "content": "Continue."}


def nothing_to_answer() -> ApiError:
    return invalid("input", "There is nothing to answer: give 'input'.", "missing_required_parameter")


@dataclass
class Prompt:
    """The messages of one chat request, already encoded."""

    encoded: Sequence[bytes]
    """Runs of messages as JSON, to be joined with commas."""
    has_media: bool

    @classmethod
    def of(cls, messages: list[Json]) -> "Prompt":
        return cls([_run(messages)], _any_media(messages))

    @cached_property
    def messages(self) -> list[Json]:
        messages: list[Json] = decode(b"[%b]" % b",".join(self.encoded))
        return messages


def _run(messages: list[Json]) -> bytes:
    return encode(messages[0]) if len(messages) == 1 else encode(messages)[1:-1]


def _runs(messages: list[Json]) -> Iterator[bytes]:
    """The messages in runs of bounded length, because encoding one takes several times its size for a moment."""
    start = size = 0
    for end, message in enumerate(messages, 1):
        size += len(content) if isinstance(content := message["content"], str) else _LONG_RUN
        if size >= _LONG_RUN or end == len(messages):
            yield _run(messages[start:end])
            start, size = end, 0


class _Runs(Struct, frozen=True):
    """Runs of encoded messages, in blocks that longer histories share."""

    newest: tuple[bytes, ...] = ()
    older: "_Runs | None" = None
    size: int = 0
    """The memory that all the runs take, with those that earlier links hold before they were joined."""

    def add(self, run: bytes) -> "_Runs":
        """Short runs are joined now and then, so that a deep chain is not thousands of them."""
        runs, size = (*self.newest, run), self.size + len(run)
        if len(runs) < _JOINED_RUNS:
            return _Runs(runs, self.older, size)
        if max(map(len, runs)) < _SHORT_RUN:
            runs = (b",".join(runs),)
            size += len(runs[0])
        return _Runs((), _Runs(runs, self.older), size)

    def in_order(self) -> list[bytes]:
        runs: list[bytes] = []
        block: _Runs | None = self
        while block:
            runs += reversed(block.newest)
            block = block.older
        return runs[::-1]


class Folds:
    """The results of `Transcript.fold`, which all the links of a history share."""

    __slots__ = ("copies", "on_growth", "results")

    def __init__(self) -> None:
        self.results: dict[object, tuple[object, WeakKeyDictionary[Transcript, Any]]] = {}
        """For each step, its latest setting and its result at each link."""
        self.copies = 0
        """How many further copies of the history's messages are among the results."""
        self.on_growth: Callable[[int], None] | None = None
        """Tells the cache that holds the history how many copies there are now."""


type Reshape = Callable[[list[Json], bool], list[Json]]
"""Takes the messages of some whole rounds, and whether those are the history's first."""


class MessageStyle(Struct, frozen=True):
    """How the messages for one request differ from the portable shape: tool names, and a model's own shape."""

    renames: Mapping[ToolKey, str] = {}
    reshape: Reshape | None = None
    left_out: frozenset[str] = frozenset()
    """The modalities that the model does not take. Such media become placeholders."""
    state_of: str | None = None
    """If set, only this model's provider state is sent. Another's would be refused."""

    def adapt(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        """The entries without what the model cannot be sent."""
        for modality in self.left_out:
            entries = [with_placeholders(entry, modality) for entry in entries]
        if self.state_of is None:
            return entries
        kept: list[Entry] = []
        for entry in entries:
            if not (type(entry) is Reasoning and entry.state and entry.state.model != self.state_of):
                kept.append(entry)
            elif entry.text:
                kept.append(Reasoning(entry.text))
        return kept


PLAIN = MessageStyle()


class Transcript(Struct, eq=False, weakref=True):
    """A history as chat messages. It is immutable: `extend` returns a new one that links to this.

    Messages that no later entry can change are *settled*, and are kept encoded. Only the entries after them are
    rendered again, so a turn costs what it adds and forks share their past.
    """

    style: MessageStyle = PLAIN
    control_items: ControlItems = ControlItems()
    wants_compaction: bool = False
    is_summarised: bool = False
    state_models: frozenset[str] = frozenset()
    """The models whose provider state it holds."""
    folds: Folds = field(default_factory=Folds)
    _before: "Transcript | None" = None
    _added: Sequence[Entry] = ()
    _system: Sequence[Content] = ()
    _settled: _Runs = _Runs()
    _has_user: bool = False
    _has_media: bool = False
    _tail: Sequence[Entry] = ()
    _has_settled: bool = False
    _grouping: Grouping = field(default_factory=Grouping)
    _links_size: int = 0
    _entries_size: int | None = None
    """It is measured when it is first asked for."""

    __repr__ = object.__repr__  # The default would recurse down the whole chain.

    def extend(self, entries: Sequence[Entry]) -> "Transcript":
        """This history with more entries after it."""
        if not entries:
            return self
        control_items, shown = self.control_items, entries
        kinds = set(map(type, entries))
        if ControlItem in kinds:
            control_items = control_items.extend([entry for entry in entries if type(entry) is ControlItem])
            shown = [entry for entry in entries if type(entry) is not ControlItem]
        if Summary in kinds:
            return replace(self.rewritten(_compacted([*self.entries(), *entries]), control_items), is_summarised=True)
        if Deletion in kinds and self._has_settled:
            return self.rewritten([*self.entries(), *entries], control_items)
        pending = [*self._tail, *self.style.adapt(shown)]
        grouping = group(pending, self._grouping.aside)
        if self._grouping.orphan_result_id is not None:
            grouping.orphan_result_id = self._grouping.orphan_result_id
        elif grouping.has_orphan_results and self._has_settled:
            # Its call may be among the settled messages. Only the whole history can tell.
            return self.rewritten([*self.entries(), *entries], control_items)
        settled = self._messages(render(grouping.rounds[: grouping.settled_rounds], self.style.renames))
        del grouping.rounds[: grouping.settled_rounds]
        tail = pending[grouping.settled_entries :]
        return Transcript(
            style=self.style,
            control_items=control_items,
            wants_compaction=_ends_in_trigger(shown, self.wants_compaction),
            is_summarised=self.is_summarised,
            state_models=_with_state_models(self.state_models, shown) if Reasoning in kinds else self.state_models,
            folds=self.folds if self._before else Folds(),
            _before=self,
            _added=entries,
            _system=self._system if self._has_settled else grouping.system,
            _has_settled=self._has_settled or grouping.settled_rounds > 0,
            _settled=reduce(_Runs.add, _runs(settled), self._settled),
            _has_user=self._has_user or _any_from_user(settled),
            _has_media=self._has_media or _any_media(settled),
            _tail=tail,
            _grouping=grouping,
            _links_size=self._links_size + _link_size(tail, grouping),
        )

    def _messages(self, portable: list[Json]) -> list[Json]:
        opens_history = not self._settled.size
        return self.style.reshape(portable, opens_history) if self.style.reshape else portable

    def rewritten(self, entries: Sequence[Entry], control_items: ControlItems | None = None) -> "Transcript":
        """A history of other entries, which keeps this one's control items unless it is given others."""
        kept = self.control_items if control_items is None else control_items
        return replace(Transcript(self.style).extend(entries), control_items=kept, is_summarised=self.is_summarised)

    def awaiting_summary(self) -> "Transcript":
        """Only what the next summary will keep of this history, for when that has been written already."""
        rules = [entry for entry in self.entries() if is_message_from("system", entry)]
        return self.rewritten([*rules, CompactionTrigger()])

    def in_conversation(self, own: Sequence[Entry]) -> "Transcript":
        """This history, which ends with a turn's `own` input, with other turns' unanswered calls set aside.

        A call stays unanswered, and so an error, if it is the turn's own or the turn answers a call made with it.
        """
        if self._grouping.unanswered_call_id is None and not self._grouping.aside:
            return self
        pairing, ours = pair_up(self._tail, self._grouping.aside), set(map(id, own))
        # The last turn's calls have no batch yet. Those of earlier turns matter only if they were set aside.
        last_turn = max((at for at, entry in enumerate(self._tail) if type(entry) is SetAside), default=0)
        pairs = [*(pair for at, pair in pairing.pairs.items() if at >= last_turn), *(pair for _, pair in pairing.aside)]
        begun = {pair.batch for pair in pairs if id(pair.call) not in ours and ours.intersection(map(id, pair.results))}
        for pair in pairs:
            if not (pair.results or pair.optional) and (id(pair.call) in ours or pair.batch in begun):
                return replace(self, _grouping=replace(self._grouping, unanswered_call_id=pair.call.call_id))
        return self if self._grouping.unanswered_call_id is None else self.extend([SetAside()])

    def calls_set_aside(self) -> list[ToolCall]:
        return [call for call, _ in pair_up(self._tail, self._grouping.aside).aside_at(len(self._tail))]

    @property
    def copy_size(self) -> int:
        """The memory that its messages take, and so each further copy of them."""
        return self._settled.size + self._links_size

    @property
    def footprint(self) -> int:
        """The memory that it keeps alive, apart from further copies of its messages."""
        links, link = [], self
        while link._entries_size is None and link._before:
            links.append(link)
            link = link._before
        size = link._entries_size or 0
        for link in reversed(links):
            size += footprint([entry for entry in link._added if type(entry) is not ControlItem])
            link._entries_size = size
        return size + self.control_items.footprint + self.copy_size

    @property
    def prompt_size(self) -> int:
        """The memory that a prompt adds: the entries that are not settled are joined and encoded for each."""
        return 2 * footprint(self._tail)

    def continues(self, earlier: "Transcript") -> bool:
        """Whether it holds all of a history that it was made from. One that had to start again does not."""
        return self.folds is earlier.folds or not earlier._before

    def entries(self) -> Iterator[Entry]:
        runs = []
        link: Transcript | None = self
        while link is not None:
            runs.append(link._added)
            link = link._before
        return chain.from_iterable(reversed(runs))

    def fold[T](self, step: Callable[[T, Sequence[Entry]], T], start: T, setting: object = None, copies: int = 0) -> T:
        """Reduces all the entries with `step`, going on from the newest ancestor that has a cached result.

        A result may be as large as the history. So forks share their ancestors' results, and only one `setting` is
        kept. `copies` is how many copies of the messages a result holds.
        """
        folds = self.folds
        known = folds.results.get(step)
        if known is None and copies:
            folds.copies += copies
            if folds.on_growth:
                folds.on_growth(folds.copies)
        if known is None or known[0] != setting:
            known = folds.results[step] = setting, WeakKeyDictionary()
        results, links, link = known[1], [], self
        while link._before and link not in results:
            links.append(link)
            link = link._before
        result: T = results.get(link, start)
        for link in reversed(links):
            result = results[link] = step(result, link._added)
        return result

    def check_pairs(self, *, open_calls: bool = False) -> None:
        """Raises a 400 for a result with no call or, unless `open_calls`, for a call with no result."""
        if (call_id := self._grouping.orphan_result_id) is not None:
            raise invalid("input", f"No tool call was found for the output with call_id {quoted(call_id)}.")
        if (call_id := self._grouping.unanswered_call_id) is not None and not open_calls:
            raise invalid("input", f"No output was found for the tool call with call_id {quoted(call_id)}.")

    def prompt(self, instructions: str | None) -> Prompt:
        """The messages to send, after a system message that starts with this request's `instructions`."""
        self.check_pairs()
        system = joined([instructions, *self._system])
        tail = render(self._grouping.rounds, self.style.renames)
        if not tail and not system:
            raise nothing_to_answer()
        # Engines disagree on what a last assistant message means, and some templates raise without a user message.
        if not tail or tail[-1]["role"] == "assistant":
            tail.append(_CONTINUE)
        tail = self._messages(tail)
        head = [{"role": "system", "content": system}] if system else []
        if not (self._has_user or _any_from_user(tail)):
            head.append(_CONTINUE)
        return Prompt([*_runs(head), *self._settled.in_order(), *_runs(tail)], self._has_media or _any_media(tail))


EMPTY_TRANSCRIPT = Transcript()


def _link_size(tail: Sequence[Entry], grouping: Grouping) -> int:
    """The memory that one link takes, apart from its entries and its messages."""
    calls = sum(len(round_.pairs) for round_ in grouping.rounds) + len(grouping.aside)
    return _LINK_SIZE + _TAIL_ENTRY_SIZE * len(tail) + _ROUND_SIZE * len(grouping.rounds) + _PAIR_SIZE * calls


def _with_state_models(models: frozenset[str], entries: Sequence[Entry]) -> frozenset[str]:
    added = {entry.state.model for entry in entries if type(entry) is Reasoning and entry.state}
    return models if added <= models else models | added


def _ends_in_trigger(entries: Sequence[Entry], before: bool) -> bool:
    for entry in reversed(entries):
        if type(entry) is not SetAside:
            return type(entry) is CompactionTrigger
    return before


def _any_media(messages: list[Json]) -> bool:
    return any(type(message["content"]) is list for message in messages)


def _any_from_user(messages: list[Json]) -> bool:
    return any(message["role"] == "user" for message in messages)


def _compacted(entries: list[Entry]) -> list[Entry]:
    """The entries with each summary in place of what came before it, except for system messages."""
    rules: deque[Entry] = deque()  # The system messages that come before all of `recent`.
    recent: list[Entry] = []
    known: set[str] = set()  # The text of each system message.
    recent_texts: set[str] = set()
    has_answer = False
    for entry in entries:
        if not isinstance(entry, Summary):
            recent.append(entry)
            has_answer = has_answer or ends_a_request(entry)
            if isinstance(entry, Message) and (entry.role == "system" or not has_answer):
                (known if entry.role == "system" else recent_texts).add(joined(entry.pieces))
            continue
        if entry.request or has_answer:
            rules += (past for past in recent if is_message_from("system", past))
            recent, recent_texts, has_answer = [], set(), False
        missing = [rule for rule in entry.rules if rule not in known and rule not in recent_texts]
        rules.extendleft(Message("system", [rule]) for rule in reversed(missing))
        known.update(missing)
        recent.append(Message("user", [SUMMARY_HEADING, entry.text, *entry.request]))
        recent += [SetAside(entry.waiting)] if entry.waiting else []
    return [*rules, *recent]
