"""Which replicas must have a write before it is acknowledged. It does no I/O, and the time is passed in."""

import re

GRACE_SECONDS = 3
"""How long a replica that has left holds writes back. It may have been promoted, and that takes a moment to learn."""
SILENT_SECONDS = 7
"""A replica that has acknowledged nothing for this long has left, though its connection is open."""
UNCONFIRMED_SECONDS = 30
"""How much longer writes are held back if Sentinel does not confirm that the server is still the primary."""

INFO_REPLICATION = ("INFO", "replication")
_HISTORY = re.compile(rb"master_replid:(\w+)")
_ONLINE = re.compile(rb"\nslave\d+:(ip=[^,]*,port=\d+),state=online,offset=\d+,lag=(\d+)")


def history_in(info: bytes) -> bytes:
    """The replication id in an answer to INFO replication."""
    return found[1] if (found := _HISTORY.search(info)) else b""


class Replicas:
    """The replicas of one primary. Any of them may be promoted, so a write needs them all."""

    def __init__(self, *, has_sentinel: bool) -> None:
        self.history: bytes | None = None
        """The replication id. A server gets a new one when it is promoted or restarted."""
        self.online: set[bytes] = set()
        self._has_sentinel = has_sentinel
        self._info: bytes | None = None
        self._awaited: dict[bytes, float] = {}
        """Those that have left, each with the end of its grace."""

    def observe(self, info: bytes, now: float) -> None:
        """Takes in the server's answer to INFO replication."""
        if info == self._info:
            return
        self._info, history = info, history_in(info)
        online = {name for name, lag in _ONLINE.findall(info) if int(lag) < SILENT_SECONDS}
        if history != self.history:
            self._awaited = {}
            if self._has_sentinel:
                # A replica may have left just before this first look. And after a switch, other workers get a second
                # to follow, or they would look on the old primary for what this one has acknowledged.
                self._awaited[b"unseen"] = now + (self.history is not None)
        elif online != self.online:
            self._awaited |= dict.fromkeys(self.online - online, now + GRACE_SECONDS)
            self._awaited = {name: until for name, until in self._awaited.items() if name not in online}
        self.history, self.online = history, online

    def all_have(self, acknowledged: int) -> bool:
        """Whether a write is safe, given how many replicas have it."""
        return not self._awaited and acknowledged >= len(self.online)

    def any_overdue(self, now: float) -> bool:
        return bool(self._awaited) and any(until <= now for until in self._awaited.values())

    def give_up(self, now: float, *, still_primary: bool) -> None:
        """Stops waiting for those whose grace was over at `now`. `still_primary` must have been found out since."""
        over = now if still_primary else now - UNCONFIRMED_SECONDS
        self._awaited = {name: until for name, until in self._awaited.items() if until > over}
