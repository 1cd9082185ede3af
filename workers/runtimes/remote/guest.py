"""Runs commands and forwards connections in a provider's sandbox, talking to the worker on stdin and stdout.

It runs on the image's own Python if there is one, so it keeps to the standard library of Python 3.8.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import errno
import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import IO

from envserver.workers.runtimes.process_tree import MARK, ProcessTable, kill_descendants, kill_tree, send_signal
from envserver.workers.runtimes.remote import wire

_PROCESSES = ProcessTable()
_PIPE_SIZE = 1 << 20
_FLOOD_INTERVAL = 1.0
_SET_CHILD_SUBREAPER = 36


def send(kind: int, number: int, data: bytes = b"") -> None:
    _write(wire.frame(kind, number, data))


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


class Output:
    """Forwards one output stream of a command to the worker.

    The first `limit` bytes go at once. After that only the latest go, once a second, so that a flood stays here.
    """

    def __init__(self, pipe: IO[bytes], kind: int, number: int, limit: int) -> None:
        self.pipe, self.kind, self.number, self.limit = pipe, kind, number, limit
        self.loop = asyncio.get_running_loop()
        self.unsent = bytearray()
        self.sent = self.skipped = 0
        self.wanted = True
        os.set_blocking(pipe.fileno(), False)
        self.loop.add_reader(pipe, self.read)

    def read(self) -> None:
        if self.pipe.closed or (data := self.pipe.read(_PIPE_SIZE)) is None:
            return
        if not data:
            self.loop.remove_reader(self.pipe)
            self.pipe.close()
        elif self.wanted:
            if self.sent >= self.limit and not self.unsent:
                self.loop.call_later(_FLOOD_INTERVAL, self.flush)
            self.unsent += data
            if self.sent < self.limit:
                self.flush()
            elif (excess := len(self.unsent) - self.limit) > 0:
                del self.unsent[:excess]
                self.skipped += excess

    def flush(self) -> None:
        if self.skipped:
            send(wire.SKIPPED, self.number, b"%d %d" % (self.kind, self.skipped))
        for start in range(0, len(self.unsent), wire.CHUNK):
            send(self.kind, self.number, bytes(self.unsent[start : start + wire.CHUNK]))
        self.sent += len(self.unsent)
        self.unsent.clear()
        self.skipped = 0

    def finish(self) -> None:
        """Send the remaining output. Later output is read and dropped, so that background children get no SIGPIPE."""
        self.read()
        self.flush()
        self.wanted = False


class Guest:
    def __init__(self, sandbox_id: str) -> None:
        self.sandbox_id = sandbox_id
        self.loop = asyncio.get_running_loop()
        self.running: dict[int, tuple[subprocess.Popen[bytes], list[Output]]] = {}
        self.tunnel = wire.Tunnel(self.send_through_tunnel, first_number=1)
        self.servers: list[asyncio.Server] = []

    async def serve(self) -> None:
        self.loop.add_signal_handler(signal.SIGCHLD, self.reap)
        worker = asyncio.StreamReader()
        await self.loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(worker), sys.stdin)
        frames = wire.Frames(longest=1 << 32)
        send(wire.READY, 0, bytes(Path.cwd()))
        os.chdir("/")
        while received := await worker.read(_PIPE_SIZE):
            for kind, number, data in frames.feed(received):
                await self.answer(kind, number, data)

    async def answer(self, kind: int, number: int, data: bytes) -> None:
        if kind == wire.SPAWN:
            await self.spawn(number, data)
        elif kind == wire.KILL:
            command = self.running.get(int(data))
            kill_tree(_PROCESSES, leader=command[0].pid if command else None, mark=f"{self.sandbox_id}/{int(data)}/")
            send(wire.DONE, number)
        elif kind == wire.KILL_ALL:
            all_ended = kill_descendants(_PROCESSES, self.reap)
            # What an earlier guest started is no descendant of this one.
            kill_tree(_PROCESSES, mark=f"{self.sandbox_id}/")
            send(wire.DONE, number, b"%d" % all_ended)
        elif kind == wire.LISTEN:
            send(wire.DONE, number, await self.listen(*map(int, data.split())))
        elif kind == wire.PING:
            send(wire.DONE, number)
        elif kind == wire.OPEN:
            try:
                self.tunnel.accept(number, int(data))
            except ConnectionRefusedError:
                send(wire.ABORT, number)
        else:
            self.tunnel.deliver(kind, number, data)

    async def spawn(self, number: int, data: bytes) -> None:
        request, _, stdin = data.partition(b"\n")
        argv, env, cwd, limit = json.loads(request)
        variables = {**os.environb, **{name.encode(): value.encode() for name, value in env.items()}}
        try:
            child = subprocess.Popen(
                [word.encode() for word in argv],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**variables, MARK.encode(): f"{self.sandbox_id}/{number}/".encode()},
                cwd=cwd.encode(),
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            send(wire.STDERR, number, f"{error}"[:2000].encode(errors="replace") + b"\n")
            send(wire.EXIT, number, b"127" if getattr(error, "errno", None) == errno.ENOENT else b"126")
            return
        pipes = {wire.STDOUT: child.stdout, wire.STDERR: child.stderr}
        self.running[number] = child, [Output(pipe, kind, number, limit) for kind, pipe in pipes.items() if pipe]
        feeder, _ = await self.loop.connect_write_pipe(asyncio.Protocol, child.stdin)
        feeder.write(stdin)
        feeder.write_eof()

    def reap(self) -> None:
        commands = {child.pid: child for child, _ in self.running.values()}
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if command := commands.pop(ended.si_pid, None):
                    command.wait()
                else:  # an orphan
                    os.waitpid(ended.si_pid, 0)
        for number, (child, outputs) in list(self.running.items()):
            if (code := child.poll()) is not None:
                del self.running[number]
                for output in outputs:
                    output.finish()
                send(wire.EXIT, number, b"%d" % (code if code >= 0 else 128 - code))

    async def listen(self, workers_port: int, own_port: int) -> bytes:
        """Forward `own_port` (0 for any) to the worker's port. Return the port used, or nothing if it is taken."""
        try:
            carry = functools.partial(self.tunnel.carry, workers_port)
            self.servers.append(server := await asyncio.start_server(carry, wire.LOOPBACK, own_port))
        except OSError:
            return b""
        return b"%d" % server.sockets[0].getsockname()[1]

    async def send_through_tunnel(self, data: bytes) -> None:
        _write(data)


def main() -> None:
    """Serve the sandbox whose id is the first argument. Other sandboxes' processes may be in sight, and are spared."""
    sandbox_id = sys.argv[1]
    name = f"guest-{sandbox_id}".encode()  # so that `pkill python` passes it by; the kernel keeps 15 characters

    async def serve() -> None:
        await Guest(sandbox_id).serve()

    for pid in _PROCESSES.pids():
        if _PROCESSES.read(pid, "comm").strip() == name:  # the worker has given up on that one, but it holds the ports
            send_signal(pid)
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_bytes(name)
    # A process that detaches then falls to this one, where it is found and ended before grading.
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    asyncio.run(serve())
