"""Talks to the guest in a provider's sandbox. Commands can tamper with the guest, so nothing from it is trusted."""

import asyncio
import contextlib
import json
import sys
from collections.abc import AsyncIterable, Awaitable, Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from envserver.workers.errors import SandboxError
from envserver.workers.runtimes import process_tree
from envserver.workers.runtimes.host_python import as_script, standalone_archive
from envserver.workers.runtimes.process import Capture, Process
from envserver.workers.runtimes.remote import guest, wire

# The source is the first thing on its standard input. On the command line it would match any `pkill -f`.
GUEST_SOURCE = as_script(process_tree, wire, guest)

_LARGEST_WRITE = 1 << 20
_OWN_PYTHON = "/tmp/.envserver-python"
_NO_PYTHON = "found no Python 3.8 or later"
# With no Python, the source is still read: a write to a program that has ended can break the connection.
_FIND_PYTHON = f"""
for python in python3 /usr/bin/python3 /usr/local/bin/python3 {_OWN_PYTHON}/python; do
    "$python" -ISc 'import ctypes, sys; sys.exit(sys.hexversion < 0x03080000)' </dev/null >/dev/null 2>&1 &&
        exec "$python" -ISc "$1"
done
head -c {len(GUEST_SOURCE)} >/dev/null
echo {_NO_PYTHON} >&2
exit 127
"""


@dataclass(frozen=True)
class Stream:
    """Holds the standard streams of a program that a provider runs.

    `stdout` and `stderr` end when the program does, and raise if the connection to it breaks.
    """

    write: Callable[[bytes], Awaitable[None]]
    """Sends up to 1 MiB to the program's standard input."""
    stdout: AsyncIterable[bytes]
    stderr: AsyncIterable[bytes]


def python_command(code: str) -> tuple[str, ...]:
    """Return a command that runs `code` on a Python that suits the guest. The first on PATH is often too old."""
    return ("/bin/sh", "-c", _FIND_PYTHON, "sh", code)


def guest_command(sandbox_id: str) -> tuple[str, ...]:
    code = f"import sys; sys.argv.append({sandbox_id!r}); exec(sys.stdin.buffer.read({len(GUEST_SOURCE)}))"
    return python_command(code)


class NoPython(SandboxError):
    """Raised when a sandbox has no Python that can run the guest."""


async def install_python(execute: Callable[[Sequence[str]], Awaitable[Stream]]) -> str:
    """Copy a small part of the worker's Python into a sandbox, for the guest alone. Return any complaint."""
    if sys.platform != "linux":
        return "only a worker on Linux can supply one"
    archive = await asyncio.to_thread(standalone_archive, _OWN_PYTHON, process_tree, wire, guest)
    script = f'rm -rf "$1" && mkdir -p "$1" && cd "$1" && head -c {len(archive)} | tar -xzof -'
    # Not `exec 2>&1`: containerd closes a program's input when the program closes either of its outputs.
    stream = await execute(("/bin/sh", "-c", f"{{ {script}; }} 2>&1", "sh", _OWN_PYTHON))
    complaint = Capture(1000)

    async def write() -> None:
        for start in range(0, len(archive), _LARGEST_WRITE):
            await stream.write(archive[start : start + _LARGEST_WRITE])

    writing = asyncio.create_task(write())
    try:
        async for data in stream.stdout:
            complaint.feed(data)
    except Exception as error:  # whatever a provider's SDK raises
        raise SandboxError(f"the provider's stream broke: {error}") from None
    finally:
        await _cancel([writing])
    return " ".join(str(complaint).split()) or "the worker's own does not run there"


