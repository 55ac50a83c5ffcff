"""A client for any of the Redis URLs: one server, Sentinel or Cluster, with or without TLS."""

import asyncio
from contextlib import suppress
from typing import Any, override
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.asyncio import Redis, RedisCluster, Sentinel, SentinelConnectionPool
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from proxy.settings import SettingsError
from proxy.store.redis_pipeline import FAILURES

_TLS_OPTIONS = {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs"}
_CONNECT_SECONDS = 1.5
_SENTINEL_POLL = 0.2


class _SerialSentinel(Sentinel):
    """Asks for the primary one caller at a time.

    redis-py moves the Sentinel that answered to the front of its list by index. Two callers at once can overwrite
    another Sentinel that way, which is then never asked again.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._discovering = asyncio.Lock()

    @override
    async def discover_master(self, service_name: str) -> Any:
        async with self._discovering:
            return await super().discover_master(service_name)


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
    sentinel = _SerialSentinel(addresses, sentinel_kwargs=sentinel_options, **options, **login)
    master: Redis = sentinel.master_for(unquote(service), db=int(database or 0))
    return master


def _sentinel_pool(client: Redis | RedisCluster) -> SentinelConnectionPool | None:
    pool = client.connection_pool if isinstance(client, Redis) else None
    return pool if isinstance(pool, SentinelConnectionPool) else None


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
    while True:
        before = pool.master_address
        with suppress(*FAILURES):
            if await pool.get_master_address() != before and before:  # type: ignore[no-untyped-call]
                await pool.disconnect(inuse_connections=True)
        await asyncio.sleep(_SENTINEL_POLL)
