"""A part of a request's reservation that is given back before the request ends."""

from typing import Self

from proxy.bounds.memory import reserve, unreserve


class Holding:
    """The bytes that one step of a request holds. They are given back when its `with` block ends."""

    __slots__ = ("size",)

    def __init__(self) -> None:
        self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shrink(self.size)

    async def grow(self, size: int) -> None:
        if size > 0:
            await reserve(size)
            self.size += size

    def shrink(self, size: int) -> None:
        if size > 0:
            unreserve(size)
            self.size -= size

    async def resize(self, size: int) -> None:
        self.shrink(self.size - size)
        await self.grow(size - self.size)
