"""A server with a worker of its own, a second host with another, three replicas, and the ways in which each fails."""

import asyncio
import contextlib
import itertools
import os
import random
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.chaos.engines import Replica, Spoiler, Weights
from benchmarks.chaos.trainers import Trainer
from tests.support.engine import Fail, HalfBody
from tests.support.server import Command, alive, free_address, wait_for

ROLLOUT_LIMIT = 6
STALL = ROLLOUT_LIMIT + 1
"""Seconds. A stall that was charged to the policy would score 0."""
_FLAGS = {
    "--workers": 1,
    "--worker.concurrency": 8,
    "--worker.dead-after": 2 * STALL,
    "--timeout.rollout": ROLLOUT_LIMIT,
    "--timeout.model": STALL + 3,
}


class Host:
    """One `envserver` command, whose TMPDIR is a small file system of its own."""

    def __init__(self, stack: contextlib.ExitStack, cache: str, *arguments: object) -> None:
        self.seen: set[psutil.Process] = set()
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chaos-")))
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "chaos", self.folder], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", self.folder], check=True)
        self._arguments, self._env = arguments, os.environ | {"TMPDIR": str(self.folder), "XDG_CACHE_HOME": cache}
        self.start()
        stack.callback(lambda: self.command.kill())

    def start(self) -> None:
        self.command = Command(*self._arguments, env=self._env)
        self.command.wait_until_ready()

    def processes(self) -> list[psutil.Process]:
        found = [psutil.Process(self.command.process.pid), *self.command.descendants()]
        self.seen.update(found)
        return found

    def worker(self) -> psutil.Process:
        self.processes()
        return wait_for(self.command.workers)[0]

    def kill_and_restart(self) -> None:
        self.processes()[0].kill()
        self.command.process.wait()
        self.start()

    def fill_disk(self) -> None:
        filler, end = self.folder / "filler", time.monotonic() + 5
        with filler.open("wb", buffering=0) as file:
            while time.monotonic() < end:  # rollouts that end give room back
                try:
                    file.write(bytes(4096))
                except OSError:
                    time.sleep(0.002)
        filler.unlink()

    def make_disk_read_only(self) -> None:
        wait_for(lambda: self._remount("ro"))  # refused while a file is open for writing
        time.sleep(5)
        wait_for(lambda: self._remount("rw"))

    def _remount(self, mode: str) -> bool:
        return not subprocess.run(["mount", "-o", f"remount,{mode}", self.folder], capture_output=True).returncode

    def take_descriptors(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker = self.worker()
            soft, hard = worker.rlimit(psutil.RLIMIT_NOFILE)
            worker.rlimit(psutil.RLIMIT_NOFILE, (worker.num_fds() * 3 // 4, hard))
            time.sleep(5)
            worker.rlimit(psutil.RLIMIT_NOFILE, (soft, hard))

    def freeze_worker(self) -> None:
        _signal([worker := self.worker()], signal.SIGSTOP)
        time.sleep(STALL)
        _signal([worker], signal.SIGCONT)


class Rig:
    def __init__(self, stack: contextlib.ExitStack, runtimes: list[str], seed: int) -> None:
        self.random = random.Random(seed)
        self.weights = Weights()
        self.replicas = [Replica(stack, self.weights) for _ in range(3)]
        address, worker_address = free_address(), free_address()
        flags = _FLAGS | {"--bind": address, "--worker-bind": worker_address}
        for runtime in runtimes:
            flags[f"--tasksets.{runtime}"] = Path(__file__).with_name("notes.py")
            flags[f"--tasksets.{runtime}.runtime"] = runtime
        flags["--inference-url"] = ",".join(replica.engine.url for replica in self.replicas)
        cache = stack.enter_context(tempfile.TemporaryDirectory(prefix="chaos-cache-"))
        self.server = Host(stack, cache, "serve", *(part for flag in flags.items() for part in flag))
        self.remote = Host(stack, cache, "worker", "--connect", worker_address)
        jobs = zip((None, "lora-a", "lora-b"), itertools.cycle(runtimes))
        self.trainers = [Trainer(stack, address, *job, self.weights, self.random.getrandbits(32)) for job in jobs]

    def faults(self) -> dict[str, Callable[[], object]]:
        """Each returns once it has been undone, or once undoing it is up to the server."""
        return {
            "worker SIGKILL": lambda: _signal([self._host().worker()], signal.SIGKILL),
            "worker SIGSTOP for good": self._stop_worker,
            "worker frozen and thawed": lambda: self._host().freeze_worker(),
            "SIGTERM to every process of the server": lambda: self._terminate(self.server),
            "SIGTERM to every process of the second host": lambda: self._terminate(self.remote),
            "broker SIGKILL and restart": self.server.kill_and_restart,
            "broker restart behind a stalled trainer": self._restart_behind_a_trainer,
            "cut connection": lambda: self.random.choice(self.trainers).relay.cut(),
            "full TMPDIR": lambda: self._host().fill_disk(),
            "read-only TMPDIR": lambda: self._host().make_disk_read_only(),
            "no descriptors": lambda: self._host().take_descriptors(),
            "replica 429": lambda: self._spoil(2, lambda: asyncio.sleep(0, Fail(429, retry_after=0.2))),
            "replica 500": lambda: self._spoil(2, lambda: asyncio.sleep(0, Fail(500))),
            "replica half-sent body": lambda: self._spoil(2, lambda: asyncio.sleep(0, HalfBody())),
            "replica stall": lambda: self._spoil(2, lambda: asyncio.sleep(STALL)),
            "replica hang": lambda: self._spoil(STALL, lambda: asyncio.sleep(3600)),
            "outage of every replica": self._outage,
        }

    def stop(self) -> int:
        """Returns how many of all the processes that were ever seen are left."""
        for host in (self.remote, self.server):
            host.processes()[0].terminate()
            host.command.wait()
        seen = self.server.seen | self.remote.seen
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not any(map(alive, seen)), timeout=5)
        return sum(map(alive, seen))

    def _host(self) -> Host:
        return self.random.choice((self.server, self.remote))

    def _stop_worker(self) -> None:
        _signal([worker := self.server.worker()], signal.SIGSTOP)
        wait_for(lambda: not alive(worker))

    def _terminate(self, host: Host) -> None:
        _signal(host.processes()[:: self.random.choice((1, -1))], signal.SIGTERM)
        host.command.wait()
        host.start()

    def _restart_behind_a_trainer(self) -> None:
        self.random.choice(self.trainers).stall_in_a_pause(STALL)
        end = time.monotonic() + STALL
        self.server.kill_and_restart()
        time.sleep(max(0, end - time.monotonic()))

    def _spoil(self, seconds: float, spoiler: Spoiler) -> None:
        replica = self.random.choice(self.replicas)
        replica.spoiler = spoiler
        time.sleep(seconds)
        replica.spoiler = None

    def _outage(self) -> None:
        for replica in self.replicas:
            replica.engine.stop()
        time.sleep(1)
        for replica in self.replicas:
            replica.engine.start()


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
