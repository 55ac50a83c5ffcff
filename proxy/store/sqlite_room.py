"""Keeps room for deleting, which SQLite cannot do without writing to its log.

A file beside the database holds disk space in reserve. An ordinary write commits only if the reserve is whole, and
also covers what the database will grow by when the log is next emptied into it. A write that finds the disk full
borrows the reserve to empty the log, and tries once more. A limit on the size of files is kept clear of likewise.
"""

import errno
import os
import shutil
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from sqlite3 import Connection
from typing import Any, NamedTuple

from proxy.settings import MIB
from proxy.store.backend import StoreUsage

if sys.platform != "win32":
    import fcntl
    import resource

LEAST_RESERVE = 256 * 1024
MOST_RESERVE = 32 * MIB
_STEP = 64 * 1024
"""The reserve grows by this much at a time. A small turn takes about as much of the log."""
_LOCK_SECONDS = 4
_CHECKPOINT_SECONDS = 1
_REFUSAL_SECONDS = 30
_OUTSIZE = 4 * MIB
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# SQLite says "full" only for ENOSPC in a plain write. A quota or a limit on a file's size is an I/O error.
_SQLITE_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)


def is_out_of_room(error: Exception) -> bool:
    return getattr(error, "errno", None) in _NO_ROOM or getattr(error, "sqlite_errorcode", None) in _SQLITE_NO_ROOM


