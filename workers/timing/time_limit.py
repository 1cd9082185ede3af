"""A time-out that stands still while its code waits for something that is not its doing."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import TracebackType
from typing import Self

from envserver.workers.timing.clock import Clock

_innermost: ContextVar["TimeLimit | None"] = ContextVar("time_limit", default=None)


class TimeLimit:
    """Works like `asyncio.timeout`, on a `Clock`. It never fires while it is held or stopped."""

    __slots__ = ("_clock", "_scope", "_seconds", "_timer", "_token", "has_fired")

    def __init__(self, seconds: float | None) -> None:
        self.has_fired = False
        """Whether the block was cancelled, by the time running out or by `fire`."""
        self._seconds = seconds
        self._clock = Clock()
        self._scope: asyncio.Timeout | None = None
        self._timer: asyncio.TimerHandle | None = None

    @staticmethod
    def innermost() -> "TimeLimit":
        """Return the limit that the calling code runs under, or one that never fires."""
        return _innermost.get() or TimeLimit(None)

    async def __aenter__(self) -> Self:
        self._clock.start(time.monotonic())
        self._scope = await asyncio.Timeout(None).__aenter__()
        self._token = _innermost.set(self)
        if self._seconds is not None:
            self._timer = asyncio.get_running_loop().call_later(self._seconds, self._check)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        scope, self._scope = self._scope, None
        assert scope
        if self._timer:
            self._timer.cancel()
        if kind is not GeneratorExit:  # the collector closes an abandoned coroutine from another context
            _innermost.reset(self._token)
        self.has_fired = scope.expired()
        await scope.__aexit__(kind, error, trace)

    @property
    def is_spent(self) -> bool:
        return self._seconds_left() <= 0

    def fire(self) -> None:
        """Cancel the block now, whatever time it has left."""
        if self._scope and not self._scope.expired():
            self._scope.reschedule(0)

    def hold(self) -> float:
        """Keep the limit from firing until `release` is given the returned time. The time between still counts."""
        self._clock.hold(now := time.monotonic())
        return now

    def release(self, held_at: float) -> None:
        self._clock.release(held_at)
        if self._timer is None:
            self._check()

    def excuse(self, since: float, until: float) -> None:
        """Give back a span of `time.monotonic()`."""
        self._clock.excuse(since, until)

    def stop(self) -> float:
        """Stop counting until `restart` is given the returned time."""
        return self.hold()

    def restart(self, stopped_at: float) -> None:
        self.excuse(stopped_at, time.monotonic())
        self.release(stopped_at)

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """Count none of the block's time."""
        stopped_at = self.stop()
        try:
            yield
        finally:
            self.restart(stopped_at)

    def _seconds_left(self) -> float:
        return float("inf") if self._seconds is None else self._seconds - self._clock.charged(time.monotonic())

    def _check(self) -> None:
        self._timer = None
        if self._scope is None or self._seconds is None or self._clock.is_held:
            return
        if (left := self._seconds_left()) <= 0:
            self.fire()
        else:
            self._timer = asyncio.get_running_loop().call_later(left, self._check)
