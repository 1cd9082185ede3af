"""Runs plain reward functions in forked processes, where a spin, a crash or a held GIL costs one call.

A template process is forked once the tasksets are loaded and before any thread starts. Graders are forked from it on
demand, so they share its memory and start in a millisecond.

Waking a process costs more than most rewards do, so calls of a function that was quick last time gather, and go to one
grader together. If one of them turns out slow, those behind it are taken back.
"""

import asyncio
import gc
import os
import pickle
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from envserver.workers.authoring.rollout import Rollout, record_of
from envserver.workers.errors import HostError, ScoringError, provoked
from envserver.workers.scoring.grader_handle import Call, Grader
from envserver.workers.scoring.grader_process import Functions, as_list, run_template
from envserver.workers.user_code import explain

_QUICK = 0.0005
_FULL_BATCH = 32
_CHECK_EVERY = 0.01
_STALL = 0.5
"""Seconds by which a check must be late for the host, and so the graders too, to count as having stood still."""
_SLOW_CALL = 0.05
"""Seconds for which a call may wait behind others in a batch, or with no grader finishing, before it gets its own."""
_ENDED_AT_ONCE = 4
"""Ending a grader looks through all processes for its children, which holds up the event loop."""


class Graders:
    def __init__(self, functions: Functions, most: int) -> None:
        """Forks the template, if there is anything to run in it."""
        self._numbers = {function: number for number, function in enumerate(functions)}
        self._most = most
        self._closed = False
        self._lost_cpu_seconds = 0.0
        self._all: dict[Grader, asyncio.Task[None]] = {}
        self._idle: list[Grader] = []
        self._quick: set[Callable[..., Any]] = set()
        self._gathered: list[Call] = []
        self._has_batch: Grader | None = None
        self._singles: deque[Call] = deque()
        self._last_progress = self._checked_at = 0.0
        self._dispatching: asyncio.Handle | None = None
        self._checking: asyncio.TimerHandle | None = None
        if functions:
            self._template, theirs = socket.socketpair()
            gc.freeze()  # or a collection in a child would copy every shared page
            if os.fork() == 0:
                self._template.close()
                run_template(theirs, functions)
            theirs.close()

    def close(self) -> None:
        """Calls that are open, or that come later, fail."""
        self._closed = True
        self._idle.clear()
        for grader in self._all:
            grader.kill()
        if self._numbers:
            self._template.close()

    @property
    def cpu_seconds(self) -> float:
        """What all graders have used so far, with the programs that they have run."""
        return self._lost_cpu_seconds + sum(grader.cpu_seconds for grader in self._all)

    def resize(self, most: int) -> None:
        """Start no call while `most` graders are busy, and end a few of the idle ones above that number."""
        self._most = most
        for _ in range(min(len(self._all) - most, len(self._idle), _ENDED_AT_ONCE)):
            self._idle.pop(0).kill()

    async def call(
        self, function: Callable[..., Any], task: Any, given: Rollout | list[Rollout], timeout: float
    ) -> Any:
        """Return `function(task, given)`, with the info and credit that it added. Raise TimeoutError when late."""
        try:
            request = pickle.dumps((self._numbers[function], task, given), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            problem = f"its task or state cannot be copied to a grader process ({error}); make it async"
            raise ScoringError(f"{function.__name__} is a plain method, and {problem}", retryable=False) from None
        loop = asyncio.get_running_loop()
        call = Call(function, request, timeout, loop.create_future())
        (self._gathered if function in self._quick else self._singles).append(call)
        self._dispatching = self._dispatching or loop.call_soon(self._dispatch)
        if self._checking is None:
            self._last_progress = self._checked_at = time.monotonic()  # however long the graders sat idle
            self._checking = loop.call_later(_CHECK_EVERY, self._check)
        answer = await call.answer
        try:
            value, failure, added, seconds = pickle.loads(answer)
        except Exception as error:
            problem = f"cannot be copied from a grader process: {explain(error)}"
            raise ScoringError(f"what {function.__name__} gave, or added to info, {problem}") from None
        if seconds < _QUICK:
            self._quick.add(function)
        else:
            self._quick.discard(function)
        if isinstance(failure, HostError):
            raise failure
        if failure:
            raise ScoringError(f"{function.__name__} raised {failure}")
        for rollout, (info, credits) in zip(as_list(given), added, strict=True):
            rollout.info.update(info)
            record_of(rollout).credits += credits
        return value

    @property
    def _batch_is_due(self) -> bool:
        return len(self._gathered) >= (_FULL_BATCH if self._has_batch else 1)

    @property
    def _has_room(self) -> bool:
        return len(self._idle) > max(0, len(self._all) - self._most)

    def _dispatch(self) -> None:
        self._dispatching = None
        while self._has_room and self._batch_is_due:
            batch, self._gathered = self._gathered[:_FULL_BATCH], self._gathered[_FULL_BATCH:]
            if batch := [call for call in batch if not call.answer.done()]:
                self._has_batch = self._idle.pop()
                self._has_batch.run(batch)
        while self._has_room and self._singles:
            if not (call := self._singles.popleft()).answer.done():
                self._idle.pop().run([call])
        if not self._all:
            self._grow()

    def _check(self) -> None:
        now = time.monotonic()
        if (stood_still := now - self._checked_at - _STALL) > 0:
            for grader in self._all:
                grader.excuse(stood_still)
        self._checked_at = now
        if self._closed:
            for call in self._waiting():
                call.answer.set_exception(provoked(ScoringError("the graders have been closed"), False))
            self._singles.clear()
            self._gathered.clear()
        for grader in self._all:
            if grader.calls and now - grader.sent_at > _SLOW_CALL:
                self._requeue(grader, grader.take_back())
                grader.check()
        self._dispatch()
        if len(self._all) < (os.cpu_count() or 1) or now - self._last_progress > _SLOW_CALL:
            self._grow()
        goes_on = self._singles or self._gathered or any(grader.calls for grader in self._all)
        self._checking = asyncio.get_running_loop().call_later(_CHECK_EVERY, self._check) if goes_on else None

    def _grow(self) -> None:
        if len(self._all) < self._most and (self._singles or self._batch_is_due) and not self._closed:
            self._last_progress = time.monotonic()
            grader = Grader(self._freed, self._lost)
            self._all[grader] = asyncio.create_task(self._fork(grader))

    async def _fork(self, grader: Grader) -> None:
        try:
            await grader.fork(self._template)
        except OSError as error:
            del self._all[grader]
            self._could_not_start(str(error))

    def _could_not_start(self, reason: str) -> None:
        """Fails one call a try, so that none waits for ever."""
        for call in self._waiting()[:1]:
            call.answer.set_exception(provoked(ScoringError(f"a grader process cannot be started: {reason}"), False))

    def _waiting(self) -> list[Call]:
        return [call for call in (*self._singles, *self._gathered) if not call.answer.done()]

    def _freed(self, grader: Grader) -> None:
        if self._closed:  # it was being forked then
            grader.kill()
            return
        self._last_progress = time.monotonic()
        self._requeue(grader, [])
        self._idle.append(grader)
        self._dispatch()

    def _lost(self, grader: Grader) -> None:
        del self._all[grader]
        self._lost_cpu_seconds += grader.cpu_seconds
        if grader in self._idle:
            self._idle.remove(grader)
        self._requeue(grader, [*grader.calls])
        if not grader.has_started:
            self._could_not_start("it ended at once")

    def _requeue(self, grader: Grader, unstarted: list[Call]) -> None:
        """Nothing waits for `grader` any longer."""
        self._singles.extendleft(reversed(unstarted))
        if grader is self._has_batch:
            self._has_batch = None
