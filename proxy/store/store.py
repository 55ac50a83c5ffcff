"""The store's parts over one backend, and a watch on its health."""

__lazy_modules__ = ["proxy.store.redis_backend"]  # A tenth of a second that SQLite's users need not wait.

import asyncio
from urllib.parse import urlsplit

from proxy.observe import metrics
from proxy.observe.logs import log
from proxy.settings import LiveSettings
from proxy.settings.gateway import POSTGRES_SCHEMES
from proxy.store.backend import Backend, StoreError
from proxy.store.catalog import Catalog
from proxy.store.conversations import Conversations
from proxy.store.janitor import Janitor
from proxy.store.jobs import Jobs
from proxy.store.keyring import Keyring
from proxy.store.presence import Presence
from proxy.store.pubsub import PubSub
from proxy.store.redis_backend import RedisBackend
from proxy.store.sqlite_backend import SqliteBackend, database_path
from proxy.store.storage_quota import StorageQuota
from proxy.store.turns import Turns


def open_backend(url: str) -> Backend:
    if url.startswith(POSTGRES_SCHEMES):
        from proxy.store.postgres_backend import PostgresBackend  # Its driver is an extra.

        return PostgresBackend(url)
    return SqliteBackend(url) if url.startswith("sqlite:") else RedisBackend(url)


def describe(url: str) -> str:
    """The store's place, without its password."""
    if url.startswith("sqlite:"):
        return str(database_path(url))
    return f"{urlsplit(url).scheme}://{url.partition('://')[2].partition('?')[0].rpartition('@')[2]}"


class Store:
    """Everything that the gateway keeps, over one backend."""

    def __init__(self, settings: LiveSettings) -> None:
        self.backend = backend = open_backend(settings.current.store)
        self.presence = Presence(backend)
        self.catalog = catalog = Catalog(backend, settings)
        self.janitor = Janitor(backend, catalog, settings)
        self.quota = StorageQuota(backend, catalog, settings)
        self.turns = Turns(backend, settings, catalog)
        self.conversations = Conversations(backend, settings, self.turns, catalog)
        self.jobs = Jobs(backend, settings, self.turns, self.conversations, self.presence, catalog)
        self.pubsub = PubSub(backend)
        self.keyring = Keyring(backend)
        self.checked = asyncio.Event()
        """Set once the first health check has ended, whatever it found."""
        self.is_local = isinstance(backend, SqliteBackend)
        """Whether it belongs to this machine alone."""
        self._was_up = True
        self._was_full = False
        settings.subscribe(lambda current: self.keyring.use_secrets(current.secret))

    async def is_healthy(self) -> bool:
        """Whether the store answers. It finds out by syncing the keyring, and logs each change."""
        try:
            await self.keyring.sync()
            up = True
        except StoreError as error:
            up = error.code == "store_full"
            if self._was_up and not up:
                log.error("The store does not answer: %s", error.cause)
        if up and not self._was_up:
            log.info("The store answers again")
        self._was_up = up
        metrics.store_up.set(up)
        self.checked.set()
        return up

    async def is_full(self) -> bool:
        """Whether the store has no room for a turn. It sets the metrics for its room, and logs each change."""
        try:
            used, capacity, full = await self.backend.usage()
        except StoreError as error:  # Some hosted servers refuse INFO.
            full = error.code == "store_full"
        else:
            metrics.store_used.set(used)
            metrics.store_capacity.set(capacity)
        if full and not self._was_full:
            log.error("The store is full: it takes no new turns, but still reads, deletes and expires")
        elif self._was_full and not full:
            log.info("The store has room again")
        self._was_full = full
        return full

    async def report_health(self) -> None:
        """Checks the store, and sets the metrics for its health and its room."""
        if await self.is_healthy():
            await self.is_full()

    async def aclose(self) -> None:
        await self.presence.aclose()
        self.pubsub.close()
        await self.backend.aclose()
