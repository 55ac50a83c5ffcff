"""A client for any of the Redis URLs: one server, Sentinel or Cluster, with or without TLS."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple, override
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.asyncio import Redis, RedisCluster, Sentinel, SentinelConnectionPool
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import MasterNotFoundError
from redis.backoff import NoBackoff

from proxy.settings import SettingsError
from proxy.store.redis_pipeline import FAILURES

_TLS_OPTIONS = {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs"}
_CONNECT_SECONDS = 1.5
_SENTINEL_POLL = 0.2

type Route = ClusterNode | None
"""Where a key's commands go: to a node of a Cluster, or else to the client's one primary."""


class _Opinion(NamedTuple):
    """What one Sentinel says of a service."""

    epoch: int
    primary: tuple[str, int]
    is_up: bool
    is_being_replaced: bool


async def _ask(sentinel: Redis, service: str) -> _Opinion | None:
    services: Any = await sentinel.sentinel_masters()
    if not (state := services.get(service)):
        return None
    listed, failing_over = (state["ip"], state["port"]), "failover_in_progress" in state["flags"]
    # The Sentinel that leads a failover lists the old primary for seconds after it has announced the new one.
    if failing_over:
        named: Any = await sentinel.sentinel_get_master_addr_by_name(service)
        host, port = named
        if (primary := (host.decode() if isinstance(host, bytes) else host, port)) != listed:
            return _Opinion(state["config-epoch"], primary, is_up=True, is_being_replaced=False)
    return _Opinion(state["config-epoch"], listed, not (state["is_sdown"] or state["is_odown"]), failing_over)


class _PromptSentinel(Sentinel):
    """Names a new primary as soon as it is announced. Callers ask one at a time, so that no old answer comes last."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._discovering = asyncio.Lock()

    @override
    async def discover_master(self, service_name: str) -> tuple[str, int]:
        cause = ""
        async with self._discovering:
            for sentinel in self.sentinels:
                try:
                    opinion = await _ask(sentinel, service_name)
                except FAILURES as error:
                    cause = f": {error}"
                    continue
                if opinion and opinion.is_up:
                    self.sentinels.remove(sentinel)
                    self.sentinels.insert(0, sentinel)
                    return opinion.primary
        raise MasterNotFoundError(f"No master found for {service_name!r}{cause}")


def connect(url: str) -> Redis | RedisCluster:
    """The client for a URL, which connects at its first command. Raises SettingsError if the URL cannot work."""
    try:
        return _client(url)
    except (ValueError, TypeError):
        # The cause may quote a part of the password.
        raise SettingsError("--store: the Redis URL is malformed; percent-encode / @ ? # in a password") from None


def _client(url: str) -> Redis | RedisCluster:
    scheme, _, layout = url.partition("://")[0].partition("+")
    # The backend has one deadline and one retry rule for all three clients, so theirs are off.
    options: dict[str, Any] = {
        "socket_connect_timeout": _CONNECT_SECONDS,
        "socket_timeout": None,
        "socket_keepalive": True,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
    }
    if not layout:
        client = Redis.from_url(url, **options)
        client.connection_pool.make_connection()  # type: ignore[no-untyped-call]  # Refuses an unknown option.
        return client

    userinfo, _, location = url.partition("://")[2].rpartition("@")
    hosts, _, rest = location.replace("?", "/?", 1).partition("/")
    path, query = urlsplit(f"/{rest}").path.strip("/"), dict(parse_qsl(urlsplit(f"/{rest}").query))
    default_port = 26379 if layout == "sentinel" else 6379
    places = [urlsplit(f"//{host}") for host in hosts.split(",")]
    addresses = [(place.hostname or "127.0.0.1", place.port or default_port) for place in places]
    username, _, password = map(unquote, userinfo.partition(":"))
    # With several servers, a silent one has to be given up on in time to ask the next.
    options["socket_timeout"] = 2 * _CONNECT_SECONDS
    if scheme == "rediss":
        options |= {"ssl": True} | {name: query.pop(name) for name in _TLS_OPTIONS & query.keys()}
        # Sentinel and Cluster name their servers by address, which certificates often do not.
        options["ssl_check_hostname"] = query.pop("ssl_check_hostname", "true").lower() not in ("false", "no", "0")
    login: dict[str, Any] = {"username": username or None, "password": password or None}
    sentinel_login = {name: query.pop(f"sentinel_{name}", None) for name in login}
    if query:
        raise SettingsError(f"--store: {scheme}+{layout} has no option {next(iter(query))}")

    if layout == "cluster":
        nodes = [ClusterNode(host, port) for host, port in addresses]
        options["retry"] = Retry(NoBackoff(), 1)  # Its retry is what learns of a failover.
        return RedisCluster(
            startup_nodes=nodes, require_full_coverage=False, dynamic_startup_nodes=False, **options, **login
        )
    service, _, database = path.partition("/")
    if not service:
        raise SettingsError("--store: name the Sentinel service, as in redis+sentinel://host:26379/mymaster")
    sentinel_options = options | sentinel_login | {"socket_timeout": 0.5, "socket_connect_timeout": 0.5}
    sentinel = _PromptSentinel(addresses, sentinel_kwargs=sentinel_options, **options, **login)
    master: Redis = sentinel.master_for(unquote(service), db=int(database or 0))
    return master


