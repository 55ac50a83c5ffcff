"""What is done about a write that failed, but may have been made: learn the truth, or else take the write back."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import Context

from proxy.store.backend import StoreError
from proxy.store.conversations import Conversation
from proxy.store.store import Store
from proxy.store.turns import Address

PATIENCE_SECONDS = 20
"""How long a request waits for the store in order to learn an outcome."""
_PAUSE_SECONDS = 0.1


async def until_certain[T](write: Callable[[], Awaitable[T]], is_wanted: Callable[[], bool] = lambda: True) -> T:
    """Makes an idempotent write. If that fails in doubt, repeats it for a while, for as long as it `is_wanted`."""
    give_up_at = None
    while True:
        try:
            return await write()
        except StoreError as error:
            if give_up_at is None:
                if not error.in_doubt:
                    raise
                give_up_at = time.monotonic() + PATIENCE_SECONDS
            await asyncio.sleep(_PAUSE_SECONDS)
            if time.monotonic() >= give_up_at or not is_wanted():
                error.in_doubt = True  # The first try may still have been made.
                raise


async def until_stored[T](
    write: Callable[[], Awaitable[T]], seconds: float = float("inf"), *, unless_full: bool = False
) -> T:
    """Repeats an idempotent write until the store takes it, or for `seconds`."""
    give_up_at = time.monotonic() + seconds
    while True:
        try:
            return await write()
        except StoreError as error:
            if time.monotonic() >= give_up_at or (unless_full and error.code == "store_full"):
                raise
        await asyncio.sleep(_PAUSE_SECONDS)


async def retract(store: Store, address: Address, conversation: Conversation | None) -> None:
    """Takes back the turn or the items at `address` if they were stored, as soon as the store is back."""

    async def attempt() -> None:
        if conversation:
            await store.conversations.empty_row(conversation.partition, address.items)
        if await store.backend.read([(address.partition, address.response)]) != [None]:
            await store.turns.delete(address)

    # Outside the request's reservation. Nobody would repeat a retraction that was refused for want of memory.
    await asyncio.create_task(until_stored(attempt), context=Context())
