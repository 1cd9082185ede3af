"""Frees failed and cancelled rollouts soon.

Their exceptions make reference cycles, and Python's collector counts objects, so it does not hurry for large ones.
"""

import asyncio
import gc
import time

_SHORTEST_WAIT = 0.1
_SHARE_OF_CPU = 0.05


class GcTimer:
    def __init__(self) -> None:
        self._wait = _SHORTEST_WAIT
        self._is_due = False

    def soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(self._wait, self._sweep)

    def _sweep(self) -> None:
        began = time.thread_time()
        gc.collect()
        self._wait = max(_SHORTEST_WAIT, (time.thread_time() - began) / _SHARE_OF_CPU)
        self._is_due = False
