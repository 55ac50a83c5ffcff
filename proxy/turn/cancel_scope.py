"""Lets one task stop the work of another."""

import asyncio
from typing import Self

from proxy.wire.errors import ApiError


class CancelScope:
    """A block that another task can end with an error. What comes after the block, such as storing, still runs.

    It can be entered several times, one after another. Once it has been cancelled, entering it raises at once.
    """

    __slots__ = ("_reason", "_task")

    def __init__(self) -> None:
        self._reason: ApiError | None = None
        self._task: asyncio.Task[object] | None = None

    def cancel(self, reason: ApiError) -> None:
        """Makes the block raise `reason`. Only the first reason counts."""
        if self._reason is None:
            self._reason = reason
            if self._task:
                self._task.cancel()

    def __enter__(self) -> Self:
        if self._reason:
            raise self._reason
        self._task = asyncio.current_task()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task, self._task = self._task, None
        # If something else has cancelled the task too, that goes on.
        if self._reason and task and not task.uncancel() and kind is asyncio.CancelledError:
            raise self._reason from None
