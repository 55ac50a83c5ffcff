"""The settings of one tenant."""

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
)

from proxy.settings.values import Key, WebUrl

LONGEST_RETENTION = 36500 * 24 * 60 * 60


class TenantSettings(BaseModel):
    """One `[tenant.NAME]` of the settings file."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    keys: tuple[Key, ...] = Field(default=(), repr=False)
    admin_keys: tuple[Key, ...] = Field(default=(), repr=False)
    models: tuple[str, ...] | None = None
    max_turns: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    priority: int = 0
    weight: float = Field(default=1, gt=0, allow_inf_nan=False)
    sign_on_proxy: bool = False
    max_storage: PositiveInt | None = None
    retention: float | None = Field(default=None, ge=1, le=LONGEST_RETENTION)
    conversation_retention: float | None = Field(default=None, ge=1, le=LONGEST_RETENTION)
    mcp_allow: list[WebUrl] | None = None

    def overrides(self) -> dict[str, object]:
        """Those of the gateway's own settings that this tenant has another value for."""
        names = ("retention", "conversation_retention", "mcp_allow")
        return {name: value for name in names if (value := getattr(self, name)) is not None}
