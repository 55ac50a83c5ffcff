"""What a migration notes in the two stores, by which a later run tells its own rows from a gateway's.

The source gets a random name. The target gets that name, and a log with a digest of every row that has been copied to
it. Whatever a gateway stores or deletes there leaves a row that is not in that log.
"""

import sqlite3
import struct
from collections.abc import Iterable, Sequence
from os import urandom

from proxy.settings import DAY
from proxy.store.backend import Append, Backend, Delete, Guard, Put, Renew, Transaction, Write, now_ms

PARTITION = "migration"
_NAME, _RUN, _LOG = "name", "run", "copied"
_LIFE_MILLISECONDS = 7 * DAY * 1000
_DIGEST = struct.Struct(">q")
_ENTRIES_AT_ONCE = 100


class Refusal(Exception):
    """Why a migration cannot go on, in one line for the operator."""


class Ledger:
    """The digests of the rows that were copied from this source to this target, in this run or an earlier one."""

    def __init__(self, source: Backend, target: Backend) -> None:
        self.is_new = True
        """Whether no earlier run is known."""
        self._source, self._target = source, target
        self._expires = now_ms() + _LIFE_MILLISECONDS
        self._run = ""
        """The source's name, and a random word for this run."""
        self._entries = 0
        # A temporary file, since the digests of a large store would not fit in bounded memory.
        self._known = sqlite3.connect("")
        self._known.execute("CREATE TABLE digests (digest INTEGER PRIMARY KEY)")

    async def load(self) -> None:
        """Names the source, and reads what earlier runs from it have noted. It does not change the target."""
        naming = Transaction([Put(_NAME, urandom(16).hex()), Renew(_NAME, self._expires)], [Guard(_NAME, None)], True)
        if not await self._source.apply(PARTITION, naming):
            await self._source.apply(PARTITION, Transaction([Renew(_NAME, self._expires)], even_when_full=True))
        (name,) = await self._source.read([(PARTITION, _NAME)])
        if name is None:
            raise Refusal("the source lost a row as soon as it was written. See `responses-gateway check`.")
        targets_name, last_run = await self._target.read([(PARTITION, _NAME), (PARTITION, _RUN)])
        if targets_name == name:
            raise Refusal("the target is the source itself, or was restored from it.")
        self._run = f"{name.state} {urandom(8).hex()}"
        if last_run and last_run.state.split()[0] == name.state:
            self.is_new = False
            while entries := await self._target.read_log(PARTITION, _LOG, self._entries, _ENTRIES_AT_ONCE):
                self._remember(digest for _, data in entries for (digest,) in _DIGEST.iter_unpack(data))
                self._entries = entries[-1][0]

    async def check_source(self) -> None:
        """Keeps a source that has lost its data, as a restarted Redis may have, from being mirrored."""
        (name,) = await self._source.read([(PARTITION, _NAME)])
        if not (name and self._run.startswith(name.state)):
            raise Refusal("the source has lost its data since this began. The target keeps what was copied.")

    async def begin(self) -> None:
        """Makes this the target's one run. Any other that is still going stops at its next write of rows."""
        writes: list[Write] = [Put(_RUN, self._run), Renew(_RUN, self._expires)]
        await self._target.apply(PARTITION, Transaction([*writes, Delete(_LOG)] if self.is_new else writes))

    async def add(self, digests: Sequence[int]) -> None:
        """Notes rows before they are written, so that a break leaves none that is not noted."""
        entry = Append(_LOG, self._entries + 1, self._expires, b"".join(map(_DIGEST.pack, digests)))
        if not await self._target.apply(PARTITION, Transaction([entry], [Guard(_RUN, self._run)])):
            raise Refusal("another migration to this target has begun.")
        self._entries += 1
        self._remember(digests)

    def __contains__(self, digest: int) -> bool:
        return bool(self._known.execute("SELECT 1 FROM digests WHERE digest = ?", (digest,)).fetchone())

    def _remember(self, digests: Iterable[int]) -> None:
        with self._known:
            self._known.executemany("INSERT OR IGNORE INTO digests VALUES (?)", zip(digests))

    def close(self) -> None:
        self._known.close()
