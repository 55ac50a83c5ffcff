"""The settings of one tenant."""

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
)

from proxy.settings.values import Key


class TenantSettings(BaseModel):
    """One `[tenant.NAME]` of the settings file."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    keys: tuple[Key, ...] = Field(default=(), repr=False)
    models: tuple[str, ...] | None = None
    max_turns: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    priority: int = 0
    weight: float = Field(default=1, gt=0, allow_inf_nan=False)
    sign_on_proxy: bool = False
