"""Start a process, account for it with all its descendants, and leave none of them behind."""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent


class BenchmarkError(SystemExit):
    """A run that gives no valid figure. It ends the command with its message, and status 1."""


class ProcessTree:
    """A command and its descendants. Its output goes to `log`, except stdout when `piped`."""

    def __init__(self, argv: Sequence[str | Path], env: Mapping[str, str], log: Path, piped: bool = False) -> None:
        self.log = log
        with log.open("wb") as output:
            self.root = subprocess.Popen(
                argv,
                env=env,
                cwd=log.parent,
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else output,
                stderr=output,
                bufsize=0,
                start_new_session=True,
            )

    def __enter__(self) -> "ProcessTree":
        return self

    def __exit__(self, *exc_info: object) -> None:
        members = self.members()
        self.root.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.root.communicate(timeout=15)
        for process in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(ProcessLookupError):  # orphans, which `members` cannot find
            os.killpg(self.root.pid, signal.SIGKILL)
        self.root.wait()

    def members(self) -> list[psutil.Process]:
        if self.root.poll() is not None:
            return []
        root = psutil.Process(self.root.pid)
        return [root, *root.children(recursive=True)]

    def cpu_seconds(self) -> float:
        """User and system time so far, with that of the descendants that have ended."""
        return self._total(_cpu_seconds)

    def pss_megabytes(self) -> float:
        """Proportional set size: a page that several processes share is split between them."""
        return self._total(lambda process: process.memory_full_info().pss) / 1e6

    def wait_until_idle(self) -> None:
        """Return once the tree uses under 5% of a core for a quarter of a second."""
        for _ in range(480):
            before = self.cpu_seconds()
            time.sleep(0.25)
            if self.cpu_seconds() - before < 0.0125:
                return
        raise self.failure("never became idle")

    def check_running(self) -> None:
        if self.root.poll() is not None:
            raise self.failure(f"ended with status {self.root.returncode}")

    def failure(self, what: str) -> BenchmarkError:
        return BenchmarkError(f"{self.log.stem} {what}. Its log ends:\n{self.log.read_text(errors='replace')[-3000:]}")

    def _total(self, read: Callable[[psutil.Process], float]) -> float:
        total = 0.0
        for process in self.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += read(process)
        return total


def _cpu_seconds(process: psutil.Process) -> float:
    """Reads the process's CPU clock: /proc rounds down to 10 ms, which hides the work of many small processes."""
    try:
        own = time.clock_gettime(~process.pid << 3 | 2)  # Linux's clock_getcpuclockid
    except OSError:
        raise psutil.NoSuchProcess(process.pid) from None
    times = process.cpu_times()
    return own + times.children_user + times.children_system


def clean_environment(scratch: Path) -> dict[str, str]:
    """The same for every contender: no key, proxy or setting of the user's, no hub, and bytecode cached as usual."""
    return {
        "PATH": os.environ["PATH"],
        "HOME": str(scratch),
        "TMPDIR": str(scratch),
        "PYTHONPATH": str(ROOT),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
    }


def allow_many_files() -> None:
    """For this process and those that it starts: each rollout in flight holds a connection."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(port: int, server: ProcessTree) -> None:
    """Return once `server` listens on the loopback `port`."""
    for _ in range(1200):
        server.check_running()
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise server.failure(f"did not open port {port}")
