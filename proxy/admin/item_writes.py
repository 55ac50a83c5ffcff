"""The writes of items that make up a conversation, and whose they are."""

from collections.abc import AsyncGenerator
from itertools import batched
from typing import NamedTuple

from msgspec import Struct

from proxy.admin.subject import Subject
from proxy.bounds.holding import Holding
from proxy.store.backend import Backend
from proxy.store.catalog import Entry
from proxy.store.item_rows import RowItems, whole_key
from proxy.store.reading import Walk, read_row
from proxy.store.store import Store

_WRITE_SIZE = 400
_AT_ONCE = 200


class ItemWrite(Struct):
    """What one turn, or one request with no turn, added to a conversation."""

    key: str
    pieces: list[str]
    """The keys of its rows, from the last to the first."""
    items: int = 0
    """How many have not been deleted."""
    is_turn: bool = False
    user: str | None = None


class Writes(NamedTuple):
    """A conversation's writes, from the newest to the oldest."""

    all: list[ItemWrite]
    is_whole: bool
    """False if a row has been lost, and with it the way to those before."""

    def are_all_of(self, subject: Subject, conversation: Entry) -> bool:
        """Whether nobody else has taken part.

        Items that were added with no turn name no user, and go with a conversation whose turns are all one user's.
        """
        if subject.owns_tree(conversation.partition):
            return True
        others = (
            write.items and (write.is_turn if write.user is None else not subject.is_user(write.user))
            for write in self.all
        )
        return self.is_whole and all(map(subject.is_user, conversation.users)) and not any(others)


async def read_writes(store: Store, partition: str, newest: str, held: Holding) -> Writes:
    """The writes up to the row `newest`. `held` grows by their size, which is not that of their items."""
    writes: list[ItemWrite] = []
    with Walk(store.backend, partition, newest) as walk:
        async for key, row in walk:
            await held.grow(_WRITE_SIZE)
            if not writes or writes[-1].key != whole_key(key):
                writes.append(ItemWrite(whole_key(key), []))
            with Holding() as reading:
                items, write = await RowItems.read(row, reading), writes[-1]
                write.pieces.append(key)
                write.items += sum(1 for _ in items.present())
                write.is_turn = write.is_turn or bool(items.tokens) or items.inputs < len(items.items)
    for some in batched(writes, _AT_ONCE):
        for write, entry in zip(some, await store.catalog.get([(partition, each.key) for each in some]), strict=True):
            write.user = entry.users[0] if entry and entry.users else None
    return Writes(writes, walk.is_whole)


async def read_pieces(backend: Backend, partition: str, key: str) -> AsyncGenerator[RowItems]:
    """The items of one write or turn, a row at a time from the last. Unlike a walk, it reads none of its ancestors."""
    piece = key
    while whole_key(piece) == key:
        with Holding() as held:
            if (row := await read_row(backend, partition, piece, held)) is None:
                return
            yield await RowItems.read(row, held)
            piece = row.parent
