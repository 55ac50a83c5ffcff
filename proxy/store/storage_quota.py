"""Holds each team to its share of the store: its `max_storage`, or else what leaves room for the others."""

import sys
import time
from collections.abc import Awaitable, Callable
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
"""The room that is assumed until the store answers, so that few requests wait for it or for its outage."""

type Measure = Callable[[], Awaitable[int]]
"""Works out what a write will really add. That takes about as long as the write."""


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

    def applies_to(self, team: str) -> bool:
        """Whether a team has a quota, or others to leave room for."""
        if len(self._teams) < 2:  # With no keys of the gateway's each credential is a team, and there is often but one.
            self._teams.add(team)
        return len(self._teams) > 1 or team in self._quotas

    async def check(self, team: str, size: int, measure: Measure | None = None) -> None:
        """Raises unless a team has room for a write of at most `size` bytes. A store that is away refuses nobody."""
        size, quota = size + _LEAST_WRITE, self._quotas.get(team)
        if not self.applies_to(team) or (not quota and self._spend(_EVERYONE, size)) or self._spend(team, size):
            return
        has_room = True
        with suppress(StoreError):
            if quota:
                await self._check_quota(team, quota, size, measure)
            else:
                has_room = await self._check_share(team, size, measure)
        if not has_room:
            raise StoreError("it has too little room for this write", full=True)

    def _spend(self, account: str, size: int) -> bool:
        credit, until = self._credits.get(account, (0, 0.0))
        if size > credit or time.monotonic() > until:
            return False
        self._credits[account] = credit - size, until
        return True

    def _grant(self, account: str, room: int) -> None:
        self._credits[account] = room // _CREDIT_SHARE, time.monotonic() + _CREDIT_SECONDS

    async def _check_quota(self, team: str, quota: int, size: int, measure: Measure | None) -> None:
        held = await self._catalog.bytes_of(team)
        if (size := await _fitted(size, quota - held, measure)) > quota - held:
            raise _exceeded(f"This team has stored {held} bytes, and {size} more would pass its quota of {quota}.")
        self._grant(team, quota - held - size)

    async def _check_share(self, team: str, size: int, measure: Measure | None) -> bool:
        """Returns False if it is not the team's own bytes that leave no room."""
        self._grant(_EVERYONE, _ROOM_MEANWHILE)
        used, capacity, is_full = await self._backend.usage()
        if is_full or not capacity:  # A full store refuses the write itself, and says so.
            self._grant(_EVERYONE, 0 if capacity else sys.maxsize)
            return True

        def room_beside(held: int) -> int:
            return (TIMES_THE_FREE_ROOM * (capacity - used) - held) // (TIMES_THE_FREE_ROOM + 1)

        self._grant(_EVERYONE, room_beside(used) - size)  # No team holds more than all of it.
        if size > room_beside(used):
            room = room_beside(held := min(await self._catalog.bytes_of(team), used))  # A Cluster tells of one node.
            if (size := await _fitted(size, room, measure)) > room:
                if held < size:
                    return False
                raise _exceeded("This team has filled its share of the gateway's store.")
            self._grant(team, room - size)
        return True


async def _fitted(size: int, room: int, measure: Measure | None) -> int:
    """The estimate of a write's size, or its real size if that decides whether it fits."""
    return await measure() + _LEAST_WRITE if measure and _LEAST_WRITE < room < size else size


def _exceeded(reason: str) -> ApiError:
    advice = "Delete responses or conversations, or send 'store: false'."
    error = ApiError(429, "storage_quota_exceeded", f"{reason} {advice}")
    error.headers["x-should-retry"] = "false"
    error.limit = "max_storage"
    return error