def _sentinel_pool(client: Redis | RedisCluster) -> SentinelConnectionPool | None:
    pool = client.connection_pool if isinstance(client, Redis) else None
    return pool if isinstance(pool, SentinelConnectionPool) else None


def has_sentinel(client: Redis | RedisCluster) -> bool:
    return _sentinel_pool(client) is not None


async def is_still_primary(client: Redis | RedisCluster, address: tuple[str, int]) -> bool:
    """Whether the Sentinels, if there are any, confirm that a server is the primary and is not being replaced."""
    if (pool := _sentinel_pool(client)) is None:
        return True
    asking = (_ask(sentinel, pool.service_name) for sentinel in pool.sentinel_manager.sentinels)
    opinions = [each for each in await asyncio.gather(*asking, return_exceptions=True) if isinstance(each, _Opinion)]
    newest = [opinion for opinion in opinions if opinion.epoch == max(opinions).epoch]
    return bool(newest) and all(opinion.primary == address and not opinion.is_being_replaced for opinion in newest)


def routes(client: Redis | RedisCluster) -> list[Route]:
    """The route to each primary that is known."""
    return [*client.get_primaries()] if isinstance(client, RedisCluster) else [None]


async def route_of(client: Redis | RedisCluster, key: str) -> Route:
    if not isinstance(client, RedisCluster):
        return None
    await client.initialize()
    return client.get_node_from_key(key)


async def refresh_route(client: Redis | RedisCluster, key: str) -> None:
    """Has a Cluster's client learn where a key is now, which it does when a command of its own is redirected."""
    if isinstance(client, RedisCluster):
        with suppress(*FAILURES):
            await client.exists(key)


@asynccontextmanager
async def borrow(client: Redis | RedisCluster, route: Route) -> AsyncIterator[AbstractConnection]:
    """An open connection of the client's. After a failure it is closed, since answers may be left unread on it."""
    pool: Any = None if route else client.connection_pool  # type: ignore[union-attr]
    connection = route.acquire_connection() if route else await pool.get_connection()
    try:
        if route:
            await connection.connect()
        yield connection
    except BaseException:
        await connection.disconnect(nowait=True)
        raise
    finally:
        if route:
            route.release(connection)
        else:
            await pool.release(connection)


async def disconnect(client: Redis | RedisCluster) -> None:
    """Closes a client's connections, and those to its Sentinels."""
    with suppress(*FAILURES):
        await client.aclose()
    if pool := _sentinel_pool(client):
        with suppress(*FAILURES):
            await pool.sentinel_manager.aclose()


async def follow_primary(client: Redis | RedisCluster) -> None:
    """Polls Sentinel, and drops every connection when it names another primary.

    After a planned failover the old primary takes writes for some seconds more, and then loses them.
    """
    if (pool := _sentinel_pool(client)) is None:
        return
    followed = None
    while True:
        with suppress(*FAILURES):
            before, followed = followed, await pool.get_master_address()  # type: ignore[no-untyped-call]
            if before and before != followed:
                await pool.disconnect(inuse_connections=True)
        await asyncio.sleep(_SENTINEL_POLL)
