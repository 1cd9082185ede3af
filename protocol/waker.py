"""Lets the socket's thread wake a caller that is waiting for results."""

import asyncio
import contextlib
import queue


class Waker:
    def __init__(self) -> None:
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()

    def wake(self) -> None:
        self._wakes.put(None)

    def wait(self) -> None:
        self._wakes.get()


class AsyncWaker:
    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._woken = asyncio.Event()

    def wake(self) -> None:
        if self._loop:
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                self._loop.call_soon_threadsafe(self._woken.set)

    async def wait(self) -> None:
        """Waits for `wake`. The first call returns at once, since an earlier wake had no loop to go to."""
        if self._loop:
            await self._woken.wait()
            self._woken.clear()
        self._loop = asyncio.get_running_loop()
