"""Redis servers and gateways as real processes, on loopback."""

import asyncio
import contextlib
import inspect
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import MappingProxyType

import httpx

from tests.support.redis_program import redis_program
from tests.support.subprocess_coverage import CoverageSaver


def wait_for(condition, seconds=30):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


async def until(condition, seconds=30):
    """`wait_for`, for a test on an event loop. `condition` may be a coroutine function."""
    deadline = time.monotonic() + seconds
    while not (value := await found if inspect.isawaitable(found := condition()) else found):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        await asyncio.sleep(0.02)
    return value


def logged_turns(server):
    """The log line of each turn that a gateway process has ended."""
    return [line for line in map(json.loads, server.log.split("\n")[:-1]) if line["message"] == "turn"]


def _own_ports():
    """Below those that the system hands out. Holding the UDP port of the same number claims a block for one process."""
    with contextlib.ExitStack() as claims:
        for first in range(20_000, 32_000, 100):
            with contextlib.suppress(OSError):
                claims.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", first))
                yield from range(first, first + 100)


_PORTS = _own_ports()


def free_port():
    """No other test and no outgoing connection takes it, before its server starts or while that is down."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is left")


class Server:
    """A process that listens on `port`. It can be killed and started again, and is killed when its block ends."""

    run_as = MappingProxyType({})
    """The user and the groups of the process, as `Popen` takes them."""

    def __init__(self, command, port, folder, env=None):
        self.command, self.port, self.folder = [str(word) for word in command], port, folder
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("RG_")} | (env or {})
        self.start()

    @property
    def log(self):
        return (self.folder / f"{self.port}.log").read_text()

    def start(self):
        with (self.folder / f"{self.port}.log").open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=self.env,
                start_new_session=True,
                **self.run_as,
            )
        try:
            wait_for(self._listens, 60)
        except BaseException:
            self.kill()
            raise

    def _listens(self):
        assert self.process.poll() is None, self.log
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class RedisServer(Server):
    """What it acknowledges survives a kill, unless `options` say otherwise."""

    def __init__(self, folder, *options, port=None):
        port = port or free_port()
        folder = folder / f"redis-{port}"
        folder.mkdir(parents=True, exist_ok=True)
        durable = ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
        self.url = f"redis://127.0.0.1:{port}"
        super().__init__([redis_program(), "--bind", "127.0.0.1", "--port", port, *durable, *options], port, folder)


class GatewayServer(Server):
    """Pass `--upstream` and `--store` among the flags. With `ready`, it has reached both once this returns.

    Warnings are errors in the process. Some cannot be raised, such as that of an unclosed socket, and others are
    caught, so the end of the block also fails if the log holds one.
    """

    def __init__(self, folder, *flags, port=None, env=None, ready=True):
        port = port or free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._coverage = CoverageSaver(folder / f"{port}.coverage")
        env = {"XDG_DATA_HOME": str(folder), "PYTHONWARNINGS": "error"} | self._coverage.env | (env or {})
        super().__init__([sys.executable, "-m", "proxy", "--port", port, *flags], port, folder, env)
        if ready:
            try:
                wait_for(self.is_ready)
            except BaseException:
                self.kill()
                raise

    def peak_memory(self):
        """The most bytes that the process has had resident."""
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) * 1024

    def is_ready(self):
        return httpx.get(f"{self.url}/ready", trust_env=False, verify=False, timeout=30).status_code == 200

    def __exit__(self, failure, *_):
        try:
            if self.process.poll() is None:
                self._coverage.save()
        finally:
            self.kill()
        warnings = [line for line in self.log.splitlines() if re.search(r"[a-z]Warning\b", line)]
        assert failure or not warnings, "\n".join([f"{self.port}.log in {self.folder} holds warnings:", *warnings])
