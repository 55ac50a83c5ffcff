"""Calls the admin routes of a running gateway."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from proxy.settings import is_loopback
from proxy.wire.codec import Json

type Query = list[tuple[str, str]]

_PAGE = 100
_CONNECT_SECONDS = 10


class AdminFailure(Exception):
    """A request that was refused or cut off. Its text is one line for the operator."""


class AdminClient:
    """A connection to one gateway. A refusal that has a `Retry-After` is tried again, for up to `patience` seconds."""

    def __init__(self, url: str, key: str, patience: float) -> None:
        self._patience = patience
        self._http = httpx.Client(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"authorization": f"Bearer {key}"},
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),  # A large erasure is silent for minutes.
            trust_env=not is_loopback(httpx.URL(url).host),
        )

    def close(self) -> None:
        self._http.close()

    def json(self, method: str, route: str, query: Query) -> Json:
        with self._reply(method, route, query) as reply:
            body = reply.read()
        try:
            return dict(json.loads(body))
        except (TypeError, ValueError):
            raise AdminFailure("--url leads to something that is not the gateway") from None

    def rows(self, route: str, query: Query, limit: int | None) -> Iterator[Json]:
        """The rows of a list, page after page."""
        after: Query = []
        has_warned = False
        while limit is None or limit > 0:
            page = self.json("GET", route, [*query, *after, ("limit", str(min(limit or _PAGE, _PAGE)))])
            if page["indexing"] and not has_warned:
                has_warned = True
                note("records of an older release are being indexed, so some may be missing")
            yield from page["data"]
            if not page["has_more"]:
                return
            after, limit = [("after", page["last_id"])], limit and limit - len(page["data"])

    def export(self, query: Query) -> Iterator[str]:
        """The lines of an export."""
        with self._reply("GET", "data", query) as reply:
            note_unattributed(int(reply.headers.get("x-unattributed-records", 0)))
            yield from reply.iter_lines()

    @contextmanager
    def _reply(self, method: str, route: str, query: Query) -> Iterator[httpx.Response]:
        give_up_at, told = time.monotonic() + self._patience, ""
        try:
            while True:
                with self._http.stream(method, f"/admin/{route}", params=tuple(query)) as reply:
                    if reply.is_success:
                        yield reply
                        return
                    reason, pause = _reason(reply), reply.headers.get("retry-after", "")
                if not pause.isdecimal() or time.monotonic() + int(pause) > give_up_at:
                    raise AdminFailure(reason)
                if told != reason:
                    note(f"waiting: {(told := reason)}")
                time.sleep(max(int(pause), 1))
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise AdminFailure(f"no gateway answers at {self._place} ({error}); see --url") from None
        except httpx.HTTPError:
            raise AdminFailure("the reply was cut off, so this is not complete; run it again") from None

    @property
    def _place(self) -> str:
        return self._http.base_url.netloc.decode()


def _reason(reply: httpx.Response) -> str:
    try:
        return str(json.loads(reply.read())["error"]["message"])
    except (LookupError, TypeError, ValueError):
        return f"the reply was HTTP {reply.status_code}; see --url"


def note(text: str) -> None:
    print(f"responses-gateway: {text}", file=sys.stderr)


def note_unattributed(count: int) -> None:
    if count:
        note(f"{count} records of an older release name no team, and were left out; --user finds a sign-on user's")