class _Size(NamedTuple):
    """The database in bytes, as a connection sees it."""

    total: int
    used: int
    limit: int

    @classmethod
    def of(cls, db: Connection) -> "_Size":
        names = ("page_size", "page_count", "freelist_count", "max_page_count")
        page, pages, free, most = (db.execute(f"PRAGMA {name}").fetchone()[0] for name in names)
        file_limit = -1 if sys.platform == "win32" else resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        return cls(pages * page, (pages - free) * page, most * page if file_limit < 0 else min(most * page, file_limit))

    @property
    def reserve(self) -> int:
        return min(LEAST_RESERVE + self.used // 4, MOST_RESERVE)

    @property
    def below_limit(self) -> int:
        """What ordinary writes may add before the file comes too near its limit."""
        return self.limit - min(LEAST_RESERVE, self.limit // 8) - self.used


class Room:
    """The disk space of one database. Only one thread may write through it."""

    def __init__(self, path: Path) -> None:
        self.has_unerased_pages = False
        """Whether pages were freed without being overwritten. They hold deleted data until they are vacuumed away."""
        self._path = path
        self._reserve = Path(f"{path}-reserve")
        self._lent: int | None = None
        self._even_when_full = False
        self._refused: tuple[float, int] | None = None
        """When an ordinary write last found no room, unless one has since, and how much there seemed to be."""

    def admit(self, work: Callable[[Connection], bool], db: Connection, *, even_when_full: bool) -> bool:
        """Runs `work` within a transaction, and raises if what it wrote would take room that is not its to use."""
        self._even_when_full = even_when_full
        used = _Size.of(db).used if even_when_full else 0
        if not work(db):
            return False
        size = _Size.of(db)
        if size.used > used and (size.used > size.limit if even_when_full else size.below_limit < 0):
            raise OSError(errno.EFBIG, "the file has reached its size limit")
        if not even_when_full:
            self._hold(size, size.reserve)
            self._refused = None
        elif size.used > used:  # Such as the tombstones of unknown ids, which must not use up the whole reserve.
            self._hold(size, LEAST_RESERVE // 2)
        return True

    def rescue(self, db: Connection, failure: Exception, again: Callable[[], Any]) -> Any:
        """Gives a transaction that found no room a second try, with an empty log and the reserve at its disposal."""
        if not is_out_of_room(failure):
            raise failure
        with self.reserve_lent(), ExitStack() as afterwards:
            afterwards.callback(self.fit_reserve, db)
            afterwards.callback(_try_to_empty_log, db)
            _try_to_empty_log(db)
            # Overwriting freed pages takes as much of the log as they held.
            db.execute("PRAGMA secure_delete = FAST")
            afterwards.callback(db.execute, "PRAGMA secure_delete = ON")
            try:
                outcome = again()
            except Exception as error:
                if is_out_of_room(error) and not self._even_when_full:
                    self._refused = time.monotonic(), self._free(_Size.of(db))
                raise
            self.has_unerased_pages = True
            return outcome

    def empty_log(self, db: Connection) -> None:
        """Moves the write-ahead log into the database, with the reserve's help if need be."""
        if not _try_to_empty_log(db):
            with self.reserve_lent():
                _try_to_empty_log(db)
                self.fit_reserve(db)

    def usage(self, db: Connection) -> StoreUsage:
        size = _Size.of(db)
        free, least = self._free(size), _STEP
        if (refused := self._refused) and time.monotonic() < refused[0] + _REFUSAL_SECONDS:
            least += max(refused[1], 0) if refused[1] < _OUTSIZE else 0  # With more, the write itself was too large.
        return StoreUsage(size.used, size.used + max(free, 0), is_full=free < least)

    def _free(self, size: _Size) -> int:
        """What ordinary writes may still take, once the log has been emptied and the free pages given back."""
        disk = shutil.disk_usage(self._path.parent)
        ours = sum(map(_length, (self._path, self._reserve, Path(f"{self._path}-wal"))))
        is_root = sys.platform != "win32" and os.geteuid() == 0  # File systems keep some blocks for root alone.
        on_disk = (disk.total - disk.used if is_root else disk.free) + ours - size.used
        return min(on_disk - size.reserve - _STEP, size.below_limit)

    def fit_reserve(self, db: Connection) -> None:
        """Brings the reserve to its size, as far as the disk allows."""
        with suppress(OSError, sqlite3.Error):
            size = _Size.of(db)
            if _length(self._reserve) != (wanted := self._wanted(size, size.reserve)):
                with self._locked() as descriptor:
                    if _length(self._reserve) > wanted:
                        os.ftruncate(descriptor, wanted)
                    # In halves, so that a disk with too little room still gives what it has.
                    while (step := (wanted - _length(self._reserve))) >= _STEP:
                        try:
                            _allocate(descriptor, wanted)
                        except OSError:
                            wanted -= max(step // 2 // _STEP, 1) * _STEP

    def _wanted(self, size: _Size, reserve: int) -> int:
        growth = max(size.total - _length(self._path), 0)
        return min(-(-(reserve + growth) // _STEP) * _STEP, size.limit)

    def _hold(self, size: _Size, reserve: int) -> None:
        if _length(self._reserve) < (wanted := self._wanted(size, reserve)):
            with self._locked() as descriptor:
                _allocate(descriptor, wanted)

    @contextmanager
    def reserve_lent(self) -> Iterator[None]:
        """Gives the reserve's space to the disk. Within the block, other workers make no ordinary writes."""
        with self._locked(_LOCK_SECONDS) as descriptor:
            os.ftruncate(descriptor, 0)
            self._lent = descriptor
            try:
                yield
            finally:
                self._lent = None

    @contextmanager
    def _locked(self, wait_seconds: float = 0) -> Iterator[int]:
        if self._lent is not None:
            yield self._lent
            return
        descriptor = os.open(self._reserve, os.O_CREAT | os.O_WRONLY, 0o600)
        try:
            give_up_at = time.monotonic() + wait_seconds
            while not _try_to_lock(descriptor):
                if time.monotonic() >= give_up_at:
                    raise OSError(errno.ENOSPC, "another worker is using the reserve")
                time.sleep(0.002)
            yield descriptor
        finally:
            os.close(descriptor)


def _try_to_lock(descriptor: int) -> bool:
    try:
        if sys.platform != "win32":
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _try_to_empty_log(db: Connection) -> bool:
    """Returns False if it failed for lack of room."""
    give_up_at = time.monotonic() + _CHECKPOINT_SECONDS
    try:
        # It reports "busy" at once if another worker is doing the same.
        while db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0] and time.monotonic() < give_up_at:
            time.sleep(0.005)
    except sqlite3.Error as error:
        return not is_out_of_room(error)
    return True


def _allocate(descriptor: int, length: int) -> None:
    """Extends a file to `length` with blocks of its own, or leaves it as it was."""
    if (before := os.fstat(descriptor).st_size) >= length:
        return
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, before, length - before)
        else:  # macOS and Windows
            while (end := os.lseek(descriptor, 0, os.SEEK_END)) < length:
                os.write(descriptor, bytes(min(length - end, MIB)))
    except OSError:
        os.ftruncate(descriptor, before)
        raise


def _length(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
