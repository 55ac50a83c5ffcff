"""A timeout that is cheap to push back, which a stream does at every token."""

import asyncio
from collections.abc import Callable
from typing import Self


class Deadline:
    """A timeout that raises TimeoutError from its `with` block.

    Unlike `asyncio.timeout`, it sets its timer once and looks at the real deadline only when that fires. While `paused`
    is set, it does not run out. When it does, `wait_longer` is given the seconds waited, and may grant some more.
    """

    __slots__ = (
        "_at",
        "_cancelling",
        "_loop",
        "_passed",
        "_task",
        "_timer",
        "_timer_at",
        "paused",
        "seconds",
        "wait_longer",
    )

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.paused = False
        self.wait_longer: Callable[[float], float] | None = None
        self._passed = False

    def __enter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        task = asyncio.current_task(self._loop)
        assert task is not None
        self._task, self._cancelling = task, task.cancelling()
        self._at = self._loop.time() + self.seconds
        self._set_timer()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._timer.cancel()
        # If something else has cancelled the task too, that goes on.
        if self._passed and self._task.uncancel() <= self._cancelling and kind is asyncio.CancelledError:
            raise TimeoutError from None

    def restart(self, seconds: float) -> None:
        """Ends any pause, and moves the deadline to `seconds` from now."""
        self.seconds = seconds
        self.paused = False
        self._at = self._loop.time() + seconds
        if self._at < self._timer_at and not self._passed:
            self._timer.cancel()
            self._set_timer()

    def _set_timer(self) -> None:
        self._timer_at = self._at
        self._timer = self._loop.call_at(self._at, self._fire)

    def _fire(self) -> None:
        if self.paused:
            self._at = self._loop.time() + self.seconds
        elif self._at <= self._timer_at and self.wait_longer and (more := self.wait_longer(self.seconds)) > 0:
            self._at += more
            self.seconds += more
        if self._at > self._timer_at:
            self._set_timer()
        else:
            self._passed = True
            self._task.cancel()
