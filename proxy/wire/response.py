"""The Response object, and its usage."""

import time

from msgspec import Raw, Struct

from proxy.wire.chat import ChatUsage, TokenDetails
from proxy.wire.codec import Json, encode
from proxy.wire.errors import ApiError, Cancelled
from proxy.wire.request import ReasoningOptions, ResponseRequest, TextOptions
from proxy.wire.tools import echoed_choice

_CODES = {429: "rate_limit_exceeded"}
_NO_DETAILS = TokenDetails()
_NO_REASONING = ReasoningOptions()


def estimated_tokens(characters: int) -> int:
    return characters // 4


def token_count(reported: int | None) -> int:
    """A count that an engine reported, or 0 if it is missing or absurd."""
    return reported if reported and 0 < reported < 2**31 else 0


class Usage(Struct):
    """The tokens of a turn, summed over its generations."""

    input: int = 0
    output: int = 0
    cached: int = 0
    reasoning: int = 0
    cache_writes: int = 0

    def add(self, usage: ChatUsage) -> None:
        reasoning = (usage.completion_tokens_details or _NO_DETAILS).reasoning_tokens or usage.reasoning_tokens
        self.input += token_count(usage.prompt_tokens)
        self.output += token_count(usage.completion_tokens)
        details = usage.prompt_tokens_details or _NO_DETAILS
        self.cached += token_count(details.cached_tokens)
        self.cache_writes += token_count(details.cache_write_tokens)
        self.reasoning += token_count(reasoning)

    def fields(self) -> Json:
        return {
            "input_tokens": self.input,
            "input_tokens_details": {"cached_tokens": self.cached, "cache_write_tokens": self.cache_writes},
            "output_tokens": self.output,
            "output_tokens_details": {"reasoning_tokens": self.reasoning},
            "total_tokens": self.input + self.output,
        }


def new_response(response_id: str, request: ResponseRequest, model: str, tools: Raw, now: float = 0) -> Json:
    """The Response to a request, before it has any output.

    The fields that may be large are encoded here, once for all the events that repeat them.
    """
    options = request.options
    reasoning = options.reasoning or _NO_REASONING
    response = {
        "id": response_id,
        "object": "response",
        "created_at": int(now or time.time()),
        "completed_at": None,
        "status": "queued" if options.background else "in_progress",
        "error": None,
        "incomplete_details": None,
        "model": options.model or model,
        "output": [],
        "usage": None,
        "previous_response_id": options.previous_response_id,
        "instructions": Raw(encode(options.instructions)),
        "tools": tools,
        "tool_choice": echoed_choice(options.tool_choice),
        "parallel_tool_calls": options.parallel_tool_calls is not False,
        "max_tool_calls": options.max_tool_calls,
        "text": Raw(encode(_echoed_text(options.text))),
        "reasoning": {"effort": reasoning.effort, "summary": reasoning.summary},
        "max_output_tokens": options.max_output_tokens,
        "temperature": 1.0 if options.temperature is None else options.temperature,
        "top_p": 1.0 if options.top_p is None else options.top_p,
        "presence_penalty": options.presence_penalty or 0.0,
        "frequency_penalty": options.frequency_penalty or 0.0,
        "top_logprobs": options.top_logprobs or 0,
        "truncation": options.truncation,
        "store": options.store,
        "background": options.background,
        "service_tier": "flex" if options.is_flex else "default",
        "metadata": options.metadata or {},
        "safety_identifier": options.safety_identifier,
        "prompt_cache_key": options.prompt_cache_key,
    }
    if reasoning.context:
        response["reasoning"] = {"effort": reasoning.effort, "summary": reasoning.summary, "context": reasoning.context}
    if options.conversation:
        response["conversation"] = {"id": options.conversation}
    if options.user:
        response["user"] = options.user
    if options.prompt_cache_retention:
        response["prompt_cache_retention"] = options.prompt_cache_retention
    return response


def _echoed_text(text: TextOptions | None) -> Json:
    shown: Json = {"format": {"type": "text"}}
    if text and (form := text.format):
        shown["format"] = {"type": form.type}
        if form.type == "json_schema":
            shown["format"] |= {
                "name": form.name or "response",
                "description": form.description,
                "schema": form.json_schema,
                "strict": bool(form.strict),
            }
    if text and text.verbosity:
        shown["verbosity"] = text.verbosity
    return shown


def finished(response: Json, incomplete_reason: str | None) -> Json:
    """The Response once its model has answered: `completed`, or `incomplete` if there is a reason."""
    if incomplete_reason:
        return response | {"status": "incomplete", "incomplete_details": {"reason": incomplete_reason}}
    return response | {"status": "completed", "completed_at": int(time.time())}


def failed(response: Json, error: ApiError) -> Json:
    """The Response once `error` has ended it: `failed`, or `cancelled`."""
    response = response | {"status": "cancelled", "completed_at": None, "incomplete_details": None}
    if isinstance(error, Cancelled):
        return response
    # Clients choose whether to retry by these two codes. The `error` event has the exact one.
    code = "server_error" if error.status >= 500 else _CODES.get(error.status, error.code)
    return response | {"status": "failed", "error": {"code": code, "message": error.message}}
