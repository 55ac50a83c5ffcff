"""A PostgreSQL server as a real process, on loopback.

Run as a program, it starts one, and runs its arguments as a command with RG_STORE set to it.
"""

import asyncio
import atexit
import contextlib
import functools
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import asyncpg

from tests.support.postgres_program import postgres_programs
from tests.support.processes import Server, free_port, wait_for

PASSWORD = "password-of-the-store"
VOLATILE = ("fsync=off", "full_page_writes=off")
# PostgreSQL refuses to run as root.
_AS_OWNER = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
_NUMBERS = itertools.count()


def sql(url, query, *arguments):
    """The rows of a query. It runs on a thread of its own, so it can be called with or without an event loop."""

    async def fetch():
        connection = await asyncpg.connect(url, timeout=30)
        try:
            return [tuple(row) for row in await connection.fetch(query, *arguments)]
        finally:
            await connection.close()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, fetch()).result()


def hand_over(*paths):
    """Gives files to the user that the server runs as."""
    for path in paths if _AS_OWNER else ():
        os.chown(path, _AS_OWNER["user"], _AS_OWNER["group"])


def _own_folder():
    """The server's user cannot enter pytest's folders."""
    folder = Path(tempfile.mkdtemp(prefix="postgres-"))
    hand_over(folder)
    return folder


@functools.cache
def _programs():
    programs = postgres_programs()
    if subprocess.run(["test", "-x", programs / "postgres"], cwd="/", **_AS_OWNER).returncode:  # As under /root.
        atexit.register(shutil.rmtree, folder := _own_folder())
        programs = shutil.copytree(programs.parent, folder / "programs", symlinks=True) / programs.name
    return programs


def run(program, *arguments):
    """Runs one of PostgreSQL's programs as the server's user."""
    done = subprocess.run([_programs() / program, *arguments], cwd="/", capture_output=True, text=True, **_AS_OWNER)
    assert done.returncode == 0, done.stderr


class PostgresServer(Server):
    """What it acknowledges survives a kill. With `standby_of`, it starts as a copy of that server and follows it."""

    run_as = _AS_OWNER

    def __init__(self, *settings, standby_of=None):
        folder, port = _own_folder(), free_port()
        self.data = folder / "data"
        self.url = f"postgresql://gateway:{PASSWORD}@127.0.0.1:{port}/postgres"
        if standby_of:
            run("pg_basebackup", "-d", standby_of.url, "-D", self.data, "-R", "--checkpoint=fast", "--no-sync")
        else:
            (folder / "password").write_text(PASSWORD)
            hand_over(folder / "password")
            login = ("-U", "gateway", "--pwfile", folder / "password", "--auth=scram-sha-256")
            run("initdb", "-D", self.data, *login, "--no-sync", "--encoding=UTF8", "--locale=C")
        # With `mmap`, a kill leaves nothing behind in /dev/shm.
        local = ("listen_addresses=127.0.0.1", "unix_socket_directories=", "dynamic_shared_memory_type=mmap")
        options = [f"--{setting}" for setting in (*local, f"port={port}", *settings)]
        super().__init__([_programs() / "postgres", "-D", self.data, *options], port, folder)

    def _listens(self):
        assert self.process.poll() is None, self.log
        status = ""
        with contextlib.suppress(OSError):
            status = (self.data / "postmaster.pid").read_text()
        return status.split()[:1] == [str(self.process.pid)] and status.split()[-1] in ("ready", "standby")

    def new_database(self, options=""):
        """The URL of an empty database."""
        name = f"store{next(_NUMBERS)}"
        sql(self.url, f"CREATE DATABASE {name} {options}")
        return f"{self.url.rpartition('/')[0]}/{name}"

    def drop_database(self, url):
        sql(self.url, f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def send_signal(self, number):
        """Signals all of the server's processes, and returns their ids. Each is a process group of its own."""
        self.process.send_signal(signal.SIGSTOP)  # So that it starts no more.
        children = [pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if self._is_child(pid)]
        for pid in (*children, self.process.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        return children

    def _is_child(self, pid):
        return _status(pid)[1:2] == [str(self.process.pid)]

    @contextlib.contextmanager
    def stalled(self):
        self.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.send_signal(signal.SIGCONT)

    def kill(self):
        if self.process.poll() is None:
            children = self.send_signal(signal.SIGKILL)
            self.process.wait()
            wait_for(lambda: all(_status(pid)[:1] in ([], ["Z"]) for pid in children))

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.send_signal(signal.SIGCONT)
            self.process.send_signal(signal.SIGQUIT)  # Unlike a kill, this frees its System V shared memory.
            self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def _status(pid):
    """A process's state, its parent's id and more, or nothing if it has gone."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return []


if __name__ == "__main__":
    with PostgresServer() as server:
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | {"RG_STORE": server.url}))
