"""Calls an author's code so that it cannot block the event loop, outlive its caller, or raise an untyped error."""

import asyncio
import contextlib
import ctypes
import inspect
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

from envserver.workers.errors import RolloutFault

_abandoned: dict[threading.Thread, float] = {}


class _Interrupted(BaseException):
    """Raised inside a thread whose caller has stopped waiting."""


def explain(error: BaseException) -> str:
    """One line: the exception, the author's line that led to it, and where it was raised if that is elsewhere."""
    while isinstance(error, BaseExceptionGroup):  # a task group's own text names no cause
        error = error.exceptions[0]
    if isinstance(error, SyntaxError) and error.filename:  # its file never ran, so it has no frame
        return f"{type(error).__name__}: {error.msg} ({Path(error.filename).name}:{error.lineno})"
    text = " ".join("".join(traceback.format_exception_only(error)).split())
    frames = list(traceback.walk_tb(error.__traceback__))
    if not frames:
        return text
    # The author's code is the first that envserver called, and the files beside it.
    called = [(Path(frame.f_code.co_filename), line) for frame, line in frames if not _is_machinery(frame)]
    authors = [(file, line) for file, line in called if file.parent == called[0][0].parent]
    raised = Path(frames[-1][0].f_code.co_filename), frames[-1][1]
    places = [f"{file.name}:{line}" for file, line in dict.fromkeys([*authors[-1:], raised])]
    return f"{text} ({', raised in '.join(places)})"


def _is_machinery(frame: FrameType) -> bool:
    """Whether it is Python's, the event loop's or envserver's. A built-in taskset counts as an author's."""
    module: str = getattr(frame.f_globals.get("__spec__"), "name", "")
    top = module.partition(".")[0]
    is_ours = top == "envserver" and not module.startswith("envserver.tasksets.")
    return is_ours or top == "uvloop" or top in sys.stdlib_module_names


class Blame:
    """Turns whatever its block raises into `fault`, unless it already has a type, or the task is being cancelled."""

    def __init__(self, fault: type[RolloutFault], what: str) -> None:
        self._fault = fault
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None or isinstance(error, RolloutFault | GeneratorExit):
            return
        if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
            return
        if faults := _faults_in(error):  # a task group must not turn a lost sandbox into the author's or policy's error
            fault = min(faults, key=lambda each: each.may_be_provoked)
            raise fault from fault.__cause__
        raise self._fault(f"{self._what} raised {explain(error)}") from error


def _faults_in(error: BaseException) -> list[RolloutFault]:
    if isinstance(error, BaseExceptionGroup):
        return [fault for each in error.exceptions for fault in _faults_in(each)]
    return [error] if isinstance(error, RolloutFault) else []


async def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Awaits an async function. A plain one gets a thread, which is interrupted if the caller is cancelled."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    outcome: Future[tuple[Any, BaseException | None]] = Future()

    def work() -> None:
        with contextlib.suppress(_Interrupted):
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result((function(*arguments), None))
                except _Interrupted:
                    raise
                except BaseException as error:  # as a value: a future refuses StopIteration and obeys SystemExit
                    outcome.set_result((None, error))

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        value, error = await asyncio.wrap_future(outcome)
    except asyncio.CancelledError:
        if outcome.running():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Interrupted)
            )
            _abandoned[thread] = time.monotonic()
        raise
    if error is not None:
        raise error
    return await value if inspect.isawaitable(value) else value


def longest_stuck() -> float:
    """Return the most seconds that an interrupted thread has stayed in native code. Only a restart can end one."""
    for thread in [thread for thread in _abandoned if not thread.is_alive()]:
        del _abandoned[thread]
    return time.monotonic() - min(_abandoned.values()) if _abandoned else 0.0
