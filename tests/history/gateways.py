"""Gateways in the test's process whose memory and cache can be looked into."""

import gc
import tracemalloc
from contextlib import contextmanager

from tests.support import conversations


class Conversation(conversations.Conversation):
    """A conversation on a gateway with no socket, which the SDK cannot reach."""

    async def items(self):
        items, query = [], {"order": "asc", "limit": 100}
        while True:
            page = await self.client.ok("GET", f"{self.path}/items", params=query)
            items += page["data"]
            if not page["has_more"]:
                return items
            query["after"] = page["last_id"]


def parts_of(client):
    """The `Gateway` behind a client from `start_asgi_gateway`."""
    return client._transport.app.gateway


def record_peak_reservation(client):
    """Returns a list whose one element is the most that requests have had reserved at once."""
    limit, peak = parts_of(client).memory.limit, [0]
    add = limit.add

    def watched(*arguments):
        add(*arguments)
        peak[0] = max(peak[0], limit.used)

    limit.add = watched
    return peak


@contextmanager
def traced():
    """Gives a function that returns the bytes allocated within the block and still alive."""
    tracemalloc.start()
    try:
        yield lambda: gc.collect() * 0 + tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
