"""Finds a replica that has stopped making progress while the others go on, and takes its calls off it.

Silence alone proves nothing, since a healthy generation may take many minutes.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from envserver.workers.inference.pace import Pace
from envserver.workers.inference.replicas import Replica, Replicas

_SHORT_REPLY = 128
"""A replica is looked at once it has been silent for as long as this many tokens usually take."""
_STUCK_SESSIONS = 4
"""One group may well have long generations alone, so it takes the calls of several to accuse a replica."""


class StallFinder:
    def __init__(
        self,
        replicas: Replicas,
        pace: Pace,
        wait: float,
        probe: Callable[[Replica], Awaitable[bool]],
        is_sampling: Callable[[Replica, float], Awaitable[bool]],
    ) -> None:
        """`probe` asks for one token. `is_sampling` tells, within some seconds, if the engine says that it is busy."""
        self._replicas = replicas
        self._pace = pace
        self._wait = wait
        self._probe = probe
        self._is_sampling = is_sampling

    async def watch(self, replica: Replica) -> None:
        looked_at = 0.0
        while True:
            await asyncio.sleep(1)
            now, interval = time.monotonic(), min(10, max(1, self._pace.seconds(_SHORT_REPLY)))
            is_silent = not replica.down and now >= max(_oldest_call(replica), replica.answered_at) + interval
            replica.needs_call = is_silent and len(_unanswered(replica, now)) < _STUCK_SESSIONS
            if not is_silent or now < looked_at + interval:
                continue
            if self._swallows_calls(replica):
                self._replicas.set_trouble(replica, "stalled")
                replica.drop_calls()
            elif await self._is_frozen(replica):
                self._replicas.give_up_on(replica)
                replica.drop_calls()
            looked_at = time.monotonic()

    def _swallows_calls(self, replica: Replica) -> bool:
        """Whether the calls sent to it since its last answer have taken far longer than any call does elsewhere."""
        now, others = time.monotonic(), self._others(replica)
        long_ago = now - max(self._wait / 2, 4 * self._pace.longest_call)
        return (
            now >= max(_oldest_call(replica), replica.answered_at) + self._wait
            and len(_unanswered(replica, long_ago)) >= (1 if replica.trouble else _STUCK_SESSIONS)
            and any(other.answered_at > replica.answered_at for other in others)
            and any(_oldest_call(other) > long_ago for other in others)
        )

    async def _is_frozen(self, replica: Replica) -> bool:
        """Whether it samples nothing, not even one token for a probe, both before and after another is seen to."""
        began, half = time.monotonic(), self._wait / 2
        probe = asyncio.ensure_future(self._probe(replica))
        try:
            await asyncio.wait([probe], timeout=half)
            if probe.done() or replica.answered_at > began or not await self._another_goes_on(replica, began):
                return False
            # A probe queues behind the generations of a full engine.
            is_busy, _ = await asyncio.gather(self._is_sampling(replica, half), asyncio.wait([probe], timeout=half))
            return not (is_busy or probe.done() or replica.answered_at > began) and bool(self._others(replica))
        finally:
            probe.cancel()

    async def _another_goes_on(self, replica: Replica, since: float) -> bool:
        others = self._others(replica)
        if not others or any(other.answered_at > since for other in others):
            return bool(others)
        probes = [asyncio.ensure_future(self._probe(other)) for other in others]
        try:
            await asyncio.wait(probes, timeout=self._wait / 2, return_when=asyncio.FIRST_COMPLETED)
            return any(probe.done() and probe.result() for probe in probes)
        finally:
            for probe in probes:
                probe.cancel()

    def _others(self, replica: Replica) -> list[Replica]:
        return [other for other in self._replicas.all if other is not replica and not other.down and not other.trouble]


def _oldest_call(replica: Replica) -> float:
    return next((began for began, _ in replica.calls.values()), float("inf"))


def _unanswered(replica: Replica, until: float) -> set[str]:
    """Return the sessions of the calls that went to it between its last answer and `until`."""
    return {session for began, session in replica.calls.values() if replica.answered_at < began <= until}
