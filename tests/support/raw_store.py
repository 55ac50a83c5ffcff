"""Looks into a store from outside the gateway, as its operator could."""

import contextlib
import re
import sqlite3
from pathlib import Path

from redis import Redis

from proxy.store.records import unpack
from tests.support.postgres import sql

_HOUSEKEEPING = re.compile("secrets|usage|workers|[0-9a-f]{32}")


def database(url):
    return contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None, timeout=30))


def file_bytes(url):
    """A SQLite store's file and its side files. Never call this in a process that has the store open."""
    path = Path(url.removeprefix("sqlite:///"))
    return b"".join(each.read_bytes() for each in path.parent.glob(f"{path.name}*"))


def contents(url):
    """The data of each row and log, by (tree, key), without the secrets, the workers' beats and what is counted."""
    found = {}
    if url.startswith("sqlite:"):
        with database(url) as db:
            for tree, key, data in db.execute(
                "SELECT tree, key, data FROM rows UNION ALL SELECT tree, key, data FROM logs"
            ):
                found.setdefault((tree, key), []).append(data)
    elif url.startswith("postgres"):
        for tree, key, data in sql(
            url, "SELECT partition, key, data FROM rg_rows UNION ALL SELECT partition, key, data FROM rg_logs"
        ):
            found.setdefault((tree, key), []).append(data)
    else:
        with Redis.from_url(url) as redis:
            for name in redis.scan_iter("rg:{*}:*", count=10_000):
                if (kind := redis.type(name)) not in (b"hash", b"stream"):
                    continue
                rows = [fields for _, fields in redis.xrange(name)] if kind == b"stream" else [redis.hgetall(name)]
                found[tuple(name.decode().removeprefix("rg:{").split("}:"))] = [row.get(b"d", b"") for row in rows]
    return {place: pieces for place, pieces in found.items() if not _HOUSEKEEPING.fullmatch(place[0])}


def size(url):
    return sum(len(piece) for pieces in contents(url).values() for piece in pieces)


def copies(url, text):
    """How many rows and log entries hold `text`, compressed or not."""
    return sum(text.encode() in unpack(piece) for pieces in contents(url).values() for piece in pieces if piece)


def lose(url, key=None, *, tree=None):
    """Removes the rows with this key or in this tree, as an eviction or a restored backup would."""
    if url.startswith("sqlite:"):
        with database(url) as db:
            assert db.execute("DELETE FROM rows WHERE key = ? OR tree = ?", (key, tree)).rowcount
    elif url.startswith("postgres"):
        assert sql(url, "DELETE FROM rg_rows WHERE key = $1 OR partition = $2 RETURNING key", key, tree)
    else:
        with Redis.from_url(url) as redis:
            assert redis.delete(*redis.keys(f"rg:{{{tree or '*'}}}:{key or '*'}"))


def turn_of(made):
    """The part of a response's or an item's id that its rows are named by."""
    return made["id"].partition("_")[2][16:48]
