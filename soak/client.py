"""One tenant's requests, spread over the replicas. It tells an honest failure from a broken promise."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from random import Random
from typing import Any, TypeVar

import aiohttp
from msgspec import DecodeError, json

from soak.cluster import key_of
from soak.ledger import UNFINISHED, Json, Ledger, Violation, passages_in, require
from soak.part import Part
from soak.script import QUIET, TENANT_MARK, TENANTS, Passage

T = TypeVar("T")
PATIENCE = 120
"""Seconds after which a wait counts as a hang."""
FINISHES = "no background turn stays unfinished"
REFUSAL_CODES = ("rate_limit_exceeded", "server_is_overloaded")


class Setback(Exception):
    """A failure that a fault explains. Nothing was promised."""


class Failure(Setback):
    """A setback that the gateway itself reported, so the turn is known to have failed."""


class Refused(Violation):
    """Every request here is valid, so a refusal breaks a promise unless its sender expects it."""

    def __init__(self, status: int, error: Json) -> None:
        super().__init__(f"a valid request is served (got {status} {error['code']})", error["message"])
        self.code = error["code"]


@dataclass(frozen=True)
class Client:
    http: aiohttp.ClientSession
    replicas: list[Part]
    ledger: Ledger
    rng: Random
    tenant: str

    def stranger(self) -> "Client":
        return replace(self, tenant=self.rng.choice([name for name in TENANTS if name != self.tenant]))

    def replica(self) -> Part:
        """As a load balancer would choose."""
        return self.rng.choice([replica for replica in self.replicas if replica.well] or self.replicas)

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {key_of(self.tenant)}"}

    def setback(self, cause: str) -> Setback:
        self.ledger.setbacks[cause] += 1
        return Setback(cause)

    def failure(self, status: int, error: Json) -> Exception:
        if status == 429 or error["code"] in REFUSAL_CODES:
            self.ledger.refusals[self.tenant] += 1
            if self.tenant == QUIET:
                self.ledger.record(Violation("the quiet team is never refused", (status, error["message"])))
        elif status in (502, 503, 504):
            self.ledger.setbacks[error["code"]] += 1
        else:
            return Refused(status, error)
        return Failure(error["code"])

    def failed(self, response: Json) -> None:
        """Counts a failure or a refusal that came too late to be an HTTP status."""
        if response["error"]["code"] in REFUSAL_CODES:
            self.failure(200, response["error"])
        else:
            self.setback("response.failed")

    def cut(self, replica: Part, starts_before: int, error: object) -> Setback:
        was_killed = not replica.alive or replica.starts > starts_before
        require(was_killed, "a connection breaks only when its replica is killed", replica.name, error)
        return self.setback("connection lost with its replica")

    def read(self, document: bytes) -> Any:
        marks = set(TENANT_MARK.findall(document))
        require(marks <= {self.tenant.encode()}, "no tenant sees another's text", self.tenant, document)
        try:
            return json.decode(document)
        except DecodeError:
            raise Violation("a reply is JSON", document) from None

    @asynccontextmanager
    async def _talking(self, *about: str) -> AsyncIterator[Part]:
        replica = self.replica()
        starts = replica.starts
        try:
            async with asyncio.timeout(PATIENCE):
                yield replica
        except TimeoutError:
            raise Violation("no request hangs", (*about, replica.name)) from None
        except aiohttp.ClientError as error:
            raise self.cut(replica, starts, error) from None

    async def _send(self, replica: Part, method: str, path: str, body: Json | None) -> aiohttp.ClientResponse:
        data = body and json.encode(body)
        reply = await self.http.request(method, f"{replica.url}/v1{path}", data=data, headers=self.headers)
        if reply.status != 200:
            raise self.failure(reply.status, self.read(await reply.read())["error"])
        return reply

    async def open(self, method: str, path: str, body: Json | None = None) -> aiohttp.ClientResponse:
        """A reply whose body is still to come. The caller closes it."""
        async with self._talking(method, path) as replica:
            return await self._send(replica, method, path, body)

    @asynccontextmanager
    async def request(self, method: str, path: str, body: Json | None = None) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self._talking(method, path) as replica, await self._send(replica, method, path, body) as reply:
            yield reply

    async def call(self, method: str, path: str, body: Json | None = None) -> Any:
        async with self.request(method, path, body) as reply:
            return self.read(await reply.read())

    async def persist(
        self, attempt: Callable[[], Awaitable[T]], promise: str = "service resumes", about: str = ""
    ) -> T:
        """Tries until no fault is in the way."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + PATIENCE
        while True:
            try:
                return await attempt()
            except Setback as setback:
                require(clock() < deadline, promise, about, setback)
                await asyncio.sleep(0.2)

    async def insist(self, method: str, path: str, body: Json | None = None) -> Any:
        return await self.persist(lambda: self.call(method, path, body), about=path)

    async def find(self, method: str, path: str, body: Json | None = None) -> Any:
        """None if what the request names does not exist."""
        try:
            return await self.insist(method, path, body)
        except Refused as refusal:
            if str(refusal.code).endswith("not_found"):
                return None
            raise

    async def finished(self, response_id: str, observe: Callable[[Json], None] = lambda _: None) -> Json:
        """Polls a background turn until it ends."""

        async def look() -> Json:
            observe(response := await self.call("GET", f"/responses/{response_id}"))
            if response["status"] in UNFINISHED:
                raise Setback(response["status"])
            return dict(response)

        return await self.persist(look, FINISHES, response_id)

    async def items(self, path: str) -> list[Json]:
        items: list[Json] = []
        page = {"has_more": True, "last_id": ""}
        while page["has_more"]:
            page = await self.insist("GET", f"{path}?order=asc&limit=100&after={page['last_id']}")
            items += page["data"]
        return items

    async def listed(self, path: str) -> list[Passage]:
        return passages_in(await self.items(path))
