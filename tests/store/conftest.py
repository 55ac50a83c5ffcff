import contextlib

import pytest

from proxy.store.store import open_backend


@pytest.fixture
async def backend(store_url):
    """The store's backend alone, of each kind in turn, with no gateway around it."""
    async with contextlib.aclosing(open_backend(store_url)) as opened:
        yield opened
