"""Runs the real `envserver` command as a process, and reads its log."""

import contextlib
import json
import socket
import subprocess
import sys
import threading
import time

import psutil

TIMEOUT = 90


def wait_for(condition, timeout=TIMEOUT):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out waiting"
        time.sleep(0.02)
    return value


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"tcp://127.0.0.1:{listener.getsockname()[1]}"


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Command:
    """`envserver ARGUMENTS`. Leaving the block kills it, and waits for its workers to go by themselves."""

    def __init__(self, *arguments, prefix=(), cwd=None, env=None, python=sys.executable):
        argv = [*prefix, python, "-m", "envserver", *map(str, arguments)]
        self.process = subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, errors="replace", cwd=cwd, env=env)
        self.lines = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.process.stderr:
            for line in self.process.stderr:
                self.lines.append(line)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill()
        if exc_info[0]:
            print(self.log[-6000:])

    @property
    def log(self):
        return "".join(self.lines)

    def events(self, name):
        entries = [json.loads(line) for line in list(self.lines) if line.startswith('{"')]
        return [entry for entry in entries if entry["event"] == name]

    def wait_until_ready(self):
        wait_for(lambda: self.events("ready") or self.process.poll() is not None)
        assert self.events("ready"), self.wait() and self.log
        return self.events("ready")[0]

    def wait(self):
        """The exit code, once the whole log is in."""
        code = self.process.wait(TIMEOUT)
        self._reader.join(TIMEOUT)
        return code

    def workers(self):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                found += [child] if "envserver.workers" in child.cmdline() else []
        return found

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []
        return []

    def kill(self):
        descendants = self.descendants()
        self.process.kill()
        self.process.wait()
        wait_for(lambda: not any(map(alive, descendants)))


class Serve(Command):
    """`envserver serve`, with one worker on a free port unless told otherwise. Entering it waits until it is ready."""

    def __init__(self, *flags, **options):
        defaults = {"--bind": "tcp://127.0.0.1:0", "--workers": "1"}
        unset = [part for flag, value in defaults.items() if flag not in flags for part in (flag, value)]
        super().__init__("serve", *flags, *unset, **options)

    def __enter__(self):
        try:
            ready = self.wait_until_ready()
        except BaseException:
            self.kill()
            raise
        self.address, self.worker_address, self.metrics = ready["address"], ready["worker_address"], ready["metrics"]
        return self
