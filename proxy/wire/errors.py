"""The one error type. It carries the status that it deserves, so the edge renders every failure the same way."""

from typing import Any, Self, override

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """A failure as the API reports it: an HTTP status, and the fields of OpenAI's error envelope."""

    limit: str | None = None
    """The limit that refused the request, if one did."""

    def __init__(
        self, status: int, code: str, message: str, *, param: str | None = None, retry_after: int | str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.logged = False
        self.headers = {} if retry_after is None else {"retry-after": str(retry_after)}

    def drop_frames(self) -> None:
        """Forgets where it was raised. Those frames hold a prompt, and what they hold often holds this error."""
        self.__traceback__ = self.__context__ = self.__cause__ = None

    def fields(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}


class Cancelled(ApiError):
    """The client has left, or has cancelled the response."""

    def __init__(self) -> None:
        super().__init__(499, "cancelled", "The response was cancelled.")


class ShuttingDown(ApiError):
    """The worker is stopping, so it takes no new work and ends what is left."""

    def __init__(self) -> None:
        super().__init__(503, "shutting_down", "This gateway is shutting down. Send the request again.", retry_after=1)


class LimitExceeded(ApiError):
    """A refusal for load. `limit` names the setting that was hit, for the log."""

    def __init__(
        self, limit: str, message: str, *, retry_after: int, status: int = 429, code: str = "rate_limit_exceeded"
    ) -> None:
        super().__init__(status, code, message, retry_after=retry_after)
        self.limit = limit


class BudgetSpent(LimitExceeded):
    """A refusal that lasts until a day or a month has ended, in the form that tells clients not to try again."""

    def __init__(self, limit: str, message: str, resets_at: float) -> None:
        super().__init__(limit, message, retry_after=0, code="insufficient_quota")
        self.headers = {"x-should-retry": "false"}
        self.resets_at = resets_at

    @override
    def fields(self) -> dict[str, Any]:
        return super().fields() | {"type": "insufficient_quota"}

    def without_429(self) -> Self:
        """Makes it a 402, for where any 429 would be taken for a passing rate limit."""
        self.status = 402
        return self


def invalid(param: str | None, message: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, code, message, param=param)


def missing(param: str) -> ApiError:
    return invalid(param, f"Missing required parameter '{param}'.", "missing_required_parameter")


def not_found(thing: str, name: str) -> ApiError:
    return ApiError(404, "not_found", f"No {thing} with id {quoted(name)} was found.")


def unauthorized(message: str = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.") -> ApiError:
    error = ApiError(401, "invalid_api_key", message)
    error.headers["www-authenticate"] = "Bearer"
    return error


def internal_error() -> ApiError:
    return ApiError(500, "internal_error", "The gateway failed unexpectedly. Its log has the cause.")


def quoted(text: object) -> str:
    """A caller's value in quotes, cut short enough for an error message."""
    text = str(text)
    return repr(text if len(text) <= 80 else text[:77] + "...")
