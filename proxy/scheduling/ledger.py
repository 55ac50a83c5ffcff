"""Which threads there are, and what they add up to on each engine."""

from collections import Counter, OrderedDict, defaultdict
from itertools import islice

from proxy.scheduling.fingerprint import NO_MARK, Fingerprint, Mark
from proxy.scheduling.threads import Stage, Thread

MOST_RELEASED = 2048
"""How many threads that hold no room are remembered, for the sake of what their engines may still have cached."""
_LARGE = 8192
"""As many again are remembered of those with more tokens than this, so that a flood of chats displaces no agent."""
_MOST_RELATIVES = 32


class Usage:
    """The threads of one engine, and their sums in tokens."""

    def __init__(self) -> None:
        self.held = self.threads = self.running = self.turns = self.prefill = 0
        self.teams: Counter[str] = Counter()
        self.stems: Counter[Mark] = Counter()
        self.paused: dict[int, Thread] = {}
        self.recent: dict[int, Thread] = {}
        """Its threads, in the order in which the engine last used them."""

    def need(self, thread: Thread) -> int:
        """The room that a thread would take."""
        return thread.own_tokens if thread.stem in self.stems else thread.tokens

    def depth(self, thread: Thread) -> int:
        """How large the cache has to be to have the thread still, if it drops what was least recently used."""
        depth = thread.tokens + self.running
        for other in reversed(self.recent.values()):
            if other.id == thread.id:
                break
            depth += 0 if other.is_running else other.own_tokens
        return depth

    def count(self, thread: Thread, sign: int) -> None:
        """Adds a thread that holds room to the sums or, with a `sign` of -1, takes it out."""
        tokens = sign * thread.own_tokens
        was_shared = thread.stem in self.stems
        _add(self.stems, thread.stem, sign)
        self.held += tokens + ((thread.stem in self.stems) - was_shared) * thread.stem.tokens
        self.threads += sign
        _add(self.teams, thread.team, sign * thread.tokens)
        if thread.is_running:
            self.running += tokens
            self.turns += sign
            self.prefill += sign * thread.cold if thread.stage is Stage.PREFILL else 0
        elif sign > 0:
            self.paused[thread.id] = thread
        else:
            del self.paused[thread.id]


class Ledger:
    """The latest state of each thread. It is advice: a wrong or lost entry costs cache hits, and never a turn."""

    def __init__(self) -> None:
        self.threads: dict[int, Thread] = {}
        self.waiting: dict[int, Thread] = {}
        self.queued: Counter[str] = Counter()
        """The tokens that are waiting, by model."""
        self.weights: dict[str, float] = {}
        """Of the teams whose weight is not 1."""
        self.engines: defaultdict[str, Usage] = defaultdict(Usage)
        self._released: dict[bool, OrderedDict[int, None]] = {False: OrderedDict(), True: OrderedDict()}
        self._by_digest: dict[int, dict[int, None]] = {}

    def put(self, thread: Thread) -> None:
        old = self.threads.get(thread.id)
        is_other_prompt = old is None or old.prompt is not thread.prompt
        if old:
            self._take_out(old, index=is_other_prompt, recency=thread.holds_room or old.engine != thread.engine)
        self.threads[thread.id] = thread
        if is_other_prompt:
            if thread.weight != 1 or thread.team in self.weights:
                self.weights[thread.team] = thread.weight
            for digest in _digests(thread.prompt):
                self._by_digest.setdefault(digest, {})[thread.id] = None
        if thread.engine:
            self.engines[thread.engine].recent[thread.id] = thread
        if thread.holds_room:
            self.engines[thread.engine].count(thread, 1)
        elif thread.stage is Stage.WAITING:
            self.waiting[thread.id] = thread
            _add(self.queued, thread.model, thread.own_tokens)
        else:
            released = self._released[thread.tokens > _LARGE]
            released[thread.id] = None
            if len(released) > MOST_RELEASED:
                self._take_out(self.threads.pop(next(iter(released))))

    def merge(self, thread: Thread) -> None:
        """Takes another worker's word for a thread, unless a later state of it is known."""
        known = self.threads.get(thread.id)
        if known is None or (thread.turn, thread.stage) >= (known.turn, known.stage):
            self.put(thread)

    def _take_out(self, thread: Thread, *, index: bool = True, recency: bool = True) -> None:
        if self.waiting.pop(thread.id, None):
            _add(self.queued, thread.model, -thread.own_tokens)
        self._released[thread.tokens > _LARGE].pop(thread.id, None)
        if thread.holds_room:
            self.engines[thread.engine].count(thread, -1)
        if recency and thread.engine:
            del self.engines[thread.engine].recent[thread.id]
        for digest in _digests(thread.prompt) if index else ():
            del self._by_digest[digest][thread.id]
            if not self._by_digest[digest]:
                del self._by_digest[digest]

    def relatives(self, prompt: Fingerprint) -> tuple[Mark, list[Thread]]:
        """The latest threads that a prompt may belong to, and the prefix that it shares with them.

        They are those whose last answer it holds, or else those that share most with it, or else those of its name.
        """
        for other in self._having(prompt.previous) if prompt.said else ():
            if other.said == prompt.said and other.prompt.marks[0].digest == prompt.previous:
                return next(mark for mark in prompt.marks if mark.digest == prompt.previous), [other]
        for mark in (*prompt.marks, Mark(prompt.name, 0)):
            if mark.digest in self._by_digest:
                return mark, self._having(mark.digest)
        return NO_MARK, []

    def _having(self, digest: int) -> list[Thread]:
        return [self.threads[known] for known in islice(reversed(self._by_digest.get(digest, {})), _MOST_RELATIVES)]


def _digests(prompt: Fingerprint) -> set[int]:
    return {prompt.name, *(mark.digest for mark in prompt.marks)} - {0}


def _add[K](counts: Counter[K], key: K, amount: int) -> None:
    if total := counts.pop(key, 0) + amount:
        counts[key] = total
