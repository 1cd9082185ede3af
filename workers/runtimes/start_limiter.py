"""Limits how many sandboxes of one runtime a worker starts at once, and how many a second."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from envserver.workers.runtimes.base import Runtime, RuntimeConfig

_Key = tuple[asyncio.AbstractEventLoop, type[Runtime]]  # a worker has one event loop


class StartLimiter:
    """Queues the starts of all of a worker's pools of one runtime, since they draw on one provider's quota.

    If the pools' options differ, the lowest limit that was set applies. A default never overrides a set limit.
    """

    def __init__(self, key: _Key) -> None:
        self._key = key
        self._configs: list[RuntimeConfig] = []
        self._queue = asyncio.Lock()
        self._slot_freed = asyncio.Event()
        self._starting = 0
        self._next_start = 0.0

    @classmethod
    def join(cls, runtime: type[Runtime], config: RuntimeConfig) -> "StartLimiter":
        """Return this worker's limiter for `runtime`, which obeys `config` too until `leave` is called."""
        key = (asyncio.get_running_loop(), runtime)
        limiter = _limiters.setdefault(key, cls(key))
        limiter._configs.append(config)
        return limiter

    def leave(self, config: RuntimeConfig) -> None:
        self._configs = [other for other in self._configs if other is not config]
        if not self._configs:
            del _limiters[self._key]

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Wait until a sandbox may start, and count it as starting until the block ends."""
        async with self._queue:
            while self._starting >= self._most_at_once():
                self._slot_freed.clear()
                await self._slot_freed.wait()
            if rates := [config.starts_per_second for config in self._configs if config.starts_per_second]:
                await asyncio.sleep(max(0.0, self._next_start - time.monotonic()))
                self._next_start = time.monotonic() + 1 / min(rates)
            self._starting += 1
        try:
            yield
        finally:
            self._starting -= 1
            self._slot_freed.set()

    def _most_at_once(self) -> int:
        chosen = [config for config in self._configs if "concurrent_starts" in config.model_fields_set]
        return min(config.concurrent_starts for config in chosen or self._configs)


_limiters: dict[_Key, StartLimiter] = {}
