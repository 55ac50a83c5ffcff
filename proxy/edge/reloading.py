"""Follows the settings file."""

import asyncio
from contextlib import suppress
from pathlib import Path

from proxy.engines.network import check_ca_bundles
from proxy.observe import metrics
from proxy.observe.logs import log
from proxy.settings import LiveSettings, Settings, SettingsError

POLL_SECONDS = 0.5
_FIXED_AT_START = (
    "host",
    "port",
    "workers",
    "store",
    "max_memory",
    "cache_size",
    "max_background",
    "client_timeout",
    "log_level",
    "otlp_endpoint",
)


class SettingsWatcher:
    """Puts the settings file into force whenever it changes. A file that is wrong changes nothing."""

    def __init__(self, path: Path, settings: LiveSettings) -> None:
        self._path = path
        self._settings = settings
        self._seen = self._tried = self._contents()
        self._reload()  # A worker that replaces another is handed the settings of the day when the first one started.

    def _contents(self) -> bytes | None:
        with suppress(OSError):
            return self._path.read_bytes()
        return None

    async def poll(self) -> None:
        before, self._seen = self._seen, await asyncio.to_thread(self._contents)
        whole = self._seen == before and self._seen != b""  # Otherwise it may be half written.
        if whole and self._seen != self._tried:
            self._tried = self._seen
            self._reload()

    def _reload(self) -> None:
        try:
            settings = self._settings.current.reloaded()
            _check_change(self._settings.current, settings)
            self._settings.update(settings)
        except Exception as error:
            reason = error if isinstance(error, SettingsError) else type(error).__name__
            log.error("The settings file was not loaded, and the old settings stay: %s", reason)
            metrics.settings_ok.set(0)
        else:
            log.info("The settings file was loaded")
            metrics.settings_ok.set(1)


def _check_change(old: Settings, new: Settings) -> None:
    if old.tenants() and not any(tenant.keys for tenant in new.tenants().values()):
        raise SettingsError("it has no keys, which would open the gateway to anyone; restart if that is meant")
    if fixed := [name for name in _FIXED_AT_START if getattr(new, name) != getattr(old, name)]:
        raise SettingsError(f"{', '.join(fixed)} can be changed only by a restart")
    check_ca_bundles(new)
