"""Every setting, once. Each is a flag, an `RG_*` variable and a key of the TOML file, in that order of precedence."""

import ipaddress
import tomllib
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self, override

from platformdirs import user_data_path
from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

from proxy.memory_plan import LEAST_MEMORY, MemoryPlan, plan_memory
from proxy.settings.admin_keys import check_admin_keys
from proxy.settings.engine import EngineKind, EngineSettings, EngineUrl, MessageShape
from proxy.settings.model import NO_MODEL_SETTINGS, ModelSettings, combined
from proxy.settings.tenant import LONGEST_RETENTION, TenantSettings
from proxy.settings.values import MANY, PAIRS, Key, WebUrl, checked_key

DAY = 24 * 60 * 60
MIB = 1024 * 1024
DEFAULT_UPSTREAM = "http://127.0.0.1:8000"
FILE_ONLY = ("engine", "model", "tenant")
"""The settings that are tables of the file, and have no flag."""
POSTGRES_SCHEMES = ("postgresql", "postgres")
STORE_SCHEMES = (
    *(f"{redis}{kind}" for redis in ("redis", "rediss") for kind in ("", "+sentinel", "+cluster")),
    *POSTGRES_SCHEMES,
    "sqlite",
)


class SettingsError(Exception):
    """A setting that cannot work. Its text is one line that names the setting and says what is wrong."""


def _store_url(url: str) -> str:
    scheme, separator, rest = url.strip().partition("://")
    if not separator or scheme.lower() not in STORE_SCHEMES or (scheme.lower() == "sqlite" and not rest[1:]):
        raise ValueError(
            "give a URL such as redis://127.0.0.1:6379, postgresql://127.0.0.1/gateway or sqlite:///gateway.db"
        )
    return f"{scheme.lower()}://{rest}"


def _tenant_key(pair: str) -> str:
    tenant, _, key = pair.partition(":")
    if not tenant.strip() or not key.strip():
        raise ValueError("write it as TENANT:KEY, such as team-a:s3cret")
    return f"{tenant.strip()}:{checked_key(key)}"


def _origin(origin: str) -> str:
    if origin.strip() != "*" and "://" not in origin:
        raise ValueError("give the scheme too, such as https://chat.example.com")
    return origin.strip().rstrip("/").lower()


