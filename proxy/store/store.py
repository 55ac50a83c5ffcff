"""The store's parts over one backend, and a watch on its health."""

__lazy_modules__ = ["proxy.store.redis_backend"]  # A tenth of a second that SQLite's users need not wait.

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit

from proxy.observe import metrics
from proxy.observe.logs import log
from proxy.settings import LiveSettings
from proxy.store.backend import Backend, StoreError
from proxy.store.conversations import Conversations
from proxy.store.jobs import Jobs
from proxy.store.keyring import Keyring
from proxy.store.presence import Presence
from proxy.store.pubsub import PubSub
from proxy.store.redis_backend import RedisBackend
from proxy.store.sqlite_backend import SqliteBackend, database_path
from proxy.store.turns import Turns


def open_backend(url: str) -> Backend:
    return SqliteBackend(url) if url.startswith("sqlite:") else RedisBackend(url)


def describe(url: str) -> str:
    """The store's place, without its password."""
    if url.startswith("sqlite:"):
        return str(database_path(url))
    return f"{urlsplit(url).scheme}://{url.partition('://')[2].rpartition('@')[2].partition('?')[0]}"


class Store:
    """Everything that the gateway keeps, over one backend."""

    def __init__(self, settings: LiveSettings) -> None:
        self.backend = backend = open_backend(settings.current.store)
        self.presence = Presence(backend)
        self.turns = Turns(backend, settings)
        self.conversations = Conversations(backend, settings, self.turns)
        self.jobs = Jobs(backend, settings, self.turns, self.conversations)
        self.pubsub = PubSub(backend)
        self.keyring = Keyring(backend)
        self.checked = asyncio.Event()
        """Set once the first health check has ended, whatever it found."""
        self._was_up = True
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

    async def report_health(self) -> None:
        """Checks the store, and sets the metrics for its health and its room."""
        if await self.is_healthy():
            with suppress(StoreError):  # Some hosted servers refuse INFO.
                used, capacity = await self.backend.usage()
                metrics.store_used.set(used)
                metrics.store_capacity.set(capacity)

    async def aclose(self) -> None:
        self.presence.close()
        self.pubsub.close()
        await self.backend.aclose()
