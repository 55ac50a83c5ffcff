"""The gateway's settings: their types, where they are read from, and those in force."""

from proxy.settings.engine import EngineKind, EngineSettings, MessageShape
from proxy.settings.gateway import (
    DAY,
    FILE_ONLY,
    MIB,
    LiveSettings,
    Settings,
    SettingsError,
    is_loopback,
    load_settings,
)
from proxy.settings.model import ModelSettings, ReasoningDisplay
from proxy.settings.tenant import Budget, TenantSettings

__all__ = [
    "DAY",
    "FILE_ONLY",
    "MIB",
    "Budget",
    "EngineKind",
    "EngineSettings",
    "LiveSettings",
    "MessageShape",
    "ModelSettings",
    "ReasoningDisplay",
    "Settings",
    "SettingsError",
    "TenantSettings",
    "is_loopback",
    "load_settings",
]
