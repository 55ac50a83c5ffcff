"""The clients for any of the Redis URLs: one server, Sentinel or Cluster, with or without TLS."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, override
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.asyncio import ConnectionPool, Redis, RedisCluster, Sentinel, SentinelConnectionPool
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import MasterNotFoundError
from redis.backoff import NoBackoff

from proxy.settings import SettingsError
from proxy.store.redis_pipeline import FAILURES, execute
from proxy.store.redis_replicas import INFO_REPLICATION, history_in

_TLS_OPTIONS = {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs"}
_CONNECT_SECONDS = 1.5
_SENTINEL_POLL = 0.2
_NEVER_SENT = "The command was never sent."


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


class _Pool(ConnectionPool):
    """Notes on an error that it arose in connecting. The client raises the same types once a command has left."""

    @override
    async def get_connection(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().get_connection(*arguments, **options)  # type: ignore[no-untyped-call]
        except FAILURES as error:
            error.add_note(_NEVER_SENT)
            raise


class _SentinelPool(_Pool, SentinelConnectionPool):
    """The same, for Sentinel."""


def was_never_sent(error: Exception) -> bool:
    """Whether a command to a primary is known to have failed before it left."""
    return _NEVER_SENT in getattr(error, "__notes__", ())


async def close_idle_connections(client: Redis | RedisCluster) -> None:
    """Frees the sockets to a server that has failed, which would otherwise be held until they were next used."""
    if isinstance(client, Redis):
        with suppress(*FAILURES):
            await client.connection_pool.disconnect(inuse_connections=False)


class Deployment:
    """The servers behind a URL. `client` reaches them all, and each primary also has a plain client, for writing."""

    def __init__(self, url: str) -> None:
        """Connects at the first command. Raises SettingsError if the URL cannot work."""
        try:
            self.client, self._pool_at = _open(url)
        except (ValueError, TypeError):
            # The cause may quote a part of the password.
            raise SettingsError("--store: the Redis URL is malformed; percent-encode / @ ? # in a password") from None
        pool = self.client.connection_pool if isinstance(self.client, Redis) else None
        self._sentinel_pool = pool if isinstance(pool, SentinelConnectionPool) else None
        self.has_sentinel = self._sentinel_pool is not None
        self._only_primary = _plain_client(pool) if pool else None
        self._cluster: Any = None if pool else self.client
        self._servers: dict[tuple[str, int], Redis] = {}

    def _server_at(self, host: str, port: int) -> Redis:
        if (host, port) not in self._servers:
            self._servers[host, port] = _plain_client(self._pool_at(host=host, port=port))
        return self._servers[host, port]

    def primaries(self) -> list[Redis]:
        """The client of each primary that is known."""
        if self._only_primary:
            return [self._only_primary]
        return [self._server_at(node.host, node.port) for node in self._cluster.get_primaries()]

    def primary_of(self, key: str) -> Redis:
        """The client of a key's primary. A Cluster's own pipeline would not do: it resends commands without a word."""
        if self._only_primary:
            return self._only_primary
        node = self._cluster.get_node_from_key(key)  # Until `find_primary_of` has run, this may raise.
        return self._server_at(node.host, node.port)

    async def find_primary_of(self, key: str) -> None:
        """Has a Cluster's client learn where a key is now, which it does when a command of its own is redirected."""
        if self._cluster is not None:
            await self._cluster.initialize()
            with suppress(*FAILURES):
                await self._cluster.exists(key)

    async def is_still_primary(self, history: bytes | None) -> bool:
        """Whether the Sentinels, if there are any, agree on a primary that stays, and it has this replication id."""
        if (pool := self._sentinel_pool) is None:
            return True
        asking = (_ask(sentinel, pool.service_name) for sentinel in pool.sentinel_manager.sentinels)
        answers = await asyncio.gather(*asking, return_exceptions=True)
        opinions = [answer for answer in answers if isinstance(answer, _Opinion)]
        newest = [opinion for opinion in opinions if opinion.epoch == max(opinions).epoch]
        if len({opinion.primary for opinion in newest}) != 1 or any(opinion.is_being_replaced for opinion in newest):
            return False
        server = self._server_at(*newest[0].primary)
        try:
            (info,) = await execute(server, [INFO_REPLICATION])
        except FAILURES:
            return False
        finally:
            await close_idle_connections(server)  # It is seldom asked.
        return history_in(info if isinstance(info, bytes) else b"") == history

    async def follow_primary(self) -> None:
        """Polls Sentinel, and drops every connection when it names another primary.

        After a planned failover the old primary takes writes for some seconds more, and then loses them.
        """
        if (pool := self._sentinel_pool) is None:
            return
        followed = None
        while True:
            with suppress(*FAILURES):
                before, followed = followed, await pool.get_master_address()  # type: ignore[no-untyped-call]
                if before and before != followed:
                    await pool.disconnect(inuse_connections=True)
            await asyncio.sleep(_SENTINEL_POLL)

    async def aclose(self) -> None:
        """Closes every connection, and those to the Sentinels."""
        sentinels = [self._sentinel_pool.sentinel_manager] if self._sentinel_pool else []
        for client in (self.client, *self._servers.values(), *sentinels):
            with suppress(*FAILURES):
                await client.aclose()


def _plain_client(pool: ConnectionPool) -> Redis:
    """A client that returns INFO as it came, since parsing all of it is slow."""
    client = Redis.from_pool(pool)
    client.set_response_callback("INFO", lambda response, **_: response)
    return client


def _open(url: str) -> tuple[Redis | RedisCluster, Callable[..., ConnectionPool]]:
    """The client for a URL, and what makes a pool for one of its servers, given a `host` and a `port`."""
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
        pool_at = partial(_Pool.from_url, url, **options)
        client = Redis.from_pool(pool_at())
        client.connection_pool.make_connection()  # type: ignore[no-untyped-call]  # Refuses an unknown option.
        return client, pool_at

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
    # The scheme says what `ssl` does, which a pool does not take.
    pool_options = {name: value for name, value in (options | login).items() if name != "ssl"}
    pool_at = partial(_Pool.from_url, f"{scheme}://", **pool_options)

    if layout == "cluster":
        nodes = [ClusterNode(host, port) for host, port in addresses]
        options["retry"] = Retry(NoBackoff(), 1)  # Its retry is what learns of a failover.
        cluster = RedisCluster(
            startup_nodes=nodes, require_full_coverage=False, dynamic_startup_nodes=False, **options, **login
        )
        return cluster, pool_at
    service, _, database = path.partition("/")
    if not service:
        raise SettingsError("--store: name the Sentinel service, as in redis+sentinel://host:26379/mymaster")
    sentinel_options = options | sentinel_login | {"socket_timeout": 0.5, "socket_connect_timeout": 0.5}
    sentinel = _PromptSentinel(addresses, sentinel_kwargs=sentinel_options, **options, **login)
    master: Redis = sentinel.master_for(unquote(service), connection_pool_class=_SentinelPool, db=int(database or 0))
    return master, pool_at
