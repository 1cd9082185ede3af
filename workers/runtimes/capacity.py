"""Makes a pool's starts wait while its provider has no room, as under a full quota."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sized

import structlog

from envserver.workers.errors import SandboxError
from envserver.workers.runtimes.base import NoCapacity, Runtime

log = structlog.get_logger()

_TURN = 0.05  # time for one try to be refused, before the next is made
_PAUSE = 0.5
_QUIET = 60.0
_DEADLOCK = 30.0
_CEILING_LASTS = 3600.0


class Capacity:
    """Lets waiting starts take turns at asking the provider, so that it is not flooded.

    A rollout that holds one sandbox and wants a second, to grade in, goes first. If such rollouts hold all the room,
    one of them gives up, and the pool then keeps room for one second sandbox.
    """

    def __init__(self, live: Sized, longest_wait: float) -> None:
        self._live = live
        self._longest_wait = longest_wait
        self._turn = asyncio.Lock()
        self._refused_at = self._started_at = self._ceiling_ends = -math.inf
        self._ceiling = 0
        self._seconds_waiting = 0

    async def start(self, attempt: Callable[[], Awaitable[Runtime]], is_second: bool) -> Runtime:
        began = time.monotonic()
        self._seconds_waiting += is_second
        try:
            while True:
                await self._wait_for_turn(is_second)
                try:
                    runtime = await attempt()
                except NoCapacity as refusal:
                    self._note(refusal, began, is_second)
                else:
                    self._started_at = time.monotonic()
                    return runtime
        finally:
            self._seconds_waiting -= is_second

    async def _wait_for_turn(self, is_second: bool) -> None:
        while True:
            if self._turn.locked() or time.monotonic() < self._refused_at + _PAUSE:
                async with self._turn:
                    await asyncio.sleep(_TURN)
                    await asyncio.sleep(max(0.0, self._refused_at + _PAUSE - time.monotonic()))
            if is_second or not self._must_leave_room():
                return
            while self._must_leave_room():
                await asyncio.sleep(_PAUSE)

    def _must_leave_room(self) -> bool:
        now = time.monotonic()
        if self._seconds_waiting and now < self._refused_at + _QUIET:
            return True
        return now < self._ceiling_ends and len(self._live) >= self._ceiling

    def _note(self, refusal: NoCapacity, began: float, is_second: bool) -> None:
        """Record a refusal. Raise SandboxError if this start should wait no longer."""
        now = time.monotonic()
        if now > self._refused_at + _QUIET:
            log.warning("waiting for room for sandboxes", reason=str(refusal))
        self._refused_at = now
        if now > began + self._longest_wait:
            raise SandboxError(f"no room for a sandbox in {self._longest_wait:g} s: {refusal}", retryable=False)
        if is_second and self._seconds_waiting >= len(self._live) and now > max(began, self._started_at) + _DEADLOCK:
            self._ceiling, self._ceiling_ends = max(1, len(self._live) - 1), now + _CEILING_LASTS
            self._started_at = now  # the others wait on, for the room that this one frees
            raise SandboxError(f"rollouts that each want a second sandbox hold all the room: {refusal}")
