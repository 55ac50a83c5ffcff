"""Tries the store: a write, a read and a notice, and then the settings that decide what it keeps."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from os import urandom
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeGuard, cast

from proxy.cli.check import postgres
from proxy.cli.check.findings import Finding, Section, Verdict
from proxy.settings import MIB, Settings
from proxy.store.backend import Backend, Delete, Publish, Put, Renew, StoreError, StoreUsage, Transaction, now_ms
from proxy.store.redis_backend import RedisBackend
from proxy.store.sqlite_backend import SqliteBackend
from proxy.store.store import describe, open_backend

if TYPE_CHECKING:  # Its driver is an extra.
    from proxy.store.postgres_backend import PostgresBackend

_PARTITION = "check"
_NOTICE_SECONDS = 5
_NEARLY_FULL = 0.8
_MAKE_ROOM = "Give it more room (Redis's maxmemory, or the disk), or shorten --retention."
_SET_MAXMEMORY = "Set Redis's maxmemory, so that it refuses writes before the system kills it."


async def check_store(settings: Settings) -> Section:
    backend = open_backend(settings.store)
    try:
        findings = [await _round_trip(backend)]
        if findings[0].verdict == "ok":
            findings += [await _notices(backend), *await _configuration(backend)]
    finally:
        await backend.aclose()
    return Section(f"Store {describe(settings.store)}", findings)


def _is_postgres(backend: Backend) -> "TypeGuard[PostgresBackend]":
    return not isinstance(backend, RedisBackend | SqliteBackend)


async def _round_trip(backend: Backend) -> Finding:
    key = urandom(8).hex()
    try:
        await backend.apply(_PARTITION, Transaction([Put(key, data=b""), Renew(key, now_ms() + 60_000)]))
        started = perf_counter()
        kept = (await backend.walk(_PARTITION, key, ())).rows
        await backend.apply(_PARTITION, Transaction([Delete(key)]))
    except StoreError as error:
        return Finding("FAIL", "reachable", error.cause, _remedy(backend, error))
    if not kept:
        return Finding("FAIL", "reachable", "a row was gone as soon as it was written", "Set both clocks right.")
    return Finding("ok", "reachable", f"a read and a write took {(perf_counter() - started) * 1000:.1f} ms")


def _remedy(backend: Backend, error: StoreError) -> str:
    cause = error.cause.lower()
    if error.code == "store_full":
        return _MAKE_ROOM
    if _is_postgres(backend):
        return postgres.remedy(cause)
    if isinstance(backend, SqliteBackend):
        return "Name a place that this user can write to, with --store sqlite:////absolute/path.db."
    if "permission" in cause:
        return "Allow this Redis user the gateway's keys, channel and commands: ~rg:* &rg:* +@all."
    if "auth" in cause or "password" in cause:
        return "Put the right login in --store: redis://USER:PASSWORD@HOST:6379, percent-encoded."
    if "read only" in cause:
        return "Name the primary in --store, or let redis+sentinel:// find it."
    return "Start Redis, or correct --store. Use rediss:// for TLS and redis+cluster:// for a Cluster."


async def _notices(backend: Backend) -> Finding:
    """Replicas wake one another this way, to stream and to cancel background turns."""
    topic = urandom(8).hex()
    try:
        notices = cast(AsyncGenerator[str | None, None], backend.subscribe())
        async with asyncio.timeout(_NOTICE_SECONDS), aclosing(notices):
            await anext(notices)
            await backend.apply(_PARTITION, Transaction([Publish(topic)]))
            while await anext(notices) != topic:
                pass
    except (StoreError, TimeoutError) as error:
        fix = "Allow pub/sub on the channels &rg:*, in Redis's ACL and in any proxy before it."
        fix = postgres.NOTICES_FIX if _is_postgres(backend) else fix
        return Finding("FAIL", "notices", error.cause if isinstance(error, StoreError) else "none arrived", fix)
    return Finding("ok", "notices", "delivered")


async def _configuration(backend: Backend) -> list[Finding]:
    try:
        if _is_postgres(backend):
            return [_room(await backend.usage(), postgres.ROOM_FIX), *await postgres.configuration(backend.query)]
        findings = [_room(await backend.usage(), _SET_MAXMEMORY)]
        if isinstance(backend, RedisBackend):
            findings += [_eviction(await backend.info("memory")), _persistence(await backend.info("persistence"))]
            findings += _replication(await backend.info("replication"))
    except StoreError as error:
        fix = "See for yourself that it has maxmemory-policy noeviction and appendonly yes. Allow INFO if it has "
        fix += "replicas, or writes will not wait for them."
        fix = postgres.remedy(error.cause) if _is_postgres(backend) else fix
        return [Finding("warn", "settings", f"it does not show them: {error.cause}", fix)]
    return findings


def _room(space: StoreUsage, set_a_limit: str) -> Finding:
    used = f"{space.used / MIB:,.1f} MiB used"
    if not space.capacity:
        return Finding("warn", "room", f"{used}, with no limit", set_a_limit)
    seen = f"{used} of {space.capacity / MIB:,.0f} MiB"
    if space.used > _NEARLY_FULL * space.capacity:
        return Finding("warn", "room", seen, _MAKE_ROOM)
    return Finding("ok", "room", seen)


def _eviction(servers: list[dict[str, Any]]) -> Finding:
    # Every key has an expiry, so the `volatile` policies are no safer than the others.
    for server in servers:
        if (policy := server.get("maxmemory_policy", "noeviction")) != "noeviction":
            seen = f"{policy} drops turns at maxmemory, and each chain that had one is lost"
            verdict: Verdict = "FAIL" if server.get("maxmemory") else "warn"
            return Finding(verdict, "eviction", seen, "Start Redis with --maxmemory-policy noeviction.")
    return Finding("ok", "eviction", "noeviction")


def _persistence(servers: list[dict[str, Any]]) -> Finding:
    if all(server.get("aof_enabled") for server in servers):
        return Finding("ok", "persistence", "append-only file")
    seen = "no append-only file, so a restart loses all since the last snapshot"
    return Finding("warn", "persistence", seen, "Start Redis with --appendonly yes.")


def _replication(servers: list[dict[str, Any]]) -> list[Finding]:
    if not (replicas := sum(server.get("connected_slaves", 0) for server in servers)):
        return []
    return [Finding("ok", "replicas", f"{replicas} connected; each write waits for those of its primary")]
