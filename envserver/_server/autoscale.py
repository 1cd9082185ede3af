"""Decides when a pool should have one worker more, or one fewer."""

from collections.abc import Collection

from envserver._broker import diagnosis
from envserver._broker.state import BrokerState, Worker

_PRESSURE_WAIT = 2.0


class Autoscaler:
    def __init__(self, least: int, most: int, idle_wait: float, tasksets: Collection[str] = ()) -> None:
        self._tasksets = frozenset(tasksets)
        """Those of its pool. With none, it looks at all."""
        self._least = least
        self._most = most
        self._idle_wait = idle_wait
        self._pressed_for = 0.0
        self._spare_for = 0.0

    def change(self, state: BrokerState, size: int, elapsed: float) -> int:
        """Returns the number of workers to add: 1, 0 or -1."""
        serving = diagnosis.phase(state) == "serving" or (not size and not state.draining)
        own = self._tasksets
        workers = [
            w for w in state.workers.values() if w.generation == state.generation and (not own or own & w.tasksets)
        ]
        waiting = [*(lane.taskset for lane in state.lanes.values()), *(job.run.taskset for job in state.suspects)]
        queued, running = any(not own or name in own for name in waiting), sum(worker.running for worker in workers)
        limited = any(
            w.running_by_taskset[name] >= most for w in workers for name, most in w.limits.items() if name in waiting
        )
        # Not merely held back by a slow client.
        full = queued and (limited or running >= sum(worker.capacity for worker in workers) // 2)
        pressed = serving and not state.policy.paused and (full or (running > 0 and diagnosis.are_saturated(workers)))
        others = len(workers) - 1
        spare = not queued and _load(workers) <= others / 2
        self._pressed_for = self._pressed_for + elapsed if pressed else 0.0
        self._spare_for = self._spare_for + elapsed if spare and not pressed else 0.0
        if self._pressed_for >= _PRESSURE_WAIT and size < self._most:
            self._pressed_for = 0.0
            return 1
        if self._spare_for > self._idle_wait and size > self._least:
            self._spare_for = 0.0
            return -1
        return 0


def _load(workers: list[Worker]) -> float:
    """Returns how many workers' worth of capacity or of CPU, whichever is more, the running rollouts take."""
    if not any(worker.running for worker in workers):
        return 0.0
    return max(
        sum(worker.running / worker.capacity for worker in workers), sum(worker.vitals.cpu for worker in workers)
    )
