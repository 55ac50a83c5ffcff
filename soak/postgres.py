"""A PostgreSQL server, and the faults that it can suffer."""

import asyncio
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

from tests.support.postgres import PostgresServer, sql

_CUT_CONNECTIONS = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'responses-gateway'"


class Postgres:
    """Each fault returns once the server takes connections again."""

    name = "PostgreSQL"

    def __init__(self, stack: ExitStack, folder: Path) -> None:
        self.well = True
        # It writes its log before it replies, and no fault here takes the page cache, so nothing has to be synced.
        self._server = server = stack.enter_context(PostgresServer("fsync=off"))
        stack.callback(shutil.copy, server.folder / f"{server.port}.log", folder / "postgres.log")
        self.url, self.ports = server.url, [server.port]
        self.faults = {
            "PostgreSQL connection loss": self.cut_connections,
            "PostgreSQL stall": self.stall,
            "PostgreSQL kill": self.kill,
            "PostgreSQL restart": self.restart,
        }

    async def cut_connections(self, _: float) -> None:
        """Several times over, so that some are cut in the middle of a write."""
        for _ in range(10):
            await asyncio.to_thread(sql, self.url, _CUT_CONNECTIONS)
            await asyncio.sleep(0.2)

    async def stall(self, seconds: float) -> None:
        with self._server.stalled():
            await asyncio.sleep(seconds)

    async def kill(self, seconds: float) -> None:
        await asyncio.to_thread(self._server.kill)
        await asyncio.sleep(seconds)
        await asyncio.to_thread(self._server.start)

    async def restart(self, seconds: float) -> None:
        """A planned one, as for an upgrade."""
        self._server.process.send_signal(signal.SIGINT)
        await asyncio.to_thread(self._server.process.wait)
        await asyncio.sleep(seconds)
        await asyncio.to_thread(self._server.start)
