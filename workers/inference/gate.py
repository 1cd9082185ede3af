"""Holds a worker's model calls while the trainer changes the weights, and knows which version they then meet."""

import asyncio
import time
from collections.abc import Callable

from envserver.protocol.policy import PolicyState


class PolicyGate:
    def __init__(self) -> None:
        self.policy = PolicyState()
        self.calls_open = 0
        self.on_drained: Callable[[], None] = lambda: None
        self._resumed = asyncio.Event()
        self._paused_at = 0.0
        self._paused_before = 0.0

    @property
    def seconds_paused(self) -> float:
        return self._paused_before + (time.monotonic() - self._paused_at if self.policy.paused else 0.0)

    def obey(self, policy: PolicyState) -> None:
        self._paused_before, self._paused_at = self.seconds_paused, time.monotonic()
        self.policy = policy
        if policy.paused:
            self._resumed.clear()
        else:
            self._resumed.set()

    async def resumed(self) -> None:
        while self.policy.paused:
            await self._resumed.wait()

    def __enter__(self) -> None:
        """Counts a call as open. There must be no await between finding the gate open and this."""
        self.calls_open += 1

    def __exit__(self, *_: object) -> None:
        self.calls_open -= 1
        if self.policy.paused and not self.calls_open:
            self.on_drained()
