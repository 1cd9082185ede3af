"""What the code tasksets share: finding the program in a reply, and running it on tests."""

import asyncio
import json
import marshal
import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import NonNegativeFloat, PositiveInt

from envserver import Rollout, Row, Runtime, Sandbox, Task, Taskset, reward
from envserver.tasksets._code.guest import BATCH_BYTES, NEXT_TEST, OUT_OF_TIME
from envserver.tasksets._code.outputs import same_json, same_text
from envserver.tasksets._code.programs import find_program
from envserver.tasksets._shared.replies import AnswerConfig, conclusion
from envserver.tasksets._shared.timeouts import NO_TIMEOUT

ASK_FOR_A_BLOCK = "Give your final answer as one complete ```python code block. Use the standard library only."

_MODULES = "string re datetime collections heapq bisect copy math random statistics itertools functools operator io sys"
CONTEST_IMPORTS = "\n".join(
    [
        *(f"from {name} import *" for name in (*_MODULES.split(), "json", "builtins", "typing")),
        *(f"import {name}" for name in (*_MODULES.split(), "json")),
        "sys.setrecursionlimit(50000)",
    ]
)
"""What LeetCode and LiveCodeBench give a program unasked."""

_GUEST = Path(__file__).with_name("guest.py").read_text()
_PYTHON = ("python3", "-I", "-S", "-X", "utf8")
_SLOWEST_MACHINE = 50
"""A test is given up after this many times its limit on the clock, whatever it was waiting for."""


@dataclass(frozen=True)
class Test:
    kind: Literal["stdin", "call", "check"]
    input: str
    """The standard input, a JSON array of arguments, or code that defines `check(candidate)`."""
    output: str = ""
    """The standard output, or the returned value as JSON."""
    unwrapped: str | None = None
    """Another returned value that passes."""


class ProgramTask(Task):
    function: str | None = None
    """What the tests call, unless they use standard input."""
    preamble: str = ""
    """Code that runs before the program, in the same module."""


class ProgramConfig(AnswerConfig):
    test_timeout: PositiveInt = 10
    """Seconds of CPU time for each test. It may also sleep that long."""
    tolerance: NonNegativeFloat = 0
    """The relative or absolute error allowed where the expected number has a decimal point."""
    graded_at_once: PositiveInt | None = None
    """Programs that each worker tests at once. By default, twice its host's cores."""


TaskT = TypeVar("TaskT", bound=ProgramTask)
ConfigT = TypeVar("ConfigT", bound=ProgramConfig)


