"""A Redis primary, two replicas and three Sentinels, and the faults that they can suffer."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import cycle
from pathlib import Path
from typing import Any

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from soak.ledger import require
from soak.part import Part
from tests.support.processes import Server, free_port, redis_program

_DOWN_AFTER_MS = 2000
_HEAL_SECONDS = 90
# Redis writes its log before it replies, and no fault here takes the page cache, so nothing has to be synced.
_NODE = """
    save ""
    appendfsync no
    repl-diskless-sync-delay 0
    """


class RedisGroup:
    """Each fault returns once the group is whole again, so that it suffers one at a time."""

    name = "Redis"

    def __init__(self, stack: ExitStack, folder: Path, *, persistence: bool) -> None:
        self.well = True
        self._stack, self._folder, self._persistence = stack, folder, persistence
        node = f"{_NODE}appendonly {'yes' if persistence else 'no'}\n"
        self._primary = self._start(node)
        address = f"127.0.0.1 {self._primary.server.port}"
        self._nodes = [self._primary, *(self._start(f"{node}replicaof {address}") for _ in range(2))]
        self._in_turn = cycle(self._nodes)
        self._wait(lambda: _online(self._primary) == 2)  # Or Sentinel would find them only at its next look, in 10 s.
        watch = f"""
            sentinel monitor main {address} 2
            sentinel down-after-milliseconds main {_DOWN_AFTER_MS}
            sentinel failover-timeout main 5000
            """
        self._sentinels = [self._start(watch, "--sentinel") for _ in range(3)]
        self._wait(self._is_whole)
        self.ports = [part.server.port for part in (*self._nodes, *self._sentinels)]
        self.url = f"redis+sentinel://{','.join(f'127.0.0.1:{each.server.port}' for each in self._sentinels)}/main/0"
        self.faults = {
            "Redis failover": lambda _: self.fail_over(),
            "Redis primary stall": self.stall_primary,
            "Redis primary kill": self.kill_primary,
            "Redis primary hang": self.hang_primary,
            "Redis replica kill": self.kill_replica,
            "Redis replica stall": self.stall_replica,
        }

    def _start(self, settings: str, *flags: str) -> Part:
        """From a file, since that is where a server notes its role for its next start."""
        port = free_port()
        (folder := self._folder / f"redis-{port}").mkdir()
        (config := folder / "redis.conf").write_text(f"bind 127.0.0.1\nport {port}\n{settings}\n")
        return Part(f"Redis {port}", self._stack.enter_context(Server([redis_program(), config, *flags], port, folder)))

    async def fail_over(self) -> None:
        """A planned failover, with no pause of the clients."""
        await asyncio.to_thread(self._fail_over)
        await self._heal()

    def _fail_over(self) -> None:
        old = self._primary

        def has_moved() -> bool:
            if not self._is_whole():
                return False
            if self._primary is old:  # Asked at each look: Sentinel refuses while one is under way, and may abort one.
                _ask(self._sentinels[0], "SENTINEL", "FAILOVER", "main")
            return self._primary is not old

        self._wait(has_moved)

    async def kill_primary(self, seconds: float) -> None:
        # One that has forgotten must be back before a failover, for its replicas to forget too.
        await self._primary.kill(seconds if self._persistence else 0)
        await self._heal()

    async def hang_primary(self, seconds: float) -> None:
        """A stall in which the Sentinels replace it. When it wakes, it takes itself for the primary."""
        await self._primary.stall(seconds)
        await self._heal()

    async def stall_primary(self, seconds: float) -> None:
        """A stall that the Sentinels wait out, so the writes that it was sent land late."""
        await asyncio.to_thread(self._set_patience, 60_000)
        await self._primary.stall(seconds)
        await self._heal()
        await asyncio.to_thread(self._set_patience, _DOWN_AFTER_MS)

    async def kill_replica(self, seconds: float) -> None:
        await self._next_replica().kill(seconds)
        await self._heal()

    async def stall_replica(self, seconds: float) -> None:
        await self._next_replica().stall(seconds)
        await self._heal()

    def _next_replica(self) -> Part:
        return next(node for node in self._in_turn if node is not self._primary)

    def _set_patience(self, milliseconds: int) -> None:
        for sentinel in self._sentinels:
            _ask(sentinel, "SENTINEL", "SET", "main", "down-after-milliseconds", milliseconds)

    async def _heal(self) -> None:
        await asyncio.sleep(1)  # A Sentinel looks once a second, so it may not have seen the fault yet.
        await asyncio.to_thread(self._wait, self._is_whole)

    def _is_whole(self) -> bool:
        """Whether the Sentinels agree on a primary, and both replicas follow it."""
        views = [_ask(sentinel, "INFO", "sentinel")["master0"] for sentinel in self._sentinels]
        if any(view != views[0] | {"status": "ok", "slaves": 2, "sentinels": 3} for view in views):
            return False
        self._primary = next(node for node in self._nodes if views[0]["address"].endswith(f":{node.server.port}"))
        return _online(self._primary) == 2

    def _wait(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _HEAL_SECONDS
        while True:
            with suppress(RedisError):
                if condition():
                    return
            require(time.monotonic() < deadline, "Redis heals (a fault of the soak, not of the gateway)", self._folder)
            time.sleep(0.2)


def _ask(part: Part, *command: object) -> Any:
    with Redis("127.0.0.1", part.server.port, decode_responses=True, protocol=2, retry=Retry(NoBackoff(), 0)) as client:
        return client.execute_command(*command)


def _online(primary: Part) -> int:
    """How many replicas are in step with it."""
    rows = _ask(primary, "INFO", "replication").values()
    return sum(isinstance(row, dict) and row.get("state") == "online" for row in rows)
