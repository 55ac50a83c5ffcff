"""Runs the gateway under uvicorn, in one process or several."""

import errno
import os
import signal
import socket
import sqlite3
import sys
import tempfile
from contextlib import closing
from functools import partial

import uvicorn
from uvicorn.supervisors import Multiprocess

from proxy.engines.network import check_ca_bundles
from proxy.observe import logs, metrics
from proxy.observe.logs import log
from proxy.observe.tracing import open_tracer
from proxy.server.protocols import BoundedHttp, BoundedWebSocket
from proxy.server.worker import worker_app
from proxy.settings import Settings, SettingsError, is_loopback
from proxy.store.sqlite_backend import database_path, open_database
from proxy.store.sqlite_room import is_out_of_room
from proxy.store.store import describe, open_backend

_KEEP_ALIVE = 75  # Longer than the idle timeout of the usual load balancers, so that they are the ones to close.
_BACKLOG = 4096


def serve(settings: Settings) -> None:
    logs.configure(settings.log_level)
    _try_settings(settings)
    listener = _listen(settings.host, settings.port)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    log.info("Listening on http://%s:%d/v1", host, listener.getsockname()[1])
    log.info("Storing in %s", describe(settings.store))
    if not is_loopback(settings.host) and not settings.tenants():
        log.warning("No --api-key is set: anyone who reaches this port, and whom the engine accepts, is served")
    config = uvicorn.Config(
        partial(worker_app, settings),
        factory=True,
        workers=settings.workers,
        http=BoundedHttp,
        ws=BoundedWebSocket,
        ws_max_size=sys.maxsize,  # BoundedWebSocket holds the bound, since `max_body` can change.
        ws_per_message_deflate=False,
        ws_ping_timeout=None,
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE,
        timeout_graceful_shutdown=1,
        timeout_worker_healthcheck=30,
    )
    if settings.workers == 1:
        # uvicorn raises the signal again when it has stopped, and a clean stop would then look like a crash.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        uvicorn.Server(config).run([listener])
        return
    with listener, tempfile.TemporaryDirectory(prefix="responses-gateway-") as folder:
        os.environ[metrics.SHARED_FOLDER] = folder
        Multiprocess(config, [listener]).run()


def _try_settings(settings: Settings) -> None:
    """What would fail on the first request fails now, in one line."""
    if settings.store.startswith("sqlite:"):
        path = database_path(settings.store)
        try:
            with closing(open_database(path)) as database:
                database.executescript("BEGIN IMMEDIATE; DELETE FROM leases WHERE 0; COMMIT;")
        except (OSError, sqlite3.Error) as error:
            if not is_out_of_room(error):  # A full disk is no fault of the settings, and the store heals by itself.
                reason = error.strerror if isinstance(error, OSError) else error
                raise SettingsError(f"cannot store in {path} ({reason}); choose another place with --store") from None
    else:
        open_backend(settings.store)
    check_ca_bundles(settings)
    if tracer := open_tracer(settings):
        tracer.close()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SettingsError(
                f"port {port} is already in use; stop what holds it, or choose another with --port"
            ) from None
        raise SettingsError(f"cannot listen on {host}:{port} ({error.strerror}); check --host and --port") from None
