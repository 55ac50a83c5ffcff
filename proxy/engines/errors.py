"""What went wrong at an engine, read from any of their error formats."""

from enum import Enum, auto
from typing import Any

import httpx

from proxy.engines import wording
from proxy.wire.codec import DECODE_ERRORS, decode
from proxy.wire.errors import ApiError, quoted

_LONGEST_MESSAGE = 1000


class Fault(Enum):
    """Whose fault it was, which decides what happens next."""

    REQUEST = auto()
    """Another engine would say the same."""
    UNCLEAR = auto()
    """The request may have caused it, so it is not moved. An engine that does this to every request is ejected."""
    BUSY = auto()
    """It is moved, and the engine is not blamed."""
    UNHEALTHY = auto()
    """It is moved. An engine that does this to every request is ejected."""
    UNREACHABLE = auto()
    """It is moved, and the engine is ejected at once."""


_FAULTS = {429: Fault.BUSY, 502: Fault.UNHEALTHY, 503: Fault.UNHEALTHY, 504: Fault.UNHEALTHY, 529: Fault.BUSY}


class EngineError(ApiError):
    """A failure of one request to one engine. Its `fault` decides whether another engine is tried."""

    def __init__(self, status: int, code: str, message: str, fault: Fault = Fault.REQUEST) -> None:
        super().__init__(status, code, message[:_LONGEST_MESSAGE], retry_after=1 if status == 503 else None)
        self.fault = fault
        self.limit = "engine" if status == 429 else None
        self.after_output = False
        """Some of the answer has been given out, so the request must not be made again."""
        self.never_connected = False
        self.engine_status: int | None = None
        self.details: dict[str, Any] = {}
        self.reply: tuple[httpx.Response, bytes] | None = None
        """The engine's own response and body, for routes that pass through."""

    @property
    def retryable(self) -> bool:
        return self.fault not in (Fault.REQUEST, Fault.UNCLEAR)

    @property
    def is_overflow(self) -> bool:
        return self.code == "context_length_exceeded"

    @property
    def is_malformed_call(self) -> bool:
        """Whether the engine could not parse the call that its model wrote. Asking again may well succeed."""
        return self.code == "malformed_tool_call"

    @property
    def is_about_media(self) -> bool:
        return self.status in (400, 500, 501) and not self.is_overflow and bool(wording.MEDIA.search(self.message))

    @property
    def image_limit(self) -> int | None:
        found = wording.IMAGE_LIMIT.search(self.message)
        return int(found[found.lastindex or 0]) if found else None


def unreachable(cause: BaseException) -> EngineError:
    message = f"The engine cannot be reached ({cause}). Is it running at the gateway's --upstream?"
    never_connected = isinstance(cause, httpx.ConnectError)
    error = EngineError(503, "engine_unreachable", message, Fault.UNREACHABLE if never_connected else Fault.UNHEALTHY)
    error.never_connected = never_connected
    return error


def model_unavailable(model: str) -> ApiError:
    return ApiError(503, "model_unavailable", f"No engine for the model {quoted(model)} is available.", retry_after=2)


def broken_reply(reason: str, fault: Fault = Fault.UNCLEAR) -> EngineError:
    return EngineError(502, "engine_error", f"The engine's answer broke off: {reason}.", fault)


def connection_lost() -> EngineError:
    """A lost connection proves no more than a 502 does: TensorRT-LLM drops one for any error within a stream."""
    return broken_reply("the connection was lost", Fault.UNHEALTHY)


def malformed_call(reason: str) -> EngineError:
    return EngineError(502, "malformed_tool_call", f"The engine could not parse the model's tool call: {reason}")


def timed_out(seconds: float) -> EngineError:
    """The error for a silent engine. It is not retried: the request itself may be what keeps an engine busy."""
    return EngineError(504, "engine_timeout", f"The engine sent nothing for {seconds:g} seconds.", Fault.UNCLEAR)


def error_from_response(response: httpx.Response, body: bytes, *, own_key: bool) -> EngineError:
    """The error for an HTTP response that is not a success. `own_key` is whether the key sent was the gateway's."""
    status = response.status_code
    try:
        document = decode(body)
    except DECODE_ERRORS:
        document = body[:_LONGEST_MESSAGE].decode(errors="replace").strip()
    if own_key and status in (401, 403):
        error = EngineError(
            502, "engine_refused_key", "The engine refused the gateway's key; check --upstream-api-key."
        )
    else:
        error = error_from_body(document, status if status >= 400 else 502)
        error.reply = (response, body) if status >= 400 else None
    error.engine_status = status
    if retry_after := response.headers.get("retry-after"):
        error.headers["retry-after"] = retry_after
    return error


def error_from_body(document: Any, status: int | None = None) -> EngineError:
    """The error that a JSON body describes. With no `status`, it came inside a stream that began with 200."""
    if isinstance(document, list) and document:  # Gemini puts its error in an array.
        document = document[0]
    inner = (document.get("error") or document) if isinstance(document, dict) else document
    details = inner if isinstance(inner, dict) else {"message": inner}
    code = details.get("code")
    status = status or (code if isinstance(code, int) and 400 <= code < 600 else 502)
    message = str(details.get("message") or details.get("detail") or f"status {status}")[:_LONGEST_MESSAGE]
    labels = f"{details.get('type')} {code}"
    # This comes first, since the rest of such a message is the model's text and may say anything.
    if wording.MALFORMED_CALL.search(f"{labels} {wording.before_quotation(message)}"):
        error = malformed_call(message)
    elif status != 429 and wording.OVERFLOW.search(f"{labels} {message}"):
        error = EngineError(400, "context_length_exceeded", message)
        error.param = "input"
    else:
        names = {401: "invalid_api_key", 403: "permission_denied", 404: "model_not_found", 429: "rate_limit_exceeded"}
        name = names.get(status, "engine_error" if status >= 500 else "engine_refused")
        fault = _fault(status, f"{labels} {message}")
        # Clients retry a 422, which cannot help.
        error = EngineError(400 if status == 422 else status, name, f"The engine said: {message}", fault)
    error.details = details
    return error


def _fault(status: int, words: str) -> Fault:
    if status in (502, 503) and wording.BUSY.search(words):
        return Fault.BUSY
    unclear = status >= 500 and not wording.MEDIA.search(words)
    return _FAULTS.get(status, Fault.UNCLEAR if unclear else Fault.REQUEST)
