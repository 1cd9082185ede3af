"""How many rollouts and graders a worker runs: more than its defaults while rollouts wait in set-up or grading."""

import contextlib
import os
from collections import deque
from collections.abc import Callable
from pathlib import Path

import psutil

from envserver.protocol.status import Vitals
from envserver.workers.config import WorkerOptions
from envserver.workers.process import open_files

_MOST_ROLLOUTS, _MOST_GRADERS = 1024, 256
_AWAY_FROM_ENGINE = ("setup", "finalize", "score")
_MOST_ADDED_WAIT = 30
"""Heartbeats. With no more extra slots than rollouts ended in this long, no queue gets longer by more than this."""
_STEP = 32
"""Slots added at a heartbeat. It takes a while for their load to show."""
_KEPT_WHEN_BUSY = 0.9
_BUSY_CPU = 0.9
_LEAST_MEMORY = 0.25


class Slots:
    """Adds a slot for each rollout that is away from the engine, so that another can keep the engine busy.

    That helps only if those rollouts wait. If they compute, more of them would make each slower, and tests that have
    timers would fail. So the slots are given back while the host is busy. A limit that was set is never passed.
    """

    def __init__(self, options: WorkerOptions, host_is_busy: Callable[[], bool] | None = None) -> None:
        self._options = options
        self._host_is_busy = host_is_busy or Host().is_busy
        self._extra = 0
        self._ended: deque[int] = deque([0], maxlen=_MOST_ADDED_WAIT + 1)

    @property
    def rollouts(self) -> int:
        return self._limit("concurrency", min(_MOST_ROLLOUTS, open_files.most_rollouts()))

    @property
    def graders(self) -> int:
        return self._limit("graders", _MOST_GRADERS)

    def beat(self, vitals: Vitals, ended: int) -> None:
        """Call it at each heartbeat, with the number of rollouts that the worker has ended so far."""
        self._ended.append(ended)
        away = sum(vitals.stages.get(stage, 0) for stage in _AWAY_FROM_ENGINE)
        wanted = min(away, ended - self._ended[0], _MOST_ROLLOUTS)
        is_busy = wanted and (self._host_is_busy() or vitals.cpu > _BUSY_CPU)
        self._extra = min(wanted, int(self._extra * _KEPT_WHEN_BUSY) if is_busy else self._extra + _STEP)

    def _limit(self, option: str, most: int) -> int:
        given: int = getattr(self._options, option)
        return given if option in self._options.model_fields_set else max(given, min(given + self._extra, most))


class Host:
    """The cores and the memory that this process may use: the machine's, and its container's under cgroup v2."""

    def __init__(self, control_group: Path = Path("/sys/fs/cgroup")) -> None:
        self._group = control_group
        self._throttled = 0

    def is_busy(self) -> bool:
        """Return whether memory is short, or CPU has been since the last call."""
        try:
            memory, loads = psutil.virtual_memory(), psutil.cpu_percent(percpu=True)
        except OSError:  # it has no descriptor left
            return True
        own = [loads[core] for core in os.sched_getaffinity(0) if core < len(loads)] or loads
        is_short = sum(own) > 100 * _BUSY_CPU * len(own) or memory.available < _LEAST_MEMORY * memory.total
        return self.container_is_busy() or is_short

    def container_is_busy(self) -> bool:
        before, is_short = self._throttled, False
        with contextlib.suppress(OSError, KeyError):
            self._throttled = self._counters("cpu.stat")["nr_throttled"]
        with contextlib.suppress(OSError, KeyError, ValueError):  # with no limit, the file says "max"
            limit, used = int((self._group / "memory.max").read_text()), self._counters("memory.stat")
            is_short = used["anon"] + used["shmem"] > (1 - _LEAST_MEMORY) * limit
        return is_short or self._throttled > before

    def _counters(self, name: str) -> dict[str, int]:
        return {key: int(count) for key, count in map(str.split, (self._group / name).read_text().splitlines())}
