"""A client of the admin routes, and the teams of these tests."""

import json
import subprocess
import sys

import pytest
import zstandard
from redis import Redis

from proxy.store.records import unpack
from tests.support import raw_store
from tests.support.client import KEY, OTHER_KEY, Client
from tests.support.postgres import sql

ADMIN_KEY, TEAM_ADMIN_KEY, PORTAL_KEY = "operator-key", "team-admin-key", "portal-key"
TEAMS = {
    "team": {"keys": [KEY], "admin_keys": [TEAM_ADMIN_KEY]},
    "others": {"keys": [OTHER_KEY]},
    "portal": {"keys": [PORTAL_KEY], "sign_on_proxy": True},
}
on_one_store = pytest.mark.parametrize("store_kind", ["sqlite"])


class Operator(Client):
    def __init__(self, url, key=ADMIN_KEY):
        super().__init__(url, key)

    async def rows(self, route="responses", **query):
        return (await self.ok("GET", f"/admin/{route}", params=query))["data"]

    async def ids(self, route="responses", **query):
        return [row["id"] for row in await self.rows(route, **query)]

    async def export(self, tenant="team", **query):
        reply = await self.get("/admin/data", params={"tenant": tenant, **query})
        assert reply.status_code == 200, reply.text
        return [json.loads(line) for line in reply.text.splitlines()]

    async def erase(self, tenant="team", **query):
        """What it says has gone, without the zeros."""
        erasure = await self.ok("DELETE", "/admin/data", params={"tenant": tenant, **query})
        return {name: value for name, value in erasure.items() if value and isinstance(value, int)}


def signed_on(gateway, name):
    client = Client(gateway.url, PORTAL_KEY)
    client.headers = [(b"authorization", f"Bearer {PORTAL_KEY}".encode()), (b"x-user", name.encode())]
    return client


def ids_of(*made):
    return [each["id"] for each in made]


def traces(url, *texts):
    """Those of the texts that are anywhere in the store: in a key, a value (compressed too) or a file's free room."""
    if url.startswith("sqlite:"):  # Another process reads it: closing the file here would drop this one's locks.
        program = "import glob, sys; [sys.stdout.buffer.write(open(f, 'rb').read()) for f in glob.glob(sys.argv[1])]"
        command = [sys.executable, "-c", program, url.removeprefix("sqlite:///") + "*"]
        found = [subprocess.run(command, capture_output=True, check=True).stdout]
        with raw_store.database(url) as db:
            found += [data for (data,) in db.execute("SELECT data FROM rows UNION ALL SELECT data FROM logs")]
    elif url.startswith("postgres"):
        found = [data for pieces in raw_store.contents(url).values() for data in pieces]
        found.append(repr(sql(url, "SELECT * FROM rg_rows") + sql(url, "SELECT * FROM rg_members")).encode())
    else:
        with Redis.from_url(url) as redis:
            reads = {
                b"hash": redis.hvals,
                b"stream": lambda key: [fields[b"d"] for _, fields in redis.xrange(key)],
                b"zset": lambda key: redis.zrange(key, 0, -1),
            }
            keys = list(redis.scan_iter(count=1000))
            found = keys + [value for key in keys if (read := reads.get(redis.type(key))) for value in read(key)]
    found += [unpack(value) for value in found if value[2:6] == zstandard.FRAME_HEADER]
    return [text for text in texts if any(text.encode() in value for value in found)]
