"""Bounds how far quick groups may overtake slow ones."""

import heapq

from envserver.protocol.output import RolloutOutput
from envserver.protocol.stream import start_order


class OvertakingWindow:
    """Holds a finished group back while one that started more than `window` groups before it is still running."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._oldest_running = 0
        self._finished: set[int] = set()
        """The groups after `_oldest_running` that have finished."""
        self._held: list[tuple[int, list[RolloutOutput]]] = []

    def add(self, group: list[RolloutOutput]) -> None:
        heapq.heappush(self._held, (order := start_order(group[0]), group))
        self._finished.add(order)
        while self._oldest_running in self._finished:
            self._finished.remove(self._oldest_running)
            self._oldest_running += 1

    def release(self) -> list[RolloutOutput] | None:
        """Returns the oldest finished group, if it may go."""
        if self._held and self._held[0][0] <= self._oldest_running + self._window:
            return heapq.heappop(self._held)[1]
        return None
