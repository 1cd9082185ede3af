"""How many rollouts and graders a worker runs: more than its defaults while rollouts wait in set-up or grading."""

import contextlib
import os
from collections import deque
from pathlib import Path

import psutil

from envserver.protocol.messages import HEARTBEAT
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
_LIGHT_CPU = 0.2
"""Cores. A worker that uses less, with its graders and children, is not what keeps a host busy."""
_LEAST_MEMORY = 0.25


class Slots:
    """Adds a slot for each rollout that is away from the engine, so that another can keep the engine busy.

    That helps only if those rollouts wait. If they compute, more of them would make each slower, and tests that have
    timers would fail. So the slots are given back when the host runs short. A limit that was set is never passed.
    """

    def __init__(self, options: WorkerOptions, host: "Host") -> None:
        self._options = options
        self._host = host
        self._extra = 0
        self._ended: deque[int] = deque([0], maxlen=_MOST_ADDED_WAIT + 1)
        self._cpu_seconds: deque[float] = deque(maxlen=_MOST_ADDED_WAIT + 1)

    @property
    def rollouts(self) -> int:
        return self._limit("concurrency", min(_MOST_ROLLOUTS, open_files.most_rollouts()))

    @property
    def graders(self) -> int:
        return self._limit("graders", _MOST_GRADERS)

    def beat(self, vitals: Vitals, ended: int, cpu_seconds: float, has_sandboxes: bool) -> None:
        """Take a heartbeat's measures. `ended` and `cpu_seconds` are totals, and the CPU of sandboxes is unknown."""
        self._ended.append(ended)
        self._cpu_seconds.append(cpu_seconds)
        away = sum(vitals.stages.get(stage, 0) for stage in _AWAY_FROM_ENGINE)
        wanted = min(away, ended - self._ended[0], _MOST_ROLLOUTS)
        computes = has_sandboxes or cpu_seconds - self._cpu_seconds[0] > _LIGHT_CPU * HEARTBEAT * len(self._cpu_seconds)
        is_busy = wanted and (
            (self._host.is_short_of_cpu() and computes) or vitals.cpu > _BUSY_CPU or self._host.is_short_of_memory()
        )
        self._extra = min(wanted, int(self._extra * _KEPT_WHEN_BUSY) if is_busy else self._extra + _STEP)

    def _limit(self, option: str, most: int) -> int:
        given: int = getattr(self._options, option)
        return given if option in self._options.model_fields_set else max(given, min(given + self._extra, most))


class Host:
    """The cores and the memory that this process may use: the machine's, and its container's under cgroup v2."""

    def __init__(self, control_group: Path = Path("/sys/fs/cgroup")) -> None:
        self._group = control_group
        self._throttled = 0

    def is_short_of_cpu(self) -> bool:
        """Return whether it has been, since the last call."""
        before = self._throttled
        with contextlib.suppress(OSError, KeyError):
            self._throttled = self._counters("cpu.stat")["nr_throttled"]
        try:
            loads = psutil.cpu_percent(percpu=True)
        except OSError:  # it has no descriptor left
            return True
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        own = [loads[core] for core in cores if core < len(loads)] or loads
        return self._throttled > before or sum(own) > 100 * _BUSY_CPU * len(own)

    def is_short_of_memory(self) -> bool:
        with contextlib.suppress(OSError, KeyError, ValueError):  # with no limit, the file says "max"
            limit, used = int((self._group / "memory.max").read_text()), self._counters("memory.stat")
            if used["anon"] + used["shmem"] > (1 - _LEAST_MEMORY) * limit:
                return True
        try:
            memory = psutil.virtual_memory()
        except OSError:
            return True
        return bool(memory.available < _LEAST_MEMORY * memory.total)

    def _counters(self, name: str) -> dict[str, int]:
        return {key: int(count) for key, count in map(str.split, (self._group / name).read_text().splitlines())}
