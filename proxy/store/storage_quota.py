"""Holds each team to its share of the store: its `max_storage`, or else what leaves room for the others."""

import sys
import time
from contextlib import suppress

from cachetools import LRUCache

from proxy.settings import LiveSettings, Settings
from proxy.store.backend import Backend, StoreError
from proxy.store.catalog import Catalog
from proxy.wire.errors import ApiError

TIMES_THE_FREE_ROOM = 4
"""A team with no quota may hold this many times what is still free: four fifths of the room that others leave it."""
_LEAST_WRITE = 4096
_CREDIT_SECONDS = 2
_CREDIT_SHARE = 16
_MOST_TEAMS = 4096
_EVERYONE = ""
_ROOM_MEANWHILE = 1024 * 1024
"""Is assumed while the store is being asked, so that few requests wait for that or for its outage."""


class StorageQuota:
    """Checks a write before its work begins.

    The store is not asked each time. A worker gives itself credit for a small share of the room that it found.
    """

    def __init__(self, backend: Backend, catalog: Catalog, settings: LiveSettings) -> None:
        self._backend = backend
        self._catalog = catalog
        self._credits: LRUCache[str, tuple[int, float]] = LRUCache(_MOST_TEAMS)
        settings.subscribe(self._load)

    def _load(self, settings: Settings) -> None:
        tenants = settings.tenants()
        self._quotas = {name: tenant.max_storage for name, tenant in tenants.items() if tenant.max_storage}
        self._teams = set(tenants)
        self._credits.clear()

    async def check(self, team: str, size: int) -> None:
        """Raises unless a team has room for `size` more bytes. If the store cannot tell, the write itself will."""
        size, quota = size + _LEAST_WRITE, self._quotas.get(team)
        if len(self._teams) < 2:  # With no keys of the gateway's each credential is a team, and there is often but one.
            self._teams.add(team)
        if not quota and (len(self._teams) < 2 or self._spend(_EVERYONE, size)):
            return
        if self._spend(team, size):
            return
        with suppress(StoreError):
            await (self._check_quota(team, size, quota) if quota else self._check_share(team, size))

    def _spend(self, account: str, size: int) -> bool:
        credit, until = self._credits.get(account, (0, 0.0))
        if size > credit or time.monotonic() > until:
            return False
        self._credits[account] = credit - size, until
        return True

    def _grant(self, account: str, room: int) -> None:
        self._credits[account] = room // _CREDIT_SHARE, time.monotonic() + _CREDIT_SECONDS

    async def _check_quota(self, team: str, size: int, quota: int) -> None:
        held = await self._catalog.bytes_of(team)
        if held + size > quota:
            raise _exceeded(f"This team has stored {held} bytes, and {size} more would pass its quota of {quota}.")
        self._grant(team, quota - held - size)

    async def _check_share(self, team: str, size: int) -> None:
        self._grant(_EVERYONE, _ROOM_MEANWHILE)
        used, capacity, is_full = await self._backend.usage()
        if is_full or not capacity:  # A full store refuses the write itself, and says so.
            self._grant(_EVERYONE, 0 if capacity else sys.maxsize)
            return

        def room_left(held: int) -> int:
            return (TIMES_THE_FREE_ROOM * (capacity - used) - held) // (TIMES_THE_FREE_ROOM + 1) - size

        self._grant(_EVERYONE, room_left(used))  # No team holds more than all of it.
        if room_left(used) < 0:
            if (room := room_left(await self._catalog.bytes_of(team))) < 0:
                raise _exceeded("This team has filled its share of the gateway's store.")
            self._grant(team, room)


def _exceeded(reason: str) -> ApiError:
    advice = "Delete responses or conversations, or send 'store: false'."
    error = ApiError(429, "storage_quota_exceeded", f"{reason} {advice}")
    error.headers["x-should-retry"] = "false"
    error.limit = "max_storage"
    return error