class ProgramTaskset(Taskset[TaskT, ConfigT]):
    runtime = "sandbox"
    sandbox = Sandbox(isolated=True)
    _has_python = False

    @abstractmethod
    def tests(self, task: TaskT) -> Sequence[Test]:
        """Runs in a thread."""

    @cached_property
    def _slots(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self.config.graded_at_once or 2 * len(os.sched_getaffinity(0)))

    @reward(timeout=NO_TIMEOUT)
    async def passed(self, task: TaskT, rollout: Rollout) -> bool:
        async with self._slots:
            tests = await asyncio.to_thread(self.tests, task)
            if not tests:
                raise ValueError("the task has no tests")
            reply = conclusion(rollout, self.config)
            program = await asyncio.to_thread(find_program, reply, task.function, task.preamble)
            failure = await self._first_failure(await rollout.runtime(), task, program, tests) if program else "no code"
        if failure:
            rollout.info["failure"] = failure
        return not failure

    async def _first_failure(self, runtime: Runtime, task: TaskT, program: str, tests: Sequence[Test]) -> str | None:
        if not self._has_python:  # asked before any program has run here, so the fault is not the policy's
            trial = await runtime.run([*_PYTHON, "-c", "import ctypes, resource; (_ := 0)"], timeout=600)
            if trial.exit_code:
                raise RuntimeError(f"the sandbox needs python3, 3.8 or later: {trial.stderr[-200:]}")
            self._has_python = True
        done = 0
        while done < len(tests):
            passed, failure = await self._run_batch(runtime, task, program, _batch(tests, done))
            done += passed
            if failure:
                return f"test {done + 1} of {len(tests)}: {failure}"
        return None

    async def _run_batch(
        self, runtime: Runtime, task: TaskT, program: str, tests: Sequence[Test]
    ) -> tuple[int, str | None]:
        """Run the first of these tests, and as many more as are quick. Return how many passed, and any failure."""
        path, seconds, kind = f"{runtime.workdir}/{os.urandom(8).hex()}", self.config.test_timeout, tests[0].kind
        # The program can learn this size, so it says little about the expected outputs.
        most = 1 << max(20, (8 * max(len(test.output) for test in tests)).bit_length())
        request: dict[str, object] = {"kind": kind, "tests": len(tests), "most": most, "seconds": seconds}
        request |= {"outputs": path, "program": program, "preamble": task.preamble, "function": task.function}
        if kind != "check":
            inputs = [test.input.encode(errors="replace") for test in tests]
        elif await runtime.kill_all():  # a harness with a shell may have left one that waits for the check
            inputs = [marshal.dumps(tests[0].input, 4)]
        else:
            return 0, "the sandbox is broken"
        stdin = b"".join(len(data).to_bytes(8) + data for data in (marshal.dumps(request, 4), *inputs))
        result = await runtime.run([*_PYTHON, "-c", _GUEST], stdin=stdin, timeout=seconds * _SLOWEST_MACHINE)
        ran = min(len(result.stdout), len(tests))
        if ran and kind != "check":
            try:
                outputs = await runtime.read(path, BATCH_BYTES + most + 8 * ran)
            except FileNotFoundError:  # the program broke the sandbox, or killed the process that holds its outputs
                return min(ran, len(tests) - 1), _failure(result) or "wrong output"
            if len(outputs) > 1 << 20:  # hundreds of these would fill the disk
                await runtime.run(["rm", "-f", path], timeout=60)
            if (right := await asyncio.to_thread(self._count_right, tests[:ran], outputs, most)) < ran:
                return right, "wrong output"
        return ran, _failure(result) or (None if ran else "no output")

    def _count_right(self, tests: Sequence[Test], outputs: bytes, most: int) -> int:
        """Count the tests before the first wrong output."""
        same = same_text if tests[0].kind == "stdin" else same_json
        for count, (test, given) in enumerate(zip(tests, _sized_parts(outputs), strict=False)):
            wanted = (output for output in (test.output, test.unwrapped) if output is not None)
            if (
                given is None
                or len(given) >= most
                or not any(same(given, one, self.config.tolerance) for one in wanted)
            ):
                return count
        return len(tests)


def _batch(tests: Sequence[Test], start: int) -> Sequence[Test]:
    """Take the next test, and those after it of the same kind that fit in one request. A check goes alone."""
    end, size, kind = start + 1, len(tests[start].input), tests[start].kind
    while (
        end < len(tests) and tests[end].kind == kind != "check" and (size := size + len(tests[end].input)) < BATCH_BYTES
    ):
        end += 1
    return tests[start:end]


def _sized_parts(data: bytes) -> Iterator[bytes | None]:
    """Yield each part that follows its size, and then None for ever."""
    start = 0
    while True:
        end = start + 8 + int.from_bytes(data[start : start + 8])
        yield data[start + 8 : end] if end <= len(data) else None
        start = end


def _failure(result: Any) -> str | None:
    if result.timed_out or result.exit_code == OUT_OF_TIME:
        return "out of time"
    last_line = result.stderr.rpartition(NEXT_TEST)[2].strip().rpartition("\n")[2]
    return f"exit code {result.exit_code} {last_line[:200]}".strip() if result.exit_code else None


def json_arguments(lines: str) -> str:
    """A JSON array of the arguments that are given one on each line."""
    return "[" + ",".join(line for line in lines.split("\n") if line.strip()) + "]"


def json_column(row: Row, column: str) -> Any:
    """A value that a data set may hold as it is, or as JSON text."""
    value = row[column]
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"column {column!r} is not JSON: {error}") from None
