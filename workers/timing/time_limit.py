"""A time-out that stands still while its code waits for something that is not its doing."""

import asyncio
import math
import threading
import time
from contextvars import ContextVar
from typing import Self

from envserver.workers.timing.clock import Clock

_TICK = 0.25
_STALL = 0.5
"""Seconds by which a tick must be late for the worker to count as having stood still."""
_FREEZE = 3.0

_innermost: ContextVar["TimeLimit | None"] = ContextVar("time_limit", default=None)


class _ThisThread(threading.local):
    ticker: "_Ticker | None" = None


_this_thread = _ThisThread()


class TimeLimit:
    """Works like `asyncio.timeout`, on a `Clock`.

    It never fires while it is held or stopped, and does not count the time for which the whole worker stood still.
    """

    __slots__ = (
        "_cancels_before",
        "_clock",
        "_is_due",
        "_started",
        "_task",
        "_ticker",
        "_timer",
        "_token",
        "has_fired",
        "seconds",
    )

    def __init__(self, seconds: float | None) -> None:
        self.has_fired = False
        """Whether the block was cancelled, by the time running out or by `fire`."""
        self.seconds = math.inf if seconds is None else seconds
        self._started = math.inf
        self._clock: Clock | None = None  # most limits are never held or excused
        self._is_due = False
        self._task: asyncio.Task[object] | None = None
        self._timer: asyncio.Handle | None = None

    @staticmethod
    def innermost() -> "TimeLimit":
        """Return the limit that the calling code runs under, or one that never fires."""
        return _innermost.get() or TimeLimit(None)

    async def __aenter__(self) -> Self:
        # Asking for the running loop costs a system call, so the loop that this thread used last is tried first.
        ticker = _this_thread.ticker
        if ticker is None or (task := asyncio.current_task(ticker.loop)) is None:
            ticker = _this_thread.ticker = _Ticker(asyncio.get_running_loop())
            task = asyncio.current_task()
        assert task
        self._task, self._ticker, self._cancels_before = task, ticker, task.cancelling()
        self._token = _innermost.set(self)
        self._started = now = time.monotonic()
        if self._clock:
            self._clock.start(now)
        ticker.limits[self] = now + self.seconds
        if ticker.due == math.inf:
            ticker.schedule(now)
        if self.seconds < 2 * _TICK:
            self._timer = ticker.loop.call_later(self.seconds, self.check)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> None:
        task, self._task = self._task, None
        assert task
        del self._ticker.limits[self]
        if self._timer:
            self._timer.cancel()
        if kind is not GeneratorExit:  # the collector closes an abandoned coroutine from another context
            _innermost.reset(self._token)
        if self.has_fired and task.uncancel() <= self._cancels_before and kind is asyncio.CancelledError:
            raise TimeoutError from error

    @property
    def is_spent(self) -> bool:
        return time.monotonic() - self._started >= self.seconds and self._seconds_left() <= 0

    def fire(self) -> None:
        """Cancel the block at the loop's next turn, whatever time it has left."""
        if self._task:
            self._task.get_loop().call_soon(self._cancel)

    def hold(self) -> float:
        """Keep the limit from firing until `release` is given the returned time. The time between still counts."""
        (self._clock or self._new_clock()).hold(now := time.monotonic())
        return now

    def release(self, held_at: float) -> None:
        assert self._clock
        self._clock.release(held_at)
        if self._is_due:
            self.check()

    def excuse(self, since: float, until: float) -> None:
        """Give back a span of `time.monotonic()`."""
        if until > since:
            (self._clock or self._new_clock()).excuse(since, until)

    def stop(self) -> float:
        """Stop counting until `restart` is given the returned time."""
        return self.hold()

    def restart(self, stopped_at: float) -> None:
        self.excuse(stopped_at, time.monotonic())
        self.release(stopped_at)

    def stopped(self) -> "_Stopped":
        """Count none of the block's time."""
        return _Stopped(self)

    def check(self) -> None:
        """Fire if the time is up, or set a timer if it soon will be. Most limits never need a timer of their own."""
        self._is_due = bool(self._clock and self._clock.is_held)
        if self._task is None or self._is_due:
            return
        if (left := self._seconds_left()) <= 0:
            self.fire()
        elif left < 2 * _TICK:
            if self._timer:
                self._timer.cancel()
            self._timer = self._task.get_loop().call_later(left, self.check)
        else:
            self._ticker.limits[self] = time.monotonic() + left

    def _new_clock(self) -> Clock:
        self._clock = Clock()
        self._clock.start(self._started)
        return self._clock

    def _seconds_left(self) -> float:
        now = time.monotonic()
        if self._task and now - self._ticker.due > _STALL:  # this call has come before the late tick
            self._ticker.excuse_stall(now)
        return self.seconds - (self._clock or self._new_clock()).charged(now)

    def _cancel(self) -> None:
        if self._task and not self.has_fired:
            self.has_fired = True
            self._task.cancel()


class _Stopped:
    """A class, since a generator's context manager takes several times as long."""

    __slots__ = ("_at", "_limit")

    def __init__(self, limit: TimeLimit) -> None:
        self._limit = limit

    def __enter__(self) -> None:
        self._at = self._limit.stop()

    def __exit__(self, *error: object) -> None:
        self._limit.restart(self._at)


class _Ticker:
    """One timer for all of a loop's running limits. A tick that comes late shows that the worker stood still."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.limits: dict[TimeLimit, float] = {}
        """The earliest time at which each can run out."""
        self.due = math.inf
        self.thawed_at = -math.inf
        self._cpu = 0.0

    def excuse_stall(self, now: float) -> None:
        if now - self.due > max(_FREEZE, 10 * (time.process_time() - self._cpu)):  # rather than busy
            self.thawed_at = now
        for limit in self.limits:
            limit.excuse(self.due, now)
        self.due = now

    def schedule(self, now: float) -> None:
        self.due, self._cpu = now + _TICK, time.process_time()
        self.loop.call_later(_TICK, self._tick)

    def _tick(self) -> None:
        if (now := time.monotonic()) - self.due > _STALL:
            self.excuse_stall(now)
        self.due = math.inf
        if self.limits:
            self.schedule(now)
        soon = now + 2 * _TICK
        for limit in [limit for limit, earliest in self.limits.items() if earliest < soon]:
            limit.check()


def was_frozen_since(moment: float) -> bool:
    """Whether this process has been kept from running for seconds, as a suspended host is, since `moment`."""
    ticker, now = _this_thread.ticker, time.monotonic()
    if ticker is None:
        return False
    if now - ticker.due > _STALL:
        ticker.excuse_stall(now)
    return ticker.thawed_at > moment
