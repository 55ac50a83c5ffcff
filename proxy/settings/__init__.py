"""The gateway's settings: their types, where they are read from, and those in force."""

from proxy.settings.engine import EngineKind, EngineSettings, MessageShape
from proxy.settings.gateway import DAY, MIB, LiveSettings, Settings, SettingsError, is_loopback, load_settings
from proxy.settings.tenant import TenantSettings

__all__ = [
    "DAY",
    "MIB",
    "EngineKind",
    "EngineSettings",
    "LiveSettings",
    "MessageShape",
    "Settings",
    "SettingsError",
    "TenantSettings",
    "is_loopback",
    "load_settings",
]
