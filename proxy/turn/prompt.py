"""Builds the chat requests of a turn. Nothing here does I/O, so `/inspect` can use it without sending anything."""

from collections.abc import Sequence

from msgspec.structs import replace

from proxy.engines.chat_request import ChatRequest, response_format, stream_fields
from proxy.translation import views
from proxy.translation.entries import Entry, Message
from proxy.translation.toolset import AllowedTools, Tool
from proxy.turn.copies import forgets_reasoning
from proxy.turn.plan import TurnPlan
from proxy.wire.codec import Json, encode


class PromptBuilder:
    """What the model is to be shown next. It starts as the plan has it, and changes as the turn goes on."""

    def __init__(self, plan: TurnPlan, *, stream: bool = False) -> None:
        self.plan = plan
        self.transcript = plan.input.transcript
        """It grows with the results of hosted tools, and shrinks when it is compacted or truncated."""
        self.style = plan.prompt.style
        self.is_compacted = False
        """Whether this turn has compacted the history."""
        self._stream = stream
        self._toolset = plan.tools.client
        self._hosted_calls = 0
        self._tokens_left = plan.options.max_output_tokens

    def add_hosted_functions(self, functions: list[Tool]) -> None:
        """Adds the functions of the turn's hosted tools to those of the client."""
        self._toolset = self._toolset.with_hosted(functions)
        if self._toolset.renames:
            self.style = replace(self.style, renames=self._toolset.renames)

    def extend(self, entries: Sequence[Entry], *, hosted_calls: int = 0) -> None:
        """Adds to the history. `hosted_calls` is how many calls that the gateway ran are among the entries."""
        self.transcript = self.transcript.extend(entries)
        self._hosted_calls += hosted_calls

    def rewrite(self, entries: Sequence[Entry]) -> None:
        """Replaces the history with a shorter one."""
        self.transcript = self.transcript.rewritten(entries)

    def spend(self, output_tokens: int) -> None:
        """Counts a generation against `max_output_tokens`."""
        if self._tokens_left is not None:
            self._tokens_left -= output_tokens

    @property
    def is_out_of_tokens(self) -> bool:
        return self._tokens_left is not None and self._tokens_left <= 0

    @property
    def hosted_calls_left(self) -> int:
        most = self.plan.options.max_tool_calls
        return (self.plan.settings.max_tool_calls if most is None else most) - self._hosted_calls

    def allowed_tools(self) -> AllowedTools:
        """What the model may call next: `tool_choice`, as the hosted calls so far have changed it."""
        allowed = self._toolset.allowed_tools(self.plan.options.tool_choice)
        if self._hosted_calls:
            allowed = allowed.after_a_call()
        if self.plan.tools.hosted and self.hosted_calls_left <= 0:
            allowed = allowed.without_hosted()
        return allowed

    def first_format(self, allowed: AllowedTools) -> tuple[Json | None, list[Entry]]:
        """The `response_format` of an answer's first generation, and the notes that end its prompt.

        Under a schema, engines stop parsing tool calls. So with tools the model first chooses freely, and is held to
        the format only once it has chosen to answer.
        """
        return (None, []) if allowed.tools else (response_format(self.plan.prompt.text_format), self.schema_notes())

    def schema_notes(self) -> list[Entry]:
        """Shows the model the response schema. An engine gives it only to the grammar, which reads no description."""
        form = self.plan.prompt.text_format
        if not (form and form.type == "json_schema"):
            return []
        note = f"Answer with JSON that matches this schema: {encode(form.json_schema).decode()}"
        return [Message("user", [form.description, note] if form.description else [note])]

    def first_request(self) -> ChatRequest:
        """The chat request with which an answer to the history as it stands begins."""
        allowed = self.allowed_tools()
        return self.request(allowed, *self.first_format(allowed))

    def request(self, allowed: AllowedTools, form: Json | None = None, suffix: Sequence[Entry] = ()) -> ChatRequest:
        """The chat request for the history as it stands. `suffix` ends this one prompt, and is not kept."""
        options = self.plan.options
        view = views.without_earlier_reasoning if forgets_reasoning(options) else views.in_style
        transcript = view(self.transcript, self.style)
        fields = self.plan.prompt.fields | stream_fields(stream=self._stream)
        if self._tokens_left is not None:
            fields["max_tokens"] = max(self._tokens_left, 1)
        if form:
            fields["response_format"] = form
        elif allowed.required:
            fields["tool_choice"] = "required"
        if allowed.tools and options.parallel_tool_calls is not None:
            fields["parallel_tool_calls"] = options.parallel_tool_calls
        return ChatRequest(transcript.extend(suffix).prompt(options.instructions), allowed, fields)