class GuestLink:
    """Sends requests to one guest, and routes its frames to commands and connections."""

    def __init__(self, stream: Stream, numbers: Iterator[int], open_ports: Container[int]) -> None:
        """Start serving `stream`. `numbers` outlives each guest. The guest may connect only to `open_ports`."""
        self.failure: Exception | None = None
        """Set if the provider's stream broke, and None if the guest itself ended."""
        self.tunnel = wire.Tunnel(self._send_and_drain, first_number=2)
        self._stream = stream
        self._numbers = numbers
        self._open_ports = open_ports
        self._loop = asyncio.get_running_loop()
        self._stderr = Capture(1000)
        self._outbox = bytearray()
        self._filled, self._emptied = asyncio.Event(), asyncio.Event()
        self._replies: dict[int, asyncio.Future[bytes | None]] = {0: self._loop.create_future()}
        self._processes: dict[int, Process] = {}
        self._ready = self._replies[0]  # the guest's READY has the number 0
        self._serving = asyncio.create_task(self._serve())

    @property
    def ended(self) -> bool:
        return self._serving.done()

    async def ready(self) -> str:
        """Wait until the guest runs, and return the folder that the provider started it in."""
        if (folder := await asyncio.shield(self._ready)) is not None:
            return folder.decode(errors="replace")
        said = " ".join(str(self._stderr).split())
        if _NO_PYTHON in said:
            raise NoPython(_NO_PYTHON)
        if self.failure:
            raise SandboxError(f"the provider's stream broke: {self.failure}")
        raise SandboxError(f"the guest process did not start: {said}" if said else "the sandbox has ended")

    def spawn(
        self, process: Process, argv: Sequence[str], stdin: bytes, env: Mapping[str, str], cwd: str, output_limit: int
    ) -> tuple[int, asyncio.Future[bytes | None]]:
        """Start a command. Return its number and its future exit code as text, or None if the guest ends first."""
        request = json.dumps([list(argv), dict(env), cwd, output_limit]).encode()
        number, reply = self._request(wire.SPAWN, b"\n".join((request, stdin)))
        self._processes[number] = process
        return number, reply

    def ask(self, kind: int, data: str) -> Awaitable[bytes | None]:
        """Send a request now, and return its future answer, which is None if the guest ends first."""
        return asyncio.shield(self._request(kind, data.encode())[1])

    async def close(self) -> None:
        self._serving.cancel()
        await asyncio.wait([self._serving])
        self._end_requests()

    def _request(self, kind: int, data: bytes) -> tuple[int, asyncio.Future[bytes | None]]:
        number = next(self._numbers)
        self._replies[number] = reply = self._loop.create_future()
        self._send(wire.frame(kind, number, data))
        if self.ended:
            self._end_requests()
        return number, reply

    def _end_requests(self) -> None:
        while self._replies:
            self._replies.popitem()[1].set_result(None)

    def _send(self, data: bytes) -> None:
        self._outbox += data
        self._filled.set()
        self._emptied.clear()

    async def _send_and_drain(self, data: bytes) -> None:
        self._send(data)
        if len(self._outbox) > _LARGEST_WRITE:
            await self._emptied.wait()

    async def _serve(self) -> None:
        reading, writing, stderr = map(asyncio.create_task, (self._read(), self._write(), self._read_stderr()))
        try:
            await asyncio.wait([reading, writing], return_when=asyncio.FIRST_COMPLETED)
            # A write also fails when the guest has just ended. One that never began says why on stderr.
            await asyncio.wait([reading] if self._ready.done() else [reading, stderr], timeout=5)
            (reading if reading.done() else writing).result()
        except Exception as error:  # whatever a provider's SDK raises
            self.failure = error
        finally:
            await _cancel([reading, writing, stderr])
            await self.tunnel.close()
            self._end_requests()

    async def _write(self) -> None:
        await self._stream.write(GUEST_SOURCE)
        await asyncio.shield(self._ready)  # until then it reads through a buffer, which would swallow frames
        while True:
            while self._outbox:
                data = bytes(self._outbox[:_LARGEST_WRITE])
                del self._outbox[:_LARGEST_WRITE]
                await self._stream.write(data)
            self._filled.clear()
            self._emptied.set()
            await self._filled.wait()

    async def _read_stderr(self) -> None:
        async for data in self._stream.stderr:
            self._stderr.feed(data)

    async def _read(self) -> None:
        frames = wire.Frames(longest=wire.CHUNK)
        async for received in self._stream.stdout:
            try:
                for kind, number, data in frames.feed(received):
                    self._take(kind, number, data)
            except ValueError:  # a command wrote into the guest's output, which is as good as killing it
                return

    def _take(self, kind: int, number: int, data: bytes) -> None:
        if kind in (wire.READY, wire.DONE, wire.EXIT):
            self._processes.pop(number, None)
            if reply := self._replies.pop(number, None):
                reply.set_result(data)
        elif kind == wire.OPEN:
            with contextlib.suppress(ConnectionRefusedError):
                if number % 2 and int(data) in self._open_ports:  # the guest's connections have odd numbers
                    self.tunnel.accept(number, int(data))
                    return
            if len(self._outbox) <= _LARGEST_WRITE:  # or a guest that asks and never reads would fill it
                self._send(wire.frame(wire.ABORT, number))
        elif kind in (wire.DATA, wire.ABORT):
            self.tunnel.deliver(kind, number, data)
        elif process := self._processes.get(number):
            if kind == wire.SKIPPED:
                kind, count = map(int, data.split())
                (process.stdout if kind == wire.STDOUT else process.stderr).dropped += count
            else:
                (process.stdout if kind == wire.STDOUT else process.stderr).feed(data)


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    """Cancel tasks repeatedly until they end, because an SDK can swallow a cancellation that meets a reply."""
    while [task for task in tasks if task.cancel()]:
        await asyncio.wait(tasks, timeout=0.1)
    await asyncio.gather(*tasks, return_exceptions=True)
