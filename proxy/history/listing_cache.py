"""Builds listings from the store, and keeps each for a moment."""

import asyncio

from proxy.bounds.cache import Cache, CacheSection
from proxy.history.item_reader import BATCH
from proxy.history.listing import Listing
from proxy.store.turns import Turns


class ListingCache:
    """Gives the items of a chain or conversation. A client that asks for one page soon asks for the next."""

    def __init__(self, turns: Turns, cache: Cache) -> None:
        self._turns = turns
        self._listings: CacheSection[str, Listing] = cache.section()

    async def up_to(self, partition: str, newest: str) -> Listing | None:
        """The listing that ends with the row `newest`. Returns None if that was deleted or an ancestor is lost."""
        listing = self._listings.pop(partition) or Listing()
        if not newest:
            return Listing()
        # An unfinished turn's output, which only a later turn's listing shows, comes without a new version.
        stops = [listing.newest] if listing.newest == newest or (listing.newest and listing.finished) else []
        if (found := await self._turns.ancestry(partition, newest, stops, listing.version)) is None:
            return None
        if not found.stop:
            listing = Listing(found.version)
        for count, (key, row) in enumerate(reversed(found.rows), 1):
            listing.add(partition, key, row)
            if not count % BATCH:
                await asyncio.sleep(0)
        self._listings.put(partition, listing, listing.size)
        return listing
