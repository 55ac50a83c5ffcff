"""The operator's view of one worker's store."""

from contextlib import aclosing
from typing import get_args

from proxy.admin.indexer import Indexer
from proxy.admin.subject import Subject
from proxy.admin.unattributed import PARTITION, attribute
from proxy.settings import DAY, LiveSettings
from proxy.store.backend import Put, Renew, Transaction, now_ms
from proxy.store.catalog import EntryKind
from proxy.store.usage import read_usage
from proxy.turn.resources import TurnResources
from proxy.wire.caller import tenant_digest
from proxy.wire.errors import ApiError, quoted

_KNOWN_SECONDS = 7 * DAY


class Admin:
    """What the admin routes work through."""

    def __init__(self, resources: TurnResources, settings: LiveSettings) -> None:
        self.indexer = Indexer(resources.store)
        self._tasks = resources.tasks
        self._store = resources.store
        self._settings = settings

    def start(self) -> None:
        """Starts its recurring work."""
        self._tasks.spawn(self.indexer.run())

    async def subject(self, tenant: str, user: str | None) -> tuple[Subject, int]:
        """Whom to export or erase, and how many old records cannot be attributed.

        Raises a 503 while there may be records that cannot be found, and a 404 for a tenant of which there is no trace.
        """
        await self.indexer.catch_up()
        subject, unattributed = await attribute(self._store, self._settings.current, Subject(tenant, user))
        if tenant not in self._settings.current.tenants():
            await self._check_known(subject)
        return subject, unattributed

    async def _check_known(self, subject: Subject) -> None:
        """A misspelt name must not pass for an erasure. A known one stays so a while, so that one can be repeated."""
        backend, key = self._store.backend, f"k{tenant_digest('known', subject.tenant)}"
        if not (await backend.read([(PARTITION, key)]) != [None] or await self._has_records(subject)):
            message = (
                f"The settings have no tenant {quoted(subject.tenant)}, and nothing is stored under that name. "
                "Name it as /admin/responses and /admin/usage do."
            )
            raise ApiError(404, "tenant_not_found", message, param="tenant")
        writes = [Put(key), Renew(key, now_ms() + _KNOWN_SECONDS * 1000)]
        await backend.apply(PARTITION, Transaction(writes, even_when_full=True))

    async def _has_records(self, subject: Subject) -> bool:
        team = Subject(subject.tenant, digests=subject.own_digests)
        for kind in get_args(EntryKind.__value__):
            async with aclosing(team.entries(self._store.catalog, kind)) as pages:
                async for entries in pages:
                    if entries:
                        return True
        return await anext(read_usage(self._store.backend, tenant=subject.tenant), None) is not None
