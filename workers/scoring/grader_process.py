"""What runs in the forked processes: a template that forks graders, and a grader that answers calls in order."""

import contextlib
import io
import os
import pickle
import signal
import socket
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import psutil

from envserver.workers.authoring.rollout import Rollout, record_of
from envserver.workers.errors import HostError
from envserver.workers.runtimes.host_health import shortage_behind
from envserver.workers.user_code import explain

Functions = Sequence[Callable[..., Any]]

ANSWER_HEAD = struct.Struct("=Qdd")
"""An answer's size, and the CPU seconds used so far by its grader, and by the programs that the grader has run."""


def as_list(given: Rollout | list[Rollout]) -> list[Rollout]:
    return list(given) if isinstance(given, list) else [given]


def kill_descendants(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error, OSError):
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                child.kill()


def run_template(worker: socket.socket, functions: Functions) -> NoReturn:
    """Forks a grader for each connection and pipe of permits that the worker sends."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the graders
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a draining worker still has rollouts to score
        while descriptors := socket.recv_fds(worker, 1, 2)[1]:
            if os.fork() == 0:
                worker.close()
                _run_grader(socket.socket(fileno=descriptors[0]), io.FileIO(descriptors[1]), functions)
            for descriptor in descriptors:
                os.close(descriptor)
        kill_descendants(psutil.Process())
    finally:
        os._exit(0)


def take_permits(permits: io.FileIO, most: int) -> int:
    """Take up to `most` permits, and return how many there were.

    A grader reads one permit before each call after the first. The worker cancels the calls not yet started by taking
    the permits.
    """
    return len(permits.read(most) or b"")


def _run_grader(connection: socket.socket, permits: io.FileIO, functions: Functions) -> NoReturn:
    def send(answer: bytes) -> None:
        used = os.times()
        head = ANSWER_HEAD.pack(len(answer), time.process_time(), used.children_user + used.children_system)
        connection.sendall(head + answer)

    def disown() -> None:
        """A reward's forked child must not answer calls, nor hide this process's end by holding its socket open."""
        if not permits.closed:
            permits.close()
            os.close(connection.detach())

    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, lambda *_: None)  # unlike SIG_IGN, not passed on to programs that it starts
        connection.set_inheritable(False)
        os.set_inheritable(permits.fileno(), False)
        os.register_at_fork(after_in_child=disown)
        send(b"%d" % (pid := os.getpid()))
        batches = connection.makefile("rb")
        while True:
            for request in pickle.load(batches):
                answer = _grade(request, functions, pid)
                may_go_on = take_permits(permits, 1)  # once the answer is out, a permit may be the next batch's
                send(answer)
                if not may_go_on:
                    break
    finally:
        os._exit(0)


def _grade(request: bytes, functions: Functions, grader_pid: int) -> bytes:
    """Run one call. Return its value or failure, the info and credit added to each rollout, and its seconds."""
    began = time.perf_counter()
    try:
        number, task, given = pickle.loads(request)
        before = [(rollout, dict(rollout.info), len(record_of(rollout).credits)) for rollout in as_list(given)]
        value = functions[number](task, given)
        added = [
            (
                {key: item for key, item in rollout.info.items() if key not in old or old[key] is not item},
                record_of(rollout).credits[credits:],
            )
            for rollout, old, credits in before
        ]
        return pickle.dumps((value, None, added, time.perf_counter() - began))
    except BaseException as error:
        if os.getpid() != grader_pid:  # a child that the reward forked, and whose exit code it may read
            code = (error.code or 0) if isinstance(error, SystemExit) else 1
            os._exit(code if isinstance(code, int) else 1)
        failure = HostError(shortage) if (shortage := shortage_behind(error)) else explain(error)
        return pickle.dumps((None, failure, [], time.perf_counter() - began))
