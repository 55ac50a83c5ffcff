"""The settings of one tenant."""

from functools import cached_property

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
)

from proxy.settings.values import Key, WebUrl

LONGEST_RETENTION = 36500 * 24 * 60 * 60


class Budget(BaseModel):
    """What a team, or one of its users, may use. Days and months are those of the calendar, in UTC."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    tokens_per_day: PositiveInt | None = None
    tokens_per_month: PositiveInt | None = None

    @property
    def limits_days(self) -> bool:
        return bool(self.tokens_per_day or self.tokens_per_month)

    @property
    def limits_tokens(self) -> bool:
        return bool(self.tokens_per_minute or self.limits_days)

    @property
    def has_limits(self) -> bool:
        return bool(self.requests_per_minute or self.limits_tokens)


class TenantSettings(Budget):
    """One `[tenant.NAME]` of the settings file. Its own budget is for all its users together."""

    keys: tuple[Key, ...] = Field(default=(), repr=False)
    admin_keys: tuple[Key, ...] = Field(default=(), repr=False)
    models: tuple[str, ...] | None = None
    max_turns: PositiveInt | None = None
    each_user: Budget = Budget()
    user: dict[str, Budget] = {}
    """For some users, the limits that differ from `each_user`."""
    priority: int = 0
    weight: float = Field(default=1, gt=0, allow_inf_nan=False)
    sign_on_proxy: bool = False
    max_storage: PositiveInt | None = None
    retention: float | None = Field(default=None, ge=1, le=LONGEST_RETENTION)
    conversation_retention: float | None = Field(default=None, ge=1, le=LONGEST_RETENTION)
    mcp_allow: list[WebUrl] | None = None

    @cached_property
    def has_budgets(self) -> bool:
        """Whether the team or any of its users has one."""
        return any(budget.has_limits for budget in (self, self.each_user, *self.user.values()))

    @cached_property
    def has_token_limit(self) -> bool:
        return any(budget.limits_tokens for budget in (self, self.each_user, *self.user.values()))

    def budget_of(self, user: str) -> Budget:
        own = self.user.get(user)
        return self.each_user.model_copy(update=own.model_dump(exclude_unset=True)) if own else self.each_user

    def overrides(self) -> dict[str, object]:
        """Those of the gateway's own settings that this tenant has another value for."""
        names = ("retention", "conversation_retention", "mcp_allow")
        return {name: value for name in names if (value := getattr(self, name)) is not None}
