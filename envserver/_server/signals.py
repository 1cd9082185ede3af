"""The first SIGTERM or SIGINT drains, and a second stops at once."""

import asyncio
import signal
import time
from collections.abc import Callable

import structlog

log = structlog.get_logger()

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Signals:
    def __enter__(self) -> "Signals":
        self._count = 0
        self._first = asyncio.Event()
        for number in _SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._received)
        return self

    def __exit__(self, *_: object) -> None:
        for number in _SIGNALS:
            asyncio.get_running_loop().remove_signal_handler(number)

    async def first(self) -> None:
        await self._first.wait()

    async def drain(self, finished: Callable[[], bool], longest: float) -> None:
        log.info("draining; a second signal stops at once")
        deadline = time.monotonic() + longest
        while self._count < 2 and not finished() and time.monotonic() < deadline:
            await asyncio.sleep(0.05)

    def _received(self) -> None:
        self._count += 1
        self._first.set()
