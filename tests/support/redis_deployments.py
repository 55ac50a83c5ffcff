"""Real Sentinel and Cluster deployments, with passwords and TLS only."""

import contextlib
from urllib.parse import quote

from redis import Redis, RedisError

from tests.support.processes import RedisServer, Server, free_port, redis_program, wait_for

PASSWORD = "p@ss/w:rd?"
SENTINEL_PASSWORD = "the w@tch"


class _Group(contextlib.ExitStack):
    def __init__(self, folder, certificate):
        super().__init__()
        self._folder, self._certificate = folder, certificate

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def _tls(self, port):
        files = self._certificate
        return [
            *("--port", 0, "--tls-port", port, "--tls-replication", "yes", "--tls-auth-clients", "no"),
            *("--tls-cert-file", files.cert, "--tls-key-file", files.key, "--tls-ca-cert-file", files.ca),
        ]

    def _node(self, *options):
        port = free_port()
        common = ("--requirepass", PASSWORD, "--masterauth", PASSWORD, "--repl-diskless-sync-delay", 0)
        common += ("--appendonly", "no")  # None is restarted, and one that waited for the disk would be taken for dead.
        return self.enter_context(RedisServer(self._folder, *self._tls(port), *common, *options, port=port))

    def client(self, server, password=PASSWORD, **options):
        trust = {"ssl": True, "ssl_ca_certs": self._certificate.ca}
        return Redis("127.0.0.1", server.port, password=password, protocol=2, **trust, **options)

    def ask(self, server, *command, password=PASSWORD):
        with self.client(server, password, decode_responses=True) as client:
            return client.execute_command(*command)

    def _url(self, layout, servers, path=""):
        hosts = ",".join(f"127.0.0.1:{server.port}" for server in servers)
        return f"rediss+{layout}://:{quote(PASSWORD, '')}@{hosts}{path}?ssl_ca_certs={self._certificate.ca}"

    def role(self, server):
        return self.ask(server, "INFO", "replication")["role"]

    def has_failed_over(self):
        return self.role(self.replica) == "master"

    def _in_step(self, replica):
        return self.ask(replica, "INFO", "replication").get("master_link_status") == "up"


class SentinelGroup(_Group):
    """A primary, its replicas and three Sentinels."""

    def __init__(self, folder, certificate, replicas=1):
        super().__init__(folder, certificate)
        self._replica_count = replicas

    def has_failed_over(self):
        return any(self.role(replica) == "master" for replica in self.replicas)

    def _start(self):
        self.primary = self._node()
        self.replicas = [self._node("--replicaof", "127.0.0.1", self.primary.port) for _ in range(self._replica_count)]
        self.replica = self.replicas[0]
        wait_for(lambda: all(map(self._in_step, self.replicas)))
        self.sentinels = [self._sentinel() for _ in range(3)]
        wait_for(lambda: all(map(self._knows_the_rest, self.sentinels)))
        self.url = self._url("sentinel", self.sentinels, "/main/2") + f"&sentinel_password={quote(SENTINEL_PASSWORD)}"

    def _sentinel(self):
        port = free_port()
        (config := self._folder / f"sentinel-{port}.conf").write_text(
            f'requirepass "{SENTINEL_PASSWORD}"\n'
            f"sentinel monitor main 127.0.0.1 {self.primary.port} 2\n"
            f'sentinel auth-pass main "{PASSWORD}"\n'
            "sentinel down-after-milliseconds main 3000\n"
            "sentinel failover-timeout main 5000\n"
        )
        command = [redis_program(), config, "--sentinel", "--bind", "127.0.0.1", *self._tls(port)]
        return self.enter_context(Server(command, port, self._folder))

    def _knows_the_rest(self, sentinel):
        state = self.ask(sentinel, "INFO", "sentinel", password=SENTINEL_PASSWORD)["master0"]
        return (state["slaves"], state["sentinels"]) == (self._replica_count, 3)


class ClusterGroup(_Group):
    """Three primaries. The first has a replica."""

    def _start(self):
        buses = [free_port() for _ in range(4)]
        options = ("--cluster-enabled", "yes", "--tls-cluster", "yes", "--cluster-node-timeout", 3000)
        nodes = [self._node(*options, "--cluster-port", bus) for bus in buses]
        *self.primaries, self.replica = nodes
        self.primary = nodes[0]
        for number, node in enumerate(self.primaries):
            self.ask(node, "CLUSTER ADDSLOTSRANGE", 16384 * number // 3, 16384 * (number + 1) // 3 - 1)
            self.ask(node, "CLUSTER SET-CONFIG-EPOCH", number + 1)
        for number, node in enumerate(nodes):
            for other, bus in zip(nodes[:number], buses, strict=False):
                self.ask(node, "CLUSTER MEET", "127.0.0.1", other.port, bus)
        wait_for(self._follow)
        wait_for(lambda: self._in_step(self.replica) and all(map(self._agrees, nodes)))
        self.url = self._url("cluster", self.primaries[:2])

    @contextlib.contextmanager
    def moving_every_key(self):
        """Within the block, each slot that holds a key is halfway through a move to the next primary."""
        moves = {
            (self.ask(source, "CLUSTER KEYSLOT", key), source, target)
            for source, target in zip(self.primaries, self.primaries[1:] + self.primaries[:1], strict=True)
            for key in self.ask(source, "KEYS", "*")
        }
        ids = {node: self.ask(node, "CLUSTER MYID") for node in self.primaries}
        for slot, source, target in moves:
            self.ask(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", ids[source])
            self.ask(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", ids[target])
        yield
        for slot, source, target in moves:
            keys = self.ask(source, "CLUSTER", "GETKEYSINSLOT", slot, 1000)
            self.ask(source, "MIGRATE", "127.0.0.1", target.port, "", 0, 5000, "AUTH", PASSWORD, "KEYS", *keys)
            for node in (target, source):
                self.ask(node, "CLUSTER", "SETSLOT", slot, "NODE", ids[target])

    def has_failed_over(self):
        """A node refuses every key until it has heard of the new primary."""
        survivors = (self.replica, *self.primaries[1:])
        return super().has_failed_over() and all("state:ok" in self.ask(node, "CLUSTER", "INFO") for node in survivors)

    def _follow(self):
        with contextlib.suppress(RedisError):
            return self.ask(self.replica, "CLUSTER REPLICATE", self.ask(self.primary, "CLUSTER MYID"))

    def _agrees(self, node):
        return "state:ok" in self.ask(node, "CLUSTER", "INFO") and "slave" in self.ask(node, "CLUSTER", "NODES")
