"""Sets up one worker process: its limits, its app, and its drain on a signal."""

import asyncio
import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType

from proxy.edge.app import GatewayApp, create_app
from proxy.observe import logs, metrics
from proxy.observe.logs import log
from proxy.server.garbage import collect_when_needed
from proxy.server.protocols import BoundedApp
from proxy.settings import Settings

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def worker_app(settings: Settings) -> BoundedApp:
    """The ASGI app of a worker. uvicorn calls this in its event loop, after installing its signal handlers."""
    logs.configure(settings.log_level)
    with suppress(ImportError, ValueError, OSError):
        import resource

        # Each stream holds two sockets, and the usual soft limit is 1,024.
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536 if hard < 0 else min(hard, 65536), hard))
    _give_back_freed_memory()
    if metrics.SHARED_FOLDER in os.environ:
        metrics.forget_dead_workers(Path(os.environ[metrics.SHARED_FOLDER]))
    if parent := multiprocessing.parent_process():
        threading.Thread(target=_stop_with, args=(parent,), daemon=True).start()
    app = create_app(settings)
    _drain_on_signals(app)
    # What is loaded by now lives for good, and a turn makes few cycles, so the collector need seldom look.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    collect_when_needed(lambda: app.gateway.memory.limit.used + app.gateway.cache.size if app.gateway else 0)
    return BoundedApp(app, lambda: app.gateway.settings.current if app.gateway else settings)


def _give_back_freed_memory() -> None:
    """Tune glibc's allocator, which would otherwise keep enough freed memory to pass `max_memory`."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # By default each thread has a heap of its own, which keeps what was freed in it.
        mallopt(_M_ARENA_MAX, 1)
        # By default these two rise with the largest block freed, and large bodies then leave holes in the heap.
        mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 8 * 2**20)


def _stop_with(parent: BaseProcess) -> None:
    """A worker whose supervisor was killed would otherwise hold the port for ever."""
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _drain_on_signals(app: GatewayApp) -> None:
    """uvicorn would stop listening at once, and wait for ever. It hears the signal only once the drain is over."""
    loop, stop = asyncio.get_running_loop(), signal.getsignal(signal.SIGTERM)
    drains: list[asyncio.Task[None]] = []
    assert callable(stop)

    async def drain(number: int) -> None:
        if gateway := app.gateway:
            settings, again = gateway.settings.current, number == signal.SIGINT and len(drains) > 1
            log.info("Stopping now" if again else "Finishing the work in flight")
            await gateway.drain(
                settings.drain_delay if number == signal.SIGTERM else 0, 0 if again else settings.drain_timeout
            )
        stop(number, None)

    def on_signal(number: int, _: FrameType | None) -> None:
        loop.call_soon_threadsafe(lambda: drains.append(loop.create_task(drain(number))))

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Operators send it to reload, which happens by itself.
