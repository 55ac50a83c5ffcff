"""The query of a request to an admin route. It is read strictly, since a filter that is ignored selects everything."""

import re
from datetime import UTC, date, datetime

from proxy.edge.request import Request
from proxy.settings import DAY
from proxy.wire.errors import ApiError, invalid, quoted

_SECONDS = re.compile(r"\d+(\.\d+)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_UNESCAPED_PLUS = re.compile(r"(?<=:\d\d) (?=\d\d(:?\d\d)?$)|(?<=\.\d{3}) |(?<=\.\d{6}) ")
_LAST_SECOND = datetime(9999, 12, 31, tzinfo=UTC).timestamp() + DAY


class AdminQuery:
    """The parameters of one request, within what its key opens."""

    def __init__(self, request: Request, *names: str) -> None:
        self._values = values = request.query
        for name in values:
            if name not in names:
                message = f"This route has no parameter {quoted(name)}. It takes {', '.join(names)}."
                raise invalid(name[:80], message, "unknown_parameter")
            if len(values.getlist(name)) > 1:
                raise invalid(name, f"'{name}' is given more than once.")
        self.tenant = self.get("tenant")
        """None stands for all of them."""
        if (caller := request.caller).policy:
            if self.tenant not in (None, caller.name):
                message = f"This admin key opens only the tenant {quoted(caller.name)}."
                raise ApiError(403, "tenant_not_allowed", message, param="tenant")
            self.tenant = caller.name

    def get(self, name: str) -> str | None:
        return self._values.get(name) or None

    def refuse_empty(self) -> None:
        for name, value in self._values.items():
            if not value:
                raise invalid(name, f"'{name}' is empty. Give it a value, or leave it out.")

    def period(self) -> tuple[float | None, float | None]:
        """`since` and `until` in seconds since the Unix epoch. The first is in the period, and the second is not."""
        return self._time("since"), self._time("until")

    def days(self) -> tuple[date | None, date | None]:
        """The first and the last of the days, in UTC, that the period touches."""
        since, until = self.period()
        return None if since is None else _day(since), None if until is None else _day(until - 0.001)

    def _time(self, name: str) -> float | None:
        if (text := self.get(name)) is None:
            return None
        try:
            if _SECONDS.fullmatch(text):
                seconds = float(text)
            else:
                moment = datetime.fromisoformat(_UNESCAPED_PLUS.sub("+", text))  # A query reads a plus as a space.
                seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
                seconds += DAY if name == "until" and _DATE.fullmatch(text) else 0
        except ValueError:
            seconds = float("inf")
        if seconds > _LAST_SECOND:
            forms = "Unix seconds, a date such as 2027-01-31, or a time such as 2027-01-31T09:30:00Z"
            raise invalid(name, f"'{name}' must be {forms}.")
        return seconds


def _day(seconds: float) -> date:
    return datetime.fromtimestamp(min(max(seconds, 0), _LAST_SECOND - 1), UTC).date()