def _default_store() -> str:
    return f"sqlite:///{user_data_path('responses-gateway', appauthor=False) / 'store.db'}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Settings(BaseSettings):
    """The gateway's configuration. Each field's description is its `--help` text."""

    model_config = SettingsConfigDict(
        env_prefix="RG_", env_ignore_empty=True, extra="forbid", hide_input_in_errors=True, allow_inf_nan=False
    )

    config: Path | None = Field(None, description="a TOML file of settings, read again whenever it changes")
    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8088, ge=0, le=65535, description="the port to listen on")
    workers: PositiveInt = Field(1, description="server processes")

    upstream: Annotated[list[EngineUrl], NoDecode, MANY] = Field(
        [], description=f"an engine's URL; dns+http://NAME:PORT is every address of NAME (default: {DEFAULT_UPSTREAM})"
    )
    upstream_api_key: Key | None = Field(None, repr=False, description="sent to engines in place of the caller's key")
    engine_kind: EngineKind | None = Field(None, description="what the engines are, when probes cannot tell")
    kv_cache_tokens: PositiveInt | None = Field(
        None, description="tokens in each engine's cache (default: as it tells)"
    )
    alias: Annotated[dict[str, str], NoDecode, PAIRS] = Field(
        {}, description="PATTERN=MODEL: serve the model names that match PATTERN with MODEL"
    )
    message_shape: Annotated[dict[str, MessageShape], NoDecode, PAIRS] = Field(
        {}, description="PATTERN=portable|mistral|single-call|kimi: the message shape for the models that match"
    )
    engine: list[EngineSettings] = []
    model: dict[str, ModelSettings] = {}

    store: Annotated[str, AfterValidator(_store_url)] = Field(
        default_factory=_default_store,
        repr=False,
        description="a Redis, PostgreSQL or SQLite URL (default: SQLite, per user)",
    )
    retention: float = Field(30 * DAY, ge=1, le=LONGEST_RETENTION, description="seconds that a response is kept")
    conversation_retention: float | None = Field(
        None,
        ge=1,
        le=LONGEST_RETENTION,
        description="seconds that an idle conversation is kept (default: until deleted)",
    )
    event_retention: float = Field(DAY, ge=1, description="seconds that a background turn's events are kept")
    secret: Annotated[list[Annotated[str, Field(min_length=16)]], NoDecode, MANY] = Field(
        [], repr=False, description="seals encrypted_content; the first seals, all open (default: one in the store)"
    )

    api_key: Annotated[list[Annotated[str, AfterValidator(_tenant_key)]], NoDecode, MANY] = Field(
        [], repr=False, description="TENANT:KEY that callers must present"
    )
    tenant: dict[str, TenantSettings] = {}
    tenant_header: str | None = Field(None, description="the header in which a sign-on proxy names the user")
    allow_origin: Annotated[list[Annotated[str, AfterValidator(_origin)]], NoDecode, MANY] = Field(
        [], description="a web origin whose pages may call the gateway, or *"
    )
    admin_key: Key | None = Field(None, repr=False, description="the bearer key that opens /admin for every tenant")
    metrics_key: Key | None = Field(None, repr=False, description="the bearer key that opens /metrics")

    mcp_allow: Annotated[list[WebUrl], NoDecode, MANY] = Field(
        [], description="the URL of an MCP server that requests may name, or of a path that holds several"
    )
    mcp_timeout: PositiveFloat = Field(60, description="seconds for one MCP call")
    mcp_max_output: PositiveInt = Field(MIB, description="bytes in one MCP result")
    max_tool_calls: PositiveInt = Field(32, description="tools that the gateway runs in a turn that sets no bound")

    heartbeat: PositiveFloat = Field(15, description="longest silence on a stream, in seconds")
    max_wait: NonNegativeFloat = Field(540, description="seconds that a turn may wait for room on an engine, or 0")
    connect_timeout: PositiveFloat = Field(5, description="seconds to connect to an engine")
    first_token_timeout: PositiveFloat = Field(600, description="seconds for an engine to start a streamed answer")
    silence_timeout: PositiveFloat = Field(120, description="seconds that an engine may pause within an answer")
    answer_timeout: PositiveFloat = Field(1800, description="seconds for an engine to give an unstreamed answer")
    retries: NonNegativeInt = Field(2, description="other engines that one request may try")
    probe_interval: PositiveFloat = Field(5, description="seconds between probes of a healthy engine")
    client_timeout: PositiveFloat = Field(30, description="seconds that a client may stall while sending or reading")
    drain_delay: NonNegativeFloat = Field(1, description="seconds after SIGTERM in which new work is still taken")
    drain_timeout: NonNegativeFloat = Field(25, description="seconds after that for running work to finish")

    max_body: PositiveInt = Field(64 * MIB, description="bytes in a request, after decompression")
    max_items: PositiveInt = Field(20_000, description="items in one request's input")
    max_history: PositiveInt = Field(128 * MIB, description="bytes in a chain or conversation")
    max_turns: PositiveInt = Field(4096, description="turns in flight in one worker")
    max_tenant_turns: PositiveInt = Field(2048, description="turns in flight for one tenant in one worker")
    max_background: PositiveInt = Field(64, description="background turns running in one worker")
    max_queued: NonNegativeInt = Field(1024, description="background turns waiting in one worker")
    max_memory: int | None = Field(
        None, ge=LEAST_MEMORY, description="bytes that one worker may use (default: 1,000 MiB, or less in a container)"
    )
    cache_size: PositiveInt | None = Field(
        None, description="bytes of that for translated history and other copies (default: about a sixth)"
    )

    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="the least level to log")
    otlp_endpoint: WebUrl | None = Field(None, description="an OTLP/HTTP collector for traces; needs the tracing extra")

    _given: dict[str, Any] = PrivateAttr()

    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        self._given = given

    def reloaded(self) -> "Settings":
        """New settings from the same flags and variables, and from the file as it is now."""
        return load_settings(self._given)

    @classmethod
    @override
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[Any, ...]:
        def from_file() -> dict[str, Any]:
            path = init_settings().get("config") or env_settings().get("config")
            return _read_toml(Path(path)) if path else {}

        return init_settings, env_settings, from_file

    @model_validator(mode="after")
    def _refuse_unsafe_combinations(self) -> Self:
        if len({engine.url for engine in self.engine}) < len(self.engine):
            raise ValueError("two [[engine]] tables have the same url")
        for name, model in self.alias.items():
            if name in self.model and self.model[name].alias_of not in (None, model):
                raise ValueError(f"model.{name}: --alias gives that name another model; keep one of the two")
        owners: dict[str, str] = {}
        for name, tenant in self.tenants().items():
            if any(owners.setdefault(key, name) != name for key in tenant.keys):
                raise ValueError(f"tenant {name} shares a key with another tenant; give each its own")
            if tenant.sign_on_proxy and not self.tenant_header:
                raise ValueError(f"tenant {name} is a sign-on proxy; name its header with --tenant-header")
        check_admin_keys(self.admin_key, self.metrics_key, self.tenants())
        self.memory_plan()
        if self.tenant and not owners:
            raise ValueError("no tenant has a key; give one `keys`, or add --api-key TENANT:KEY")
        if not owners and not is_loopback(self.host) and any(engine.api_key for engine in self.engines()):
            raise ValueError(
                f"anyone who reaches {self.host} could use the engine's key; add --api-key TENANT:KEY, "
                "or listen on 127.0.0.1"
            )
        return self

    def memory_plan(self) -> MemoryPlan:
        return plan_memory(self.max_memory, self.cache_size, self.workers)

    def engines(self) -> list[EngineSettings]:
        """The engines of `upstream` and of the file, with the shared key and kind filled in."""
        urls = self.upstream or ([] if self.engine else [DEFAULT_UPSTREAM])
        by_url = {url: EngineSettings(url=url) for url in urls} | {engine.url: engine for engine in self.engine}
        return [
            engine.model_copy(
                update={
                    "api_key": engine.api_key or self.upstream_api_key,
                    "kind": engine.kind or self.engine_kind,
                    "kv_cache_tokens": engine.kv_cache_tokens or self.kv_cache_tokens,
                }
            )
            for engine in by_url.values()
        ]

    def aliases(self) -> dict[str, str]:
        """The model that each name or pattern stands for, by `alias` and then by the file's tables."""
        if not self.model:
            return self.alias
        return self.alias | {name: table.alias_of for name, table in self.model.items() if table.alias_of}

    def for_model(self, name: str, model: str) -> ModelSettings:
        """The settings for a request that names `name` and is served by `model`.

        The tables for the name come before those for the model, and of each, the exact one comes before patterns.
        """
        if not self.model:
            return NO_MODEL_SETTINGS
        bare = model.removesuffix(":latest")
        spellings = (bare, f"{bare}:latest")  # To Ollama they are one model.
        ranked = []
        for pattern, table in self.model.items():
            if table.alias_of:  # It has a say only where it is the alias in use.
                is_exact = pattern == name
                if table.alias_of == model and (is_exact or (name != model and fnmatchcase(name, pattern))):
                    ranked.append((0 if is_exact else 1, table))
            elif pattern in (name, *spellings):
                ranked.append((2 if pattern in spellings else 0, table))
            elif fnmatchcase(model, pattern):
                ranked.append((3, table))
            elif fnmatchcase(name, pattern):
                ranked.append((1, table))
        return combined(table for _, table in sorted(ranked, key=lambda entry: entry[0]))

    def for_tenant(self, name: str) -> "Settings":
        """The settings as they hold for one tenant, which may have its own retention and MCP servers."""
        return self._by_tenant.get(name, self)

    def variants(self) -> list["Settings"]:
        """All that `for_tenant` can return."""
        return [self, *self._by_tenant.values()]

    @cached_property
    def _by_tenant(self) -> dict[str, "Settings"]:
        overrides = {name: tenant.overrides() for name, tenant in self.tenant.items()}
        return {name: self.model_copy(update=values) for name, values in overrides.items() if values}

    def tenants(self) -> dict[str, TenantSettings]:
        """The tenants of the file, with the keys of `api_key` added."""
        tenants = dict(self.tenant)
        for pair in self.api_key:
            name, _, key = pair.partition(":")
            tenant = tenants.get(name, TenantSettings())
            tenants[name] = tenant.model_copy(update={"keys": (*tenant.keys, key)})
        return tenants


