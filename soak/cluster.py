"""Two replicas, two engines, an MCP server and a store, as processes."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from soak.part import Part
from soak.payments import Payments
from soak.postgres import Postgres
from soak.redis_group import RedisGroup
from soak.script import CAPPED, GREEDY, METERED, QUIET, TENANTS
from tests.support.processes import GatewayServer, Server, free_port

MIB = 1024 * 1024
CACHE_BYTES = 4 * MIB
MAX_MEMORY = 384 * MIB
METRICS_KEY = "key-of-the-monitor"
CAPPED_TURNS = 4
METERED_TOKENS = 150
# Small enough that the caches turn over, background turns queue, and a long stall outlasts an engine's
# deadline to answer. Its deadline between tokens is longer than a pause, which running turns must survive.
_FLAGS = f"""
    --cache-size {CACHE_BYTES} --max-memory {MAX_MEMORY} --max-background 16 --heartbeat 1 --probe-interval 1
    --first-token-timeout 5 --silence-timeout 20 --answer-timeout 5 --log-level warning --metrics-key {METRICS_KEY}
    """
_TEAM_LIMITS = f"""
    tenant.{CAPPED}.max_turns = {CAPPED_TURNS}
    tenant.{METERED}.tokens_per_minute = {METERED_TOKENS}
    """


type Store = RedisGroup | Postgres


@dataclass
class Cluster:
    replicas: list[Part]
    engines: list[Part]
    store: Store
    payments: Payments
    places: int
    """A replica's limit on turns in flight, and on those that are queued."""

    @property
    def survivor(self) -> Part:
        """The replica that is killed only early on, since a fresh process shows no leak."""
        return self.replicas[0]


def key_of(tenant: str) -> str:
    return f"key-of-{tenant}"


@contextmanager
def running(folder: Path, *, users: int, kind: str, persistence: bool) -> Iterator[Cluster]:
    # The greedy team may take seven eighths. The rest is enough for everyone else, even on one replica.
    places = 8 * (users + 16)
    with ExitStack() as stack:
        store = Postgres(stack, folder) if kind == "postgres" else RedisGroup(stack, folder, persistence=persistence)
        engines = [Part(f"engine {number}", stack.enter_context(_serve("engine", folder))) for number in (1, 2)]
        tool = stack.enter_context(_serve("mcp_server", folder, journal := folder / "payments"))
        payments = Payments(f"http://127.0.0.1:{tool.port}/mcp", stack.enter_context(journal.open()))
        (config := folder / "gateway.toml").write_text(_TEAM_LIMITS)
        flags = [*_FLAGS.split(), f"--config={config}", f"--store={store.url}", f"--mcp-allow={payments.url}"]
        flags += [f"--max-turns={places}", f"--max-queued={places}"]
        flags += [f"--upstream={engine.url}" for engine in engines]
        flags += [f"--api-key={tenant}:{key_of(tenant)}" for tenant in (*TENANTS, QUIET, GREEDY, CAPPED, METERED)]
        replicas = [Part(f"replica {number}", stack.enter_context(GatewayServer(folder, *flags))) for number in (1, 2)]
        yield Cluster(replicas, engines, store, payments, places)


def _serve(module: str, folder: Path, *arguments: object) -> Server:
    port, root = free_port(), Path(__file__).parent.parent
    return Server([sys.executable, "-m", f"soak.{module}", port, *arguments], port, folder, {"PYTHONPATH": str(root)})
