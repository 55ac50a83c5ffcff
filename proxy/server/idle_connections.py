"""Bounds the memory of the connections on which no request is being served, and which so belong to no tenant."""

from collections import OrderedDict
from typing import Protocol

PER_CONNECTION = 8 * 1024
HEAVY = 32 * 1024


class Droppable(Protocol):
    def drop(self) -> None: ...


class IdleConnections:
    """Connections that are new, between requests, or still sending a head, with the bytes that each holds.

    To refuse new connections when these are many would lock everyone out. So room is made by dropping old ones: first
    those that hold much, and then those that have been idle longest.
    """

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._heavy: OrderedDict[Droppable, int] = OrderedDict()
        self._light: OrderedDict[Droppable, int] = OrderedDict()

    def add(self, connection: Droppable, held: int) -> None:
        """Counts a connection that holds `held` bytes of requests, or changes its count."""
        self.discard(connection)
        size = PER_CONNECTION + held
        (self._heavy if size > HEAVY else self._light)[connection] = size
        self._room -= size
        while self._room < 0:
            oldest, size = (self._heavy or self._light).popitem(last=False)
            self._room += size
            oldest.drop()

    def discard(self, connection: Droppable) -> None:
        self._room += self._light.pop(connection, 0) or self._heavy.pop(connection, 0)
