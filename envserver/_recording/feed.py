"""The broker's side of `serve --record`. It reads no result and touches no disk: a child process does both."""

import asyncio
import contextlib
import sys
import zlib
from collections import Counter, deque
from collections.abc import Callable
from typing import Self

import msgspec
import structlog

from envserver._recording.parcels import LENGTH, Ending, Order, Parcel, Receipt, framed
from envserver.protocol import messages as wire
from envserver.protocol.status import RecordingStatus
from envserver.workers.errors import ConfigError

log = structlog.get_logger()

BACKLOG_BYTES = 64 << 20
"""Results that may wait for the disk. Failures may take it to twice that."""
_ENDING_BYTES = 512
"""About what an ending holds besides its payloads."""
_PARCEL_BYTES = 1 << 20
_PARCEL_SECONDS = 0.25
_RESTART_SECONDS = 2.0
_DISK_WAIT = 10.0
"""Seconds that starting and stopping wait for the recorder."""


class RecorderFeed:
    """Keeps a recorder running, and sends it the endings to save. What it has no room for is dropped and counted."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self.server_info: Callable[[], wire.ServerInfo | None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self.status = RecordingStatus(order.folder)
        self._input: asyncio.StreamWriter | None = None
        self._waiting: list[Ending] = []
        self._waiting_bytes = 0
        self._unanswered: deque[tuple[int, int]] = deque()
        """The rollouts and bytes of each parcel that has no receipt yet."""
        self._backlog = 0
        self._unreported: Counter[str] = Counter()
        self._sent_info: wire.ServerInfo | None = None
        self._opened: asyncio.Future[None] = self._loop.create_future()
        self._warned: set[str] = set()
        self._closing = False

    async def __aenter__(self) -> Self:
        """Raises ConfigError for a folder that cannot be used. A full or hung disk does not stop a server."""
        self._task = asyncio.create_task(self._keep_running())
        await asyncio.wait([self._opened], timeout=_DISK_WAIT)
        if self._opened.done():
            self._opened.result()
        self._opened.cancel()
        self._tick()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closing = True
        self._timer.cancel()
        if self._input:
            self._send()
            self._input.close()
            await asyncio.wait([self._task], timeout=_DISK_WAIT)
        self._task.cancel()
        await asyncio.wait([self._task])
        if self._waiting:
            self._drop("recorder_stopped", sum(ending.run.n for ending in self._waiting))
        log.info("recorded", folder=self.status.folder, saved=self.status.saved, dropped=self.status.dropped)

    def add(self, run: wire.Run, request: bytes, result: bytes | wire.Failed, failed: bool) -> None:
        # Each rollout of a group may come as a request of its own, so the choice rests on the group's name alone.
        in_share = zlib.crc32(run.group.encode()) < self._order.share * 2**32
        if not (in_share or failed):
            return
        if self._backlog >= BACKLOG_BYTES * (2 if failed else 1):
            self._drop("slow_disk", run.n)
            self._report("the disk is slower than the rollouts")
            return
        size = _ENDING_BYTES + len(request) + (len(result) if isinstance(result, bytes) else 0)
        self._waiting.append(Ending(run, request, result, failed, in_share))
        self._waiting_bytes += size
        self._backlog += size
        if self._waiting_bytes >= _PARCEL_BYTES:
            self._send()

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_PARCEL_SECONDS, self._tick)
        if not self._unanswered:
            self._send()

    def _send(self) -> None:
        info = self.server_info()
        news = info if info != self._sent_info else None
        if not self._input or self._input.is_closing() or not (self._waiting or self._unreported or news):
            return
        self._input.write(framed(Parcel(self._waiting, dict(self._unreported), news)))
        self._unanswered.append((sum(ending.run.n for ending in self._waiting), self._waiting_bytes))
        self._waiting, self._waiting_bytes, self._unreported, self._sent_info = [], 0, Counter(), info

    def _drop(self, cause: str, rollouts: int) -> None:
        self._unreported[cause] += rollouts
        self.status.dropped[cause] = self.status.dropped.get(cause, 0) + rollouts

    def _report(self, problem: str | None) -> None:
        if problem and problem not in self._warned:
            self._warned.add(problem)
            log.warning("rollouts are not being recorded", reason=problem)
        self.status.problem = problem

    async def _keep_running(self) -> None:
        while not self._closing:
            try:
                await self._run_recorder()
            except ConfigError as error:
                if not self._opened.done():
                    self._opened.set_exception(error)
                    return
                self._report(str(error))
            except (OSError, EOFError):
                if self._closing:
                    return
                self._report("the recorder stopped")
            await asyncio.sleep(_RESTART_SECONDS)

    async def _run_recorder(self) -> None:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", "envserver._recording", stdin=pipe, stdout=pipe, start_new_session=True
        )
        assert process.stdin and process.stdout
        try:
            process.stdin.write(framed(self._order))
            if (first := await _receipt(process.stdout)).refused:
                raise ConfigError(first.problem)
            self._take(first)
            self._input, self._sent_info = process.stdin, None
            if not self._opened.done():
                self._opened.set_result(None)
            while True:
                self._take(await _receipt(process.stdout))
                self._backlog -= self._unanswered.popleft()[1]
        finally:
            self._input = None
            process.stdin.close()
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            while self._unanswered:
                rollouts, size = self._unanswered.popleft()
                self._backlog -= size
                if rollouts:
                    self._drop("recorder_stopped", rollouts)
            with contextlib.suppress(TimeoutError):  # a process that waits for a hung disk outlives SIGKILL
                await asyncio.wait_for(process.wait(), _DISK_WAIT)

    def _take(self, receipt: Receipt) -> None:
        status = self.status
        status.saved += receipt.saved
        status.size = receipt.size
        status.dropped = dict(Counter(status.dropped) + Counter(receipt.dropped))
        if receipt.problem or receipt.saved:
            self._report(receipt.problem)


async def _receipt(output: asyncio.StreamReader) -> Receipt:
    (length,) = LENGTH.unpack(await output.readexactly(LENGTH.size))
    return msgspec.msgpack.decode(await output.readexactly(length), type=Receipt)
