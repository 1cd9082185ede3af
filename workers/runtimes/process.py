"""Represents a command that runs in a sandbox, and captures what it prints."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

KILLED = 137
CANNOT_RUN = 126
NOT_FOUND = 127


@dataclass(frozen=True)
class CommandResult:
    exit_code: int
    """As a shell gives it: 128 + N after signal N, 127 for a missing program."""
    stdout: str
    stderr: str
    timed_out: bool = False
    truncated: bool = False


class Capture:
    """Keeps the first and last bytes of a stream, `limit` in all."""

    def __init__(self, limit: int) -> None:
        self._head_limit = limit // 2
        self._tail_limit = limit - self._head_limit
        self._head = bytearray()
        self._tail = bytearray()
        self.dropped = 0

    def feed(self, data: bytes) -> None:
        room = self._head_limit - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if (excess := len(self._tail) - self._tail_limit) > 0:
            del self._tail[:excess]
            self.dropped += excess

    def __bytes__(self) -> bytes:
        gap = f"\n[{self.dropped} bytes left out]\n".encode() if self.dropped else b""
        return b"".join((self._head, gap, self._tail))

    def __str__(self) -> str:
        return bytes(self).decode(errors="replace")


class Process(ABC):
    """Represents a started command. Its runtime feeds `stdout` and `stderr` as output arrives."""

    def __init__(self, output_limit: int) -> None:
        self.stdout = Capture(output_limit)
        self.stderr = Capture(output_limit)

    @abstractmethod
    async def wait(self) -> int:
        """Wait for the command itself to end, and return its exit code. Its background processes live on.

        Cancelling this leaves the command running, and it may be awaited again.
        """

    @abstractmethod
    async def kill(self) -> None:
        """Ends the command and everything that it started. Does nothing if they have ended."""

    def tail(self, characters: int = 2000) -> str:
        """Return the end of the output so far: standard output, then standard error."""
        stdout, stderr = str(self.stdout).rstrip(), str(self.stderr).rstrip()
        stderr = stderr[-max(characters // 2, characters - len(stdout), 1) :]
        return f"{stdout}\n{stderr}".strip("\n")[-characters:]


class Unstarted(Process):
    """Stands for a command that could not start through its own fault, and reports that as a shell would."""

    def __init__(self, exit_code: int, reason: str) -> None:
        super().__init__(output_limit=2000)
        self.stderr.feed(f"{reason}\n".encode(errors="replace"))
        self._exit_code = exit_code

    async def wait(self) -> int:
        return self._exit_code

    async def kill(self) -> None:
        pass
