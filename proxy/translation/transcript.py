"""A history that is translated and encoded once, however often it is extended or forked."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct, field
from msgspec.structs import replace

from proxy.translation.entries import (
    CompactionTrigger,
    Content,
    ControlItem,
    Deletion,
    Entry,
    Message,
    Summary,
    ToolKey,
    from_assistant,
    is_message_from,
    joined,
)
from proxy.translation.rounds import Grouping, group, render
from proxy.wire.codec import Json, decode, encode
from proxy.wire.errors import ApiError, invalid, quoted

SUMMARY_HEADING = "The earlier part of this conversation was replaced by this summary:"
_JOINED_RUNS = 16
_SHORT_RUN = 8192
_CONTINUE = {"role": "user", "content": "Continue."}


def nothing_to_answer() -> ApiError:
    return invalid("input", "There is nothing to answer: give 'input'.", "missing_required_parameter")


@dataclass
class Prompt:
    """The messages of one chat request, already encoded."""

    encoded: Sequence[bytes]
    """Runs of messages as JSON, to be joined with commas."""

    @classmethod
    def of(cls, messages: list[Json]) -> "Prompt":
        return cls([_run(messages)])

    @cached_property
    def messages(self) -> list[Json]:
        messages: list[Json] = decode(b"[%b]" % b",".join(self.encoded))
        return messages

    @property
    def has_media(self) -> bool:
        return any(isinstance(message["content"], list) for message in self.messages)


def _run(messages: list[Json]) -> bytes:
    return encode(messages)[1:-1]


def _with_run(runs: tuple[bytes, ...], run: bytes) -> tuple[bytes, ...]:
    """Adds a run of messages. Short runs are joined now and then, so that a deep chain is not thousands of them."""
    runs = (*runs, run)
    if len(runs) >= _JOINED_RUNS and max(map(len, runs[-_JOINED_RUNS:])) < _SHORT_RUN:
        return (*runs[:-_JOINED_RUNS], b",".join(runs[-_JOINED_RUNS:]))
    return runs


type Reshape = Callable[[list[Json], bool], list[Json]]
"""Takes the messages of some whole rounds, and whether those are the history's first."""


class MessageStyle(Struct, frozen=True):
    """How the messages for one request differ from the portable shape: tool names, and a model's own shape."""

    renames: Mapping[ToolKey, str] = {}
    reshape: Reshape | None = None


PLAIN = MessageStyle()


class Transcript(Struct, frozen=True, eq=False, weakref=True):
    """A history as chat messages. It is immutable: `extend` returns a new one that links to this.

    Messages that no later entry can change are *settled*, and are kept encoded. Only the entries after them are
    rendered again, so a turn costs what it adds and forks share their past.
    """

    style: MessageStyle = PLAIN
    control_items: tuple[ControlItem, ...] = ()
    wants_compaction: bool = False
    _before: "Transcript | None" = None
    _added: Sequence[Entry] = ()
    _system: Sequence[Content] = ()
    _settled: tuple[bytes, ...] = ()
    _has_user: bool = False
    _tail: Sequence[Entry] = ()
    _has_settled: bool = False
    _grouping: Grouping = field(default_factory=Grouping)
    _folds: "dict[object, tuple[object, WeakKeyDictionary[Transcript, Any]]]" = {}
    """For each step, its latest setting and its result at each link. All the links of a history share this."""

    __repr__ = object.__repr__  # The default would recurse down the whole chain.

    def extend(self, entries: Sequence[Entry]) -> "Transcript":
        """This history with more entries after it."""
        if not entries:
            return self
        control_items = self.control_items + tuple([entry for entry in entries if type(entry) is ControlItem])
        kinds = set(map(type, entries))
        if Summary in kinds or (Deletion in kinds and self._has_settled):
            return _from_scratch(_compacted([*self.entries(), *entries]), self.style, control_items)
        pending = [*self._tail, *entries]
        grouping = group(pending)
        if self._grouping.orphan_result_id is not None:
            grouping.orphan_result_id = self._grouping.orphan_result_id
        elif grouping.has_orphan_results and self._has_settled:
            # Its call may be among the settled messages. Only the whole history can tell.
            return _from_scratch([*self.entries(), *entries], self.style, control_items)
        settled = self._messages(render(grouping.rounds[: grouping.settled_rounds], self.style.renames))
        del grouping.rounds[: grouping.settled_rounds]
        return Transcript(
            style=self.style,
            control_items=control_items,
            wants_compaction=_ends_in_trigger(entries, self.wants_compaction),
            _before=self,
            _added=entries,
            _system=self._system if self._has_settled else grouping.system,
            _has_settled=self._has_settled or grouping.settled_rounds > 0,
            _settled=_with_run(self._settled, _run(settled)) if settled else self._settled,
            _has_user=self._has_user or _any_from_user(settled),
            _tail=pending[grouping.settled_entries :],
            _grouping=grouping,
            _folds=self._folds if self._before else {},
        )

    def _messages(self, portable: list[Json]) -> list[Json]:
        opens_history = not self._settled
        return self.style.reshape(portable, opens_history) if self.style.reshape else portable

    def rewritten(self, entries: Sequence[Entry]) -> "Transcript":
        """A history of other entries, which keeps this one's control items."""
        return _from_scratch(entries, self.style, self.control_items)

    def entries(self) -> Iterator[Entry]:
        runs = []
        link: Transcript | None = self
        while link is not None:
            runs.append(link._added)
            link = link._before
        return chain.from_iterable(reversed(runs))

    def fold[T](self, step: Callable[[T, Sequence[Entry]], T], start: T, setting: object = None) -> T:
        """Reduces all the entries with `step`, going on from the newest ancestor that has a cached result.

        A result may be as large as the history. So forks share their ancestors' results, and only one `setting` is
        kept.
        """
        known = self._folds.get(step)
        if known is None or known[0] != setting:
            known = self._folds[step] = setting, WeakKeyDictionary()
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
        return Prompt([_run(head), *self._settled, _run(tail)] if head else [*self._settled, _run(tail)])


EMPTY_TRANSCRIPT = Transcript()


def _from_scratch(entries: Sequence[Entry], style: MessageStyle, control_items: tuple[ControlItem, ...]) -> Transcript:
    return replace(Transcript(style).extend(entries), control_items=control_items)


def _ends_in_trigger(entries: Sequence[Entry], before: bool) -> bool:
    for entry in reversed(entries):
        if type(entry) is not ControlItem:
            return type(entry) is CompactionTrigger
    return before


def _any_from_user(messages: list[Json]) -> bool:
    return any(message["role"] == "user" for message in messages)


def _compacted(entries: list[Entry]) -> list[Entry]:
    """The entries with each summary in place of what came before it, except for system messages."""
    kept: list[Entry] = []
    for entry in entries:
        if not isinstance(entry, Summary):
            kept.append(entry)
            continue
        # With no answer among them, the user messages are ones that the client chose to keep beside the summary.
        if entry.request or any(from_assistant(past) or isinstance(past, CompactionTrigger) for past in kept):
            kept = [past for past in kept if is_message_from("system", past)]
        present = {joined(past.pieces) for past in kept if isinstance(past, Message)}
        kept[:0] = [Message("system", [rule]) for rule in entry.rules if rule not in present]
        kept.append(Message("user", [SUMMARY_HEADING, entry.text, *entry.request]))
    return kept
