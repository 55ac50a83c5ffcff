"""A short log that every worker appends to and reads, in one order. Old entries are dropped, read or not."""

from proxy.settings import LiveSettings
from proxy.store.backend import Append, Backend, Delete, Guard, Put, Renew, Transaction, now_ms

_HEAD = "head"
_SEGMENT = 128
_SEGMENTS_KEPT = 4
_LIFETIME_SECONDS = 600


class Journal:
    """One worker's place in the log. Entries are numbered from 1, and the row `head` has the last one's number."""

    def __init__(self, backend: Backend, settings: LiveSettings, partition: str) -> None:
        self._backend = backend
        self._settings = settings
        self._partition = partition
        self._last = 0

    async def append(self, entry: bytes) -> bool:
        """Returns False, and adds nothing, if there are entries to `read` first."""
        number = self._last + 1
        expires = now_ms() + int(1000 * min(_LIFETIME_SECONDS, self._settings.current.retention))
        writes = [Put(_HEAD, str(number)), Renew(_HEAD, expires), Append(_segment(number), number, expires, entry)]
        if number % _SEGMENT == 0:
            writes.append(Delete(_segment(number - _SEGMENTS_KEPT * _SEGMENT)))
        guard = Guard(_HEAD, str(self._last) if self._last else None)
        if is_added := await self._backend.apply(self._partition, Transaction(writes, [guard])):
            self._last = number
        return is_added

    async def read(self) -> list[bytes]:
        """The entries that have been added since this worker last read or appended."""
        (row,) = await self._backend.read([(self._partition, _HEAD)])
        head = int(row.state) if row else 0
        # A head that has gone back was lost with the store's data, or has expired.
        last, entries = max(self._last if self._last <= head else 0, head - _SEGMENTS_KEPT * _SEGMENT), []
        while last < head:
            found = await self._backend.read_log(self._partition, _segment(last + 1), last, _SEGMENT)
            entries += [entry for number, entry in found if number <= head]
            last = ((last + 1) // _SEGMENT + 1) * _SEGMENT - 1
        self._last = head
        return entries


def _segment(number: int) -> str:
    return f"log{number // _SEGMENT}"
