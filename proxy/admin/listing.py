"""Pages of stored responses and conversations."""

from contextlib import aclosing

from proxy.admin.subject import Subject
from proxy.history.listing import as_list
from proxy.store.catalog import Catalog, Entry, Filter
from proxy.store.turns import Address
from proxy.wire.codec import Json
from proxy.wire.errors import invalid, quoted
from proxy.wire.ids import locate

_PREFIXES = {"r": "resp", "c": "conv"}


def id_of(entry: Entry) -> str:
    """The id of an entry's response or conversation."""
    return Address.of_row(entry.partition, entry.key).locator.id(_PREFIXES[entry.key[0]])


async def list_page(catalog: Catalog, wanted: Filter, after: str | None, limit: int) -> Json:
    """The API's list object, with the newest `limit` of the entries that come after the id `after`."""
    position = await _position(catalog, wanted.kind, after) if after else None
    subject = Subject(wanted.team, wanted.user) if wanted.team else None
    filters = [wanted._replace(team=own.team, user=own.user) for own in subject.filters(wanted.kind)] if subject else []
    found: list[Entry] = []
    if not (wanted.kind == "c" and wanted.status):  # No conversation has one, and no index says so.
        for each in filters or [wanted]:
            found += await _first(catalog, each, position, limit + 1)
    found.sort(key=lambda entry: entry.position, reverse=True)
    return as_list([_row(entry, subject) for entry in found[:limit]], has_more=len(found) > limit)


async def _position(catalog: Catalog, kind: str, after: str) -> str:
    locator = locate(after, _PREFIXES[kind])
    if position := locator and await catalog.position_of(locator.tree, kind + locator.turn):
        return position
    raise invalid("after", f"{quoted(after)} is not in this list. If it has expired, go on with 'until'.")


async def _first(catalog: Catalog, wanted: Filter, position: str | None, count: int) -> list[Entry]:
    found: list[Entry] = []
    async with aclosing(catalog.find(wanted, position)) as pages:
        async for entries in pages:
            while entries and (lacking := count - len(found)):
                found += await catalog.present(entries[:lacking])
                del entries[:lacking]
            if len(found) == count:
                break
    return found


def _row(entry: Entry, subject: Subject | None) -> Json:
    users, models = subject.users_of(entry) if subject else entry.users, entry.models
    row = {
        "id": id_of(entry),
        "object": "response" if entry.key[0] == "r" else "conversation",
        "created_at": entry.created // 1_000_000,
        "tenant": subject.tenant if subject else entry.team,
    }
    if entry.key[0] == "c":
        return row | {"users": users, "models": models, "bytes": entry.size}
    named = {"user": next(iter(users), None), "model": next(iter(models), None)}
    return row | named | {"status": entry.status, "bytes": entry.size}
