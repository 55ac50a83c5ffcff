"""A Chat Completions request, before it is fitted to one engine."""

from msgspec import Struct

from proxy.translation.toolset import AllowedTools
from proxy.translation.transcript import Prompt
from proxy.wire.codec import Json, encode
from proxy.wire.request import ResponseRequest, TextFormat

SHAPING_FIELDS = ("model", "chat_template_kwargs", "reasoning_effort")
"""The fields that change how an engine renders a prompt."""
_SAME_NAME = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "priority")


class ChatRequest(Struct):
    """A Chat Completions request. Its messages and tools are already encoded, and are sent without a copy."""

    prompt: Prompt
    allowed_tools: AllowedTools
    fields: Json
    """Everything but `messages` and `tools`."""
    tools: list[Json] | None = None
    """Declarations to send in place of those of `allowed_tools`, once an engine has needed simpler ones."""

    @property
    def declarations(self) -> list[Json]:
        return self.tools or self.allowed_tools.declarations

    @property
    def output_limit(self) -> int | None:
        limit: int | None = self.fields.get("max_tokens") or self.fields.get("max_completion_tokens")
        return limit

    def with_fields(self, **fields: object) -> "ChatRequest":
        """A copy with these fields set. A None removes its field."""
        merged = {name: value for name, value in (self.fields | fields).items() if value is not None}
        return ChatRequest(self.prompt, self.allowed_tools, merged, self.tools)

    def encoded(self) -> list[bytes]:
        """The body, in pieces."""
        fields = self.fields
        if "stream_options" in fields and not fields["stream"]:  # A quirk turned streaming off. vLLM refuses the pair.
            fields = self.with_fields(stream_options=None).fields
        tools = (
            (b',"tools":', encode(self.tools) if self.tools else self.allowed_tools.encoded)
            if self.allowed_tools.tools
            else ()
        )
        messages = [b","] * (2 * len(self.prompt.encoded) - 1)
        messages[::2] = self.prompt.encoded
        return [encode(fields)[:-1], *tools, b',"messages":[', *messages, b"]}"]


def stream_fields(*, stream: bool) -> Json:
    """The chat fields that ask for a stream with its token counts, or for none."""
    return {"stream": True, "stream_options": {"include_usage": True}} if stream else {"stream": False}


def sampling_fields(request: ResponseRequest) -> Json:
    """The chat fields for what the caller set. Nothing else is added: an engine's defaults suit its model best."""
    options = request.options
    fields = request.engine_fields | {
        name: value for name in _SAME_NAME if (value := getattr(options, name)) is not None
    }
    if options.top_logprobs or "message.output_text.logprobs" in options.include:
        fields |= {"logprobs": True, "top_logprobs": options.top_logprobs or 0}
    if options.cache_salt:
        fields["cache_salt"] = options.cache_salt
    return fields


def response_format(form: TextFormat | None) -> Json | None:
    """The chat `response_format` for a request's `text.format`."""
    if form is None or form.type == "text":
        return None
    if form.type == "json_object":
        return {"type": "json_object"}
    schema = {
        "name": form.name or "response",
        "description": form.description,
        "schema": form.json_schema,
        "strict": form.strict,
    }
    return {"type": "json_schema", "json_schema": {name: value for name, value in schema.items() if value is not None}}
