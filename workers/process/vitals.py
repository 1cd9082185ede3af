"""How a worker process is doing, measured between heartbeats."""

import asyncio
import contextlib
import time

import psutil

from envserver.protocol.status import Vitals

_SAMPLE_INTERVAL = 0.1


class VitalsMeter:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._worst_lag = 0.0
        self._memory_mb = 0.0
        self._previous = time.monotonic(), time.process_time()

    async def watch_loop(self) -> None:
        while True:
            due = time.monotonic() + _SAMPLE_INTERVAL
            await asyncio.sleep(_SAMPLE_INTERVAL)
            self._worst_lag = max(self._worst_lag, time.monotonic() - due)

    def read(self) -> Vitals:
        (then, cpu_then), (now, cpu_now) = self._previous, (time.monotonic(), time.process_time())
        lag, self._worst_lag, self._previous = self._worst_lag, 0.0, (now, cpu_now)
        with contextlib.suppress(OSError, psutil.Error):  # it opens a file, and the heartbeat must go on without one
            self._memory_mb = self._process.memory_info().rss / 2**20
        return Vitals(lag, (cpu_now - cpu_then) / max(now - then, 0.5), self._memory_mb)