class LiveSettings:
    """The settings in force, which change when the settings file does.

    Whatever outlives a request holds this object and reads `current`. What is derived from the settings is rebuilt by
    a listener.
    """

    def __init__(self, settings: Settings) -> None:
        self.current = settings
        self._listeners: list[Callable[[Settings], None]] = []

    def subscribe(self, listener: Callable[[Settings], None]) -> None:
        """Calls `listener` with the settings now, and again after each change."""
        listener(self.current)
        self._listeners.append(listener)

    def update(self, settings: Settings) -> None:
        self.current = settings
        for listener in self._listeners:
            listener(settings)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"--config: cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise SettingsError(f"--config: {path} is not UTF-8 TOML: {error}") from None
    for engine in table["engine"] if isinstance(table.get("engine"), list) else ():
        if isinstance(engine, dict) and isinstance(engine.get("ca_bundle"), str):
            engine["ca_bundle"] = path.parent / engine["ca_bundle"]
    return {name.replace("-", "_"): value for name, value in table.items()}


def _setting_at(location: tuple[int | str, ...]) -> str:
    if not location:
        return ""
    if location[0] in FILE_ONLY:
        return ".".join(map(str, location)) + ": "
    return f"--{str(location[0]).replace('_', '-')}: "


def load_settings(given: dict[str, Any]) -> Settings:
    """Settings from `given`, the environment and the file. An error never quotes a value, which may be a key."""
    try:
        return Settings(**given)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        reason = "no such setting" if error["type"] == "extra_forbidden" else error["msg"]
        raise SettingsError(_setting_at(error["loc"]) + reason.removeprefix("Value error, ")) from None
    except ValueError as error:
        raise SettingsError(str(error)) from None
