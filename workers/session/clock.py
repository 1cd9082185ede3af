"""The policy's time limit, which must not punish it for anybody else's slowness."""

import asyncio
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager


class Clock:
    """Stops the harness when its time is up, though never during a model call.

    Only a call's end shows whose time it was: a finished generation is the policy's, and a hang is refunded.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = float("inf")
        self._holds = 0
        self._scope: asyncio.Timeout | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._refunded_until = 0.0

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self._deadline

    async def limit(self, harness: Awaitable[None]) -> bool:
        """Runs `harness`, and says whether it ended by itself."""
        self._deadline = time.monotonic() + self._seconds
        try:
            async with asyncio.timeout(None) as scope:
                self._scope = scope
                self._timer = asyncio.get_running_loop().call_later(self._seconds, self._check)
                await harness
        except TimeoutError:
            if not scope.expired():
                raise
        finally:
            self._scope = None
            if self._timer:
                self._timer.cancel()
        return not scope.expired()

    def interrupt(self) -> None:
        if self._scope and not self._scope.expired():
            self._scope.reschedule(0)

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """None of the block's time is the policy's."""
        began = time.monotonic()
        self.hold()
        try:
            yield
        finally:
            self.refund(began, time.monotonic())
            self.release()

    def hold(self) -> None:
        self._holds += 1

    def release(self) -> None:
        self._holds -= 1
        if self._timer is None:
            self._check()

    def refund(self, since: float, until: float) -> None:
        """Gives back a span of `time.monotonic()`, once, however many calls waited through it."""
        self._deadline += max(0.0, until - max(since, self._refunded_until))
        self._refunded_until = max(until, self._refunded_until)

    def _check(self) -> None:
        self._timer = None
        if self._scope is None or self._holds:
            return
        if self.expired:
            self.interrupt()
        else:
            self._timer = asyncio.get_running_loop().call_later(self._deadline - time.monotonic(), self._check)
