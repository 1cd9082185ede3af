"""Decides when a pool should have one worker more, or one fewer."""

from envserver._broker import diagnosis
from envserver._broker.state import BrokerState

_PRESSURE_WAIT = 2.0


class Autoscaler:
    def __init__(self, least: int, most: int, idle_wait: float) -> None:
        self._least = least
        self._most = most
        self._idle_wait = idle_wait
        self._pressed_for = 0.0
        self._spare_for = 0.0

    def change(self, state: BrokerState, size: int, elapsed: float) -> int:
        """Returns the number of workers to add: 1, 0 or -1."""
        serving = diagnosis.phase(state) == "serving" or (not size and not state.draining)
        full = state.queued > 0 and state.running >= state.capacity // 2  # not merely held back by a slow client
        pressed = (
            serving
            and not state.policy.paused
            and (full or (state.running > 0 and diagnosis.workers_are_saturated(state)))
        )
        others = len(state.workers) - 1
        spare = not state.queued and _load(state) <= others / 2
        self._pressed_for = self._pressed_for + elapsed if pressed else 0.0
        self._spare_for = self._spare_for + elapsed if spare and not pressed else 0.0
        if self._pressed_for >= _PRESSURE_WAIT and size < self._most:
            self._pressed_for = 0.0
            return 1
        if self._spare_for > self._idle_wait and size > self._least:
            self._spare_for = 0.0
            return -1
        return 0


def _load(state: BrokerState) -> float:
    """Returns how many workers' worth of capacity or of CPU, whichever is more, the running rollouts take."""
    if not state.running:
        return 0.0
    workers = state.workers.values()
    return max(
        sum(worker.running / worker.capacity for worker in workers), sum(worker.vitals.cpu for worker in workers)
    )
