"""Keeps one kind of sandbox started ahead of need: more when rollouts wait for starts, fewer when some go unused."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from envserver.workers.runtimes.base import Runtime, RuntimeConfig

Start = asyncio.Task[Runtime]

_LONGEST_IDLE = 60.0
_SHARE_OF_LEASE = 0.1  # an older sandbox is replaced, so that a rollout has most of the lease


class WarmSandboxes:
    def __init__(self, config: RuntimeConfig, begin: Callable[[], Start], abandon: Callable[[Start], None]) -> None:
        self.is_recurring = False
        """Whether a sandbox has been given back. Until then, all the demand may be one batch that no other follows."""
        self._config, self._begin, self._abandon = config, begin, abandon
        self._wanted = config.warm
        self._starts: deque[tuple[float, Start]] = deque()  # the oldest comes first
        self._loop = asyncio.get_running_loop()
        self._shrinking: asyncio.TimerHandle | None = None
        self._refill()

    def take(self) -> Start | None:
        """Return a start that has finished or is under way, and have it replaced."""
        taken, has_failed = None, False
        while self._starts and not taken:
            began, start = self._starts.popleft()
            if start.done() and start.exception():
                has_failed = True
            elif time.monotonic() - began > self._config.lease * _SHARE_OF_LEASE:
                self._abandon(start)
            else:
                taken = start
        if has_failed:  # more starts would only add to the provider's trouble
            self._wanted = self._config.warm
        elif self.is_recurring and not (taken and taken.done()) and self._wanted < self._config.most_warm:
            self._wanted += 1
        self._loop.call_soon(self._refill)  # after the caller's own start, if it needs one
        return taken

    def close(self) -> None:
        """Start no more. The pool destroys those that there are."""
        self._wanted = 0
        self._starts.clear()
        if self._shrinking:
            self._shrinking.cancel()

    def _refill(self) -> None:
        while len(self._starts) < self._wanted:
            self._starts.append((time.monotonic(), self._begin()))
        if len(self._starts) > self._config.warm and not self._shrinking:
            self._shrinking = self._loop.call_later(self._starts[0][0] + _LONGEST_IDLE - time.monotonic(), self._shrink)

    def _shrink(self) -> None:
        self._shrinking = None
        while len(self._starts) > self._config.warm and time.monotonic() - self._starts[0][0] >= _LONGEST_IDLE:
            self._abandon(self._starts.popleft()[1])
            self._wanted = max(self._config.warm, self._wanted - 1)
        self._refill()
