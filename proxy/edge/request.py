"""One HTTP request, or one WebSocket handshake, as a handler sees it."""

import asyncio
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from random import getrandbits

from msgspec import Raw
from starlette.datastructures import QueryParams
from starlette.types import Receive, Scope

from proxy.bounds.memory import verify_key
from proxy.edge.body import BodyReader, split_body
from proxy.settings import LiveSettings
from proxy.turn.admission import Admission
from proxy.turn.cancel_scope import CancelScope
from proxy.wire.caller import Caller
from proxy.wire.errors import Cancelled, invalid

_REQUEST_ID = re.compile(rb"[\w.:/=+-]{1,128}")


def request_id(headers: Mapping[bytes, bytes]) -> str:
    """The client's own `X-Request-Id` if it is safe to log, or else a new one."""
    given = headers.get(b"x-request-id")
    return given.decode() if given and _REQUEST_ID.fullmatch(given) else f"req_{getrandbits(96):024x}"


class Request:
    """A request that has passed its route's authentication."""

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        headers: Mapping[bytes, bytes],
        caller: Caller | None,
        settings: LiveSettings,
        admission: Admission,
    ) -> None:
        self.scope = scope
        self.headers = headers
        self._receive = receive
        self._caller = caller
        self._settings = settings
        self._admission = admission

    @property
    def caller(self) -> Caller:
        if self._caller is None:
            raise RuntimeError("the route's `auth` names no caller")
        return self._caller

    @cached_property
    def query(self) -> QueryParams:
        return QueryParams(self.scope["query_string"])

    def query_int(self, name: str, default: int, least: int, most: int) -> int:
        try:
            value = int(self.query.get(name) or default)
        except ValueError:
            value = least - 1
        if not least <= value <= most:
            raise invalid(name, f"'{name}' must be a whole number from {least} to {most}.")
        return value

    def page_options(self) -> tuple[str | None, int, str]:
        """The `after`, `limit` and `order` of a request for a list."""
        order = (self.query.get("order") or "desc").lower()
        if order not in ("asc", "desc"):
            raise invalid("order", "'order' must be 'asc' or 'desc'.")
        return self.query.get("after"), self.query_int("limit", 20, 1, 100), order

    def path_param(self, name: str) -> str:
        return str(self.scope["path_params"][name])

    async def body(self) -> bytes:
        return await BodyReader(self._settings.current, self._check_limits).read(self._receive, self.headers)

    async def _check_limits(self) -> None:
        await verify_key()
        await self._admission.check(self.caller)

    async def members(self) -> dict[str, Raw]:
        """The members of a JSON body, each still encoded. An empty body has none."""
        return await split_body(await self.body() or b"{}")

    @contextmanager
    def cancel_on_disconnect(self, work: CancelScope, *, unless: Callable[[], bool] | None = None) -> Iterator[None]:
        """Within this block, a client that leaves cancels `work`, `unless` that says otherwise then.

        The body must have been read.
        """

        async def watch() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            if not (unless and unless()):
                work.cancel(Cancelled())

        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()
