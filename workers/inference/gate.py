"""Holds a worker's model calls while the trainer changes the weights, and knows which version they then meet."""

import asyncio
from collections.abc import Callable

from envserver.protocol.policy import PolicyState
from envserver.workers.timing.time_limit import TimeLimit


class PolicyGate:
    def __init__(self) -> None:
        self.policy = PolicyState()
        self.on_drained: Callable[[], None] = lambda: None
        self._resumed = asyncio.Event()
        self._open: dict[object, TimeLimit] = {}
        self._frozen_at: dict[object, float] = {}

    @property
    def calls_open(self) -> int:
        return len(self._open)

    def obey(self, policy: PolicyState) -> None:
        """Take on the trainer's latest state. An engine may freeze open calls in a pause, so their limits stop."""
        if policy.paused and not self.policy.paused:
            self._resumed.clear()
            self._frozen_at = {call: limit.stop() for call, limit in self._open.items()}
        elif not policy.paused:
            self._resumed.set()
            while self._frozen_at:
                call, since = self._frozen_at.popitem()
                self._open[call].restart(since)
        self.policy = policy

    async def resumed(self) -> None:
        while self.policy.paused:
            await self._resumed.wait()

    def enter(self, limit: TimeLimit) -> object:
        """Count a call as open, and return its key for `leave`. No await may come after finding the gate open."""
        self._open[call := object()] = limit
        return call

    def leave(self, call: object) -> None:
        limit = self._open.pop(call)
        if self.policy.paused:
            limit.restart(self._frozen_at.pop(call))
            if not self._open:
                self.on_drained()
