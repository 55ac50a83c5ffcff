"""The settings of one model or alias."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    model_validator,
)

from proxy.settings.values import merged

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra"]
ReasoningDisplay = Literal["summary", "content", "hidden"]
Modality = Literal["text", "image", "audio"]

_NO_DEFAULT = frozenset(
    """
    background cache_salt context_management conversation enable_response_messages generate include input logprobs
    messages metadata model n previous_response_id priority prompt prompt_cache_key response_format store stream
    stream_options text tool_choice tools top_logprobs
    """.split()  # noqa: SIM905
)
"""Fields that belong to one request, or that the gateway sets."""
_CHAT_NAMES = dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_output_tokens")


class _ReasoningDefaults(BaseModel):
    model_config = ConfigDict(extra="forbid")

    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class RequestDefaults(BaseModel):
    """The fields of the Responses API that can have a default. Any other is the engine's own, and goes to it."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)

    instructions: str | None = None
    reasoning: _ReasoningDefaults | None = None
    max_output_tokens: PositiveInt | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    parallel_tool_calls: bool | None = None
    max_tool_calls: NonNegativeInt | None = None
    truncation: Literal["auto", "disabled"] | None = None

    @model_validator(mode="after")
    def _refuse_mistakes(self) -> Self:
        """An engine would ignore a misspelt field in silence."""
        known = [*RequestDefaults.model_fields, "chat_template_kwargs"]
        for name in self.__pydantic_extra__:
            if name in _NO_DEFAULT:
                raise ValueError(f"{name} cannot have a default")
            meant = _CHAT_NAMES.get(name) or next(iter(get_close_matches(name, known, 1, 0.85)), name)
            if meant != name:
                raise ValueError(f"write {meant}, not {name}")
        return self


_DEFAULTS = TypeAdapter(RequestDefaults)


def _checked_defaults(defaults: dict[str, Any]) -> dict[str, Any]:
    return _DEFAULTS.validate_python(defaults).model_dump(exclude_none=True)


def _with_text(modalities: tuple[Modality, ...]) -> tuple[Modality, ...]:
    if "text" not in modalities:
        raise ValueError('every model takes "text"; list that too')
    return tuple(dict.fromkeys(modalities))


class ModelSettings(BaseModel):
    """One `[model.NAME]` of the settings file."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    alias_of: Annotated[str, Field(min_length=1)] | None = None
    defaults: Annotated[dict[str, Any], AfterValidator(_checked_defaults)] = {}
    context_length: PositiveInt | None = None
    show_reasoning: ReasoningDisplay = "summary"
    input_modalities: Annotated[tuple[Modality, ...], AfterValidator(_with_text)] | None = None

    @property
    def engine_defaults(self) -> dict[str, Any]:
        """The defaults that are no part of the Responses API."""
        return {name: value for name, value in self.defaults.items() if name not in RequestDefaults.model_fields}


NO_MODEL_SETTINGS = ModelSettings()


def combined(tables: Iterable[ModelSettings]) -> ModelSettings:
    """One table from several. For each setting, and each default, the first table that gives it counts."""
    values: dict[str, Any] = {}
    for table in tables:
        values = merged({name: getattr(table, name) for name in table.model_fields_set}, values)
    return NO_MODEL_SETTINGS.model_copy(update=values)
