"""Wakes this worker's waiters when any replica publishes their topic, over one connection for them all."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from proxy.store.backend import Backend, StoreError

_LINGER = 30


class PubSub:
    """The subscriptions of one worker. It listens to the store only while there are some, and a little longer."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._callbacks: dict[str, set[Callable[[], None]]] = {}
        self._listener: asyncio.Task[None] | None = None
        self._idle: asyncio.TimerHandle | None = None

    @contextmanager
    def watch(self, topic: str, callback: Callable[[], None]) -> Iterator[None]:
        """Calls `callback` whenever `topic` is published within the block, and whenever that may have been missed."""
        self._listener = self._listener or asyncio.create_task(self._listen())
        if self._idle:
            self._idle.cancel()
        self._callbacks.setdefault(topic, set()).add(callback)
        try:
            yield
        finally:
            self._callbacks[topic].discard(callback)
            if not self._callbacks[topic]:
                del self._callbacks[topic]
            if not self._callbacks:
                self._idle = asyncio.get_running_loop().call_later(_LINGER, self.close)

    async def _listen(self) -> None:
        while True:
            with suppress(StoreError):
                async for topic in self._backend.subscribe():
                    topics = list(self._callbacks) if topic is None else [topic]
                    for name in topics:
                        for callback in self._callbacks.get(name, ()):
                            callback()
            await asyncio.sleep(0.2)

    def close(self) -> None:
        if self._listener:
            self._listener.cancel()
            self._listener = None
