"""Old records that name no team. Each has only its tenant's digest, which for a sign-on user is of team and name."""

from collections.abc import AsyncIterator

from proxy.admin.subject import Subject, sign_on_digest
from proxy.settings import Settings
from proxy.store.backend import AddMember, Backend, RemoveMember, Step, Transaction
from proxy.store.catalog import EntryKind, Filter
from proxy.store.store import Store

PARTITION = "admin"
_INDEX = "unattributed"
_PAGE = 200
_RECORDS: tuple[EntryKind, ...] = ("r", "c")


def noting(digest: str) -> Step:
    """The step that says that old records have been indexed under a digest."""
    return Step(PARTITION, [AddMember(digest, [_INDEX])])


async def attribute(store: Store, settings: Settings, subject: Subject) -> tuple[Subject, int]:
    """For a whole team that may have had sign-on users: the team with those who can be told, and how many old responses
    and conversations are left that may be its own or another's.

    A user can be told by an entry that has her name: one that she added to, or whose request named her too.
    """
    teams = settings.tenants()
    if subject.user is not None or not teams or (subject.tenant in teams and not teams[subject.tenant].sign_on_proxy):
        return subject, 0
    known = {subject.tenant, *(sign_on_digest(team, "") for team in (*teams, subject.tenant))}
    own, left = [], 0
    async for digest in _digests(store.backend):
        if digest in known:
            continue
        count, is_own, is_used = 0, False, False
        for kind in _RECORDS:
            async for entries in store.catalog.find(Filter(kind, digest)):
                count += len(await store.catalog.present(entries))
                users = {user for entry in entries for user in entry.users}
                is_own = is_own or any(sign_on_digest(subject.tenant, user) == digest for user in users)
                is_used = True
        if is_own:
            own.append(digest)
        elif is_used:
            left += count
        else:
            await store.backend.apply(PARTITION, Transaction([RemoveMember(digest, [_INDEX])], even_when_full=True))
    return subject._replace(digests=tuple(own)), left


async def _digests(backend: Backend) -> AsyncIterator[str]:
    page = [""]
    while page := (await backend.read_indexes([(PARTITION, _INDEX)], _PAGE, above=page[-1]))[0]:
        for digest in page:
            yield digest
