"""The body of a request for a response."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from msgspec import Raw, Struct
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    with_config,
)

from proxy.settings.model import Effort, ModelSettings
from proxy.settings.values import merged
from proxy.wire.codec import Json, parse_json, validate
from proxy.wire.errors import invalid
from proxy.wire.tools import ToolChoice


def _without_nulls(value: Any) -> Any:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
    BeforeValidator(_without_nulls),
]

ENGINE_FIELDS = frozenset(
    """
    chat_template_kwargs ebnf ec_transfer_params grammar ignore_eos include_reasoning include_stop_str_in_output
    kv_transfer_params logit_bias media_io_kwargs min_p min_tokens mm_processor_kwargs regex repeat_penalty
    repetition_penalty seed session_id skip_special_tokens spaces_between_special_tokens stop stop_token_ids
    structured_outputs thinking_token_budget top_k vllm_xargs watermarking
    """.split()  # noqa: SIM905
)
"""Not part of the Responses API. They go to the engine as they came, and the engine judges them."""

MAX_FIELDS = 1024
_REFUSED = {
    "prompt": ("saved_prompts_deprecated", "Saved prompts are not supported. Send the text as 'instructions'."),
    "moderation": ("unsupported_parameter", "This gateway has no moderation model, so it cannot honour 'moderation'."),
    "multi_agent": ("unsupported_parameter", "This gateway does not run agents, so it cannot honour 'multi_agent'."),
    "previous_input_messages": ("unsupported_parameter", "Send earlier messages as 'input' items."),
}


@dataclass(slots=True)
class ReasoningOptions:
    """A request's `reasoning`."""

    effort: Effort | None = None
    summary: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class TextFormat(BaseModel):
    """A request's `text.format`: plain text, any JSON, or JSON under a schema."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    json_schema: Json | None = Field(None, alias="schema")
    strict: bool | None = None


@dataclass(slots=True)
class TextOptions:
    """A request's `text`."""

    format: TextFormat | None = None
    verbosity: str | None = None


@dataclass(slots=True)
class ContextManagement:
    """One rule of a request's `context_management`."""

    type: Literal["compaction"]
    compact_threshold: PositiveInt | None = None


@with_config(ConfigDict(allow_inf_nan=False))
@dataclass(slots=True)
class Options:
    """Every field of a request but `input`, `tools` and those that only the engine reads."""

    model: Annotated[str, Field(max_length=1024)] = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: Annotated[
        str | None, Field(validation_alias=AliasChoices(AliasPath("conversation", "id"), "conversation"))
    ] = None
    store: bool = True
    stream: bool = False
    background: bool = False
    generate: bool = True
    prewarm: Annotated[bool | None, Field(validation_alias=AliasPath("prompt_cache_options", "prewarm"))] = None

    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool | None = None
    max_tool_calls: NonNegativeInt | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    max_output_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    top_logprobs: NonNegativeInt | None = None
    include: tuple[str, ...] = ()
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: tuple[ContextManagement, ...] = ()

    prompt_cache_key: str | None = None
    cache_salt: str | None = None
    priority: int | None = None
    service_tier: str | None = None
    enable_response_messages: bool = False

    metadata: Metadata | None = None
    safety_identifier: str | None = None
    user: str | None = None
    prompt_cache_retention: str | None = None

    @property
    def is_flex(self) -> bool:
        """Whether the turn yields to others when the engines are short of room."""
        return self.background or self.service_tier == "flex"

    @property
    def is_warm_up(self) -> bool:
        """Whether the request only sets up a history for later turns, and asks for no answer."""
        return not self.generate or bool(self.prewarm)


_OPTIONS = TypeAdapter(Options)


class ResponseRequest(Struct):
    """A request for a response.

    `input` and `tools` stay encoded. An agent sends them again each turn, and what has been seen is not parsed twice.
    """

    options: Options
    input: bytes
    tools: bytes
    engine_fields: Json
    given: Json = {}
    """The fields as the caller sent them, apart from `input` and `tools`. `options` cannot tell which were left out."""

    def with_defaults(self, model: ModelSettings) -> "ResponseRequest":
        """The request with the model's defaults for what the caller left out."""
        if not model.defaults:
            return self
        fields = merged(model.defaults, {name: self.given.get(name) for name in model.defaults})
        engine_fields = self.engine_fields | {name: fields.pop(name) for name in model.engine_defaults}
        parsed = validate(_OPTIONS, fields)
        options = replace(self.options, **{name: getattr(parsed, name) for name in fields})
        return ResponseRequest(options, self.input, self.tools, engine_fields, self.given)


def parse_request(members: dict[str, Raw]) -> ResponseRequest:
    """Validates the members of a request's body, all but `input` and `tools`."""
    if len(members) > MAX_FIELDS:
        raise invalid(None, f"The request has more than {MAX_FIELDS} fields.")
    given = {name: parse_json(member, name) for name, member in members.items() if name not in ("input", "tools")}
    given = {name: value for name, value in given.items() if value is not None}
    if refused := _REFUSED.keys() & given.keys():
        code, message = _REFUSED[min(refused)]
        raise invalid(min(refused), message, code)
    options = validate(_OPTIONS, given)
    if options.previous_response_id and options.conversation:
        message = "Give either 'previous_response_id' or 'conversation', not both."
        raise invalid("conversation", message, "mutually_exclusive_parameters")
    if options.background and not options.store:
        raise invalid("store", "A background response has to be stored: leave 'store' out, or set it to true.")
    engine_fields: dict[str, Any] = {name: value for name, value in given.items() if name in ENGINE_FIELDS}
    return ResponseRequest(options, _array(members.get("input")), _array(members.get("tools")), engine_fields, given)


def _array(member: Raw | None) -> bytes:
    text = b"null" if member is None else bytes(member)
    return b"[]" if text == b"null" else text
