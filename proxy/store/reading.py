"""Reads any number of rows within the request's reservation of memory. Each comes with its input made whole."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import Self

from proxy.bounds.holding import Holding
from proxy.store.backend import Backend, Row
from proxy.store.records import is_split
from proxy.store.split_rows import join_rows

_FIRST_PAGE = 2 * 1024 * 1024
"""An ordinary history is one page. Most walks find nothing new, so this page alone is reserved for after it is read."""
_PAGE = 4 * 1024 * 1024
_ROW_SIZE = 400
_ROWS_AT_ONCE = 500


class Walk:
    """The rows from `start` towards the root or a stop, with their keys. Use it in `with`, and then in `async for`.

    It holds one page of rows at a time. A page also ends at a row whose state is `checkpoint`.
    Unless it is `with_input`, a row whose input is partly in a pool comes with none.
    """

    def __init__(
        self,
        backend: Backend,
        partition: str,
        start: str,
        stops: Sequence[str] = (),
        checkpoint: str = "",
        *,
        with_input: bool = True,
    ) -> None:
        self.version = ""
        """The partition's version when the first page was read."""
        self.stop = ""
        """The stop that ended the walk, if one did."""
        self.is_whole = not start
        """Whether the walk has reached a stop or the root. If it ends without that, a row has been lost."""
        self._backend = backend
        self._partition = partition
        self._next = start
        self._stops = stops
        self._checkpoint = checkpoint
        self._with_input = with_input
        self._has_begun = False
        self._rows: list[tuple[str, Row]] = []
        self._count = 0
        self._held = Holding()
        self._joined = Holding()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.shrink(self._held.size)
        self._joined.shrink(self._joined.size)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Row]:
        if not self._rows and self._next:
            await self._read_page()
        if self._rows and is_split(self._rows[-1][1].data):
            await self._join()
        if not self._rows:
            raise StopAsyncIteration
        self._count += 1
        if not self._count % _ROWS_AT_ONCE:
            await asyncio.sleep(0)
        return self._rows.pop()

    async def _join(self) -> None:
        """Joins the next row, and with it as many of those after it as make a page."""
        self._joined.shrink(self._joined.size)
        coming = [(self._partition, key, row) for key, row in reversed(self._rows[-_ROWS_AT_ONCE:])]
        joined = await join_rows(self._backend, coming, self._joined, _PAGE, with_input=self._with_input)
        for back, row in enumerate(joined, 1):
            if row is None:  # It has been lost, so the walk ends before it.
                del self._rows[: len(self._rows) - back + 1]
                self._next, self.stop, self.is_whole = "", "", False
                break
            key, before = self._rows[-back]
            self._rows[-back] = key, row
            if row.parent != before.parent:  # A deletion has cut it into pieces meanwhile.
                del self._rows[:-back]
                self._next, self.stop, self.is_whole = row.parent, "", not row.parent
                break

    def pass_stop(self) -> None:
        """Makes a walk that has ended at a stop go on from there to the root."""
        self._next, self._stops, self.stop, self.is_whole = self.stop, (), "", False

    async def _read_page(self) -> None:
        page = _PAGE if self._has_begun else _FIRST_PAGE
        await self._held.resize(2 * page if self._has_begun else 0)
        found = await self._backend.walk(
            self._partition, self._next, self._stops, max_bytes=page, max_row=page, checkpoint=self._checkpoint
        )
        if not self._has_begun:
            self._has_begun, self.version = True, found.version
        rows, self._next, self.stop = found.rows, found.rest, found.stop
        if not rows and (key := found.rest):
            await self._held.resize(0)
            row = await read_row(self._backend, self._partition, key, self._held, with_input=self._with_input)
            rows, self._next = ([(key, row)], row.parent) if row else ([], "")
        self._rows = rows[::-1]
        self.is_whole = bool(self.stop or (rows and not rows[-1][1].parent))
        await self._held.resize(sum(len(row.data) + _ROW_SIZE for _, row in rows))


async def read_row(backend: Backend, partition: str, key: str, held: Holding, *, with_input: bool = True) -> Row | None:
    """A row of any size. `held` grows by that size first."""
    (size,) = await backend.sizes([(partition, key)])
    await held.grow(size)
    (row,) = await backend.read([(partition, key)])
    if row and is_split(row.data):
        (row,) = await join_rows(backend, [(partition, key, row)], held, _PAGE, with_input=with_input)
    return row


async def read_rows(
    backend: Backend, keys: Sequence[tuple[str, str]], *, with_input: bool = True
) -> AsyncGenerator[tuple[str, str, Row]]:
    """The partition, key and row of each of these that holds data, in order. It holds one page of them at a time."""
    with Holding() as held:
        for start in range(0, len(keys), _ROWS_AT_ONCE):
            some = keys[start : start + _ROWS_AT_ONCE]
            pages: list[list[tuple[str, str]]] = []
            totals: list[int] = []
            for key, size in zip(some, await backend.sizes(some), strict=True):
                if size and (not pages or totals[-1] + size > _PAGE):
                    pages.append([key])
                    totals.append(size)
                elif size:
                    pages[-1].append(key)
                    totals[-1] += size
            for page, total in zip(pages, totals, strict=True):
                await held.resize(total)
                rows = [(*at, row) for at, row in zip(page, await backend.read(page), strict=True) if row]
                while rows:
                    await held.resize(total)
                    joined = await join_rows(backend, rows, held, _PAGE, with_input=with_input)
                    for (partition, name, _), row in zip(rows, joined, strict=False):
                        if row and row.data:
                            yield partition, name, row
                    del rows[: len(joined)], joined
