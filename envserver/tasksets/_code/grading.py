"""What the code tasksets share: finding the program in a reply, and running it on tests."""

import asyncio
import json
import marshal
import os
import re
import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import NonNegativeFloat, PositiveInt

from envserver import Rollout, Row, Runtime, Sandbox, Task, Taskset, reward
from envserver.tasksets._code.guest import BATCH_BYTES, OUT_OF_TIME
from envserver.tasksets._code.imports import CONTEST_IMPORTS, contest_imports_for, modules_to_preload
from envserver.tasksets._code.outputs import same_json, same_text
from envserver.tasksets._code.programs import find_program
from envserver.tasksets._shared.replies import AnswerConfig, conclusion
from envserver.tasksets._shared.timeouts import NO_TIMEOUT

ASK_FOR_A_BLOCK = "Give your final answer as one complete ```python code block. Use the standard library only."

_GUEST = Path(__file__).with_name("guest.py")
_PYTHON = ("python3", "-I", "-S", "-X", "utf8")
_LOAD_GUEST = """
import marshal, posix, sys
guest = b""
while len(guest) < {size}:
    guest += posix.read(0, {size} - len(guest)) or sys.exit("the request was cut short")
version, bytecode, guest = marshal.loads(guest)
exec(marshal.loads(bytecode) if version == sys.version else guest)
"""
_REPORT = re.compile(r"(?P<ran>[0-9]{1,9})(?: (?P<outputs>(?:[0-9a-f]{2})*+))?\n")
_LONGEST_REPORT = 64 << 10
_FIRST_BUDGET, _BUDGET_GROWTH = 0.25, 4
"""A batch ends after this many seconds of the program's time, so that a wrong output stops the grading soon."""
_BATCH_TESTS = 200
"""The guest holds two open files for each."""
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
            failure = await self._first_failure(rollout, task, program, tests) if program else "no code"
        if failure:
            rollout.info["failure"] = failure
        return not failure

    async def _first_failure(self, rollout: Rollout, task: TaskT, program: str, tests: Sequence[Test]) -> str | None:
        runtime, seconds = await rollout.runtime(), self.config.test_timeout
        if not (await _clear(runtime, tests) and await self._finds_python(rollout)):
            return "the sandbox is broken"
        request = await asyncio.to_thread(_request, task, program, tests[0].kind)
        request |= {"seconds": seconds, "outputs": _new_path(runtime)}
        request["room"] = min(int(runtime.config.output_limit), _LONGEST_REPORT) - len(f"{_BATCH_TESTS} \n")
        done, budget = 0, _FIRST_BUDGET
        while done < len(tests):
            passed, failure = await self._run_batch(runtime, request | {"budget": budget}, _batch(tests, done))
            done, budget = done + passed, min(budget * _BUDGET_GROWTH, seconds / 2)
            if failure:
                return f"test {done + 1} of {len(tests)}: {failure}"
        return None

    async def _finds_python(self, rollout: Rollout) -> bool:
        """Raise if the sandbox never had Python. Return False if the policy, with a shell, has put it out of reach."""
        if not self._has_python and await _python_problem(await rollout.runtime()):
            async with rollout.fresh_sandbox() as fresh:
                if problem := await _python_problem(fresh):
                    raise RuntimeError(f"the sandbox needs python3, 3.8 or later: {problem}")
            return False
        self._has_python = True
        return True

    async def _run_batch(
        self, runtime: Runtime, request: dict[str, Any], tests: Sequence[Test]
    ) -> tuple[int, str | None]:
        """Run the first of these tests, and as many more as are quick. Return how many passed, and any failure."""
        kind = tests[0].kind
        # The program can learn this size, so it says little about the expected outputs.
        most = 1 << max(20, (8 * max(len(test.output) for test in tests)).bit_length())
        if kind == "check":
            inputs, sizes = [_sized(tests[0].input)], [0]
        else:
            inputs = [_standard_input(test.input) for test in tests]
            sizes = list(map(len, inputs))
        request = request | {"kind": kind, "sizes": sizes, "most": most, "folder": _new_path(runtime)}
        result = await runtime.run(
            [*_PYTHON, "-c", _LOAD_GUEST.format(size=len(_guest()))],
            stdin=b"".join((_guest(), _sized(request), *inputs)),
            timeout=request["seconds"] * _SLOWEST_MACHINE,
        )
        report = _REPORT.fullmatch(result.stdout)
        ran = min(int(report["ran"]), len(tests)) if report else 0
        if report and ran and kind != "check":
            try:
                limit = BATCH_BYTES + most + 8 * ran
                outputs = bytes.fromhex(report["outputs"] or "") or await runtime.read(request["outputs"], limit)
            except FileNotFoundError:  # the program broke the sandbox
                return min(ran, len(tests) - 1), _failure(result) or "wrong output"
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


async def _clear(runtime: Runtime, tests: Sequence[Test]) -> bool:
    """Kill what a harness with a shell has left running. It could read a check, or compute outside the time limit."""
    try:
        return await runtime.kill_all()
    except NotImplementedError:
        if any(test.kind == "check" for test in tests):
            raise
        return True


async def _python_problem(runtime: Runtime) -> str | None:
    trial = await runtime.run([*_PYTHON, "-c", "import ctypes, resource; (_ := 0)"], timeout=600)
    return f"exit code {trial.exit_code} {trial.stderr[-200:]}" if trial.exit_code else None


@cache
def _guest() -> bytes:
    """Pack the guest's source with its bytecode, which spares a Python of the same build from compiling it."""
    source = _GUEST.read_text()
    return marshal.dumps((sys.version, marshal.dumps(compile(source, "guest.py", "exec", optimize=2)), source), 4)


def _request(task: ProgramTask, program: str, kind: str) -> dict[str, Any]:
    """Describe the program to the guest."""
    is_contest = task.preamble == CONTEST_IMPORTS and kind != "check"
    return {
        "program": program,
        "function": task.function,
        "preamble": contest_imports_for(program) if is_contest else task.preamble,
        "modules": modules_to_preload(program),
    }


def _new_path(runtime: Runtime) -> str:
    return f"{runtime.workdir}/{os.urandom(8).hex()}"


def _standard_input(text: str) -> bytes:
    """Encode an input with Unix line ends. Tests from a judge that runs Windows have others, which `input` keeps."""
    return (text.replace("\r\n", "\n") if "\r" in text else text).encode(errors="replace")


def _batch(tests: Sequence[Test], start: int) -> Sequence[Test]:
    """Take the next test, and those after it of the same kind that fit in one request. A check goes alone."""
    end, size, kind = start + 1, len(tests[start].input), tests[start].kind
    last = min(len(tests), start + _BATCH_TESTS)
    while end < last and tests[end].kind == kind != "check" and (size := size + len(tests[end].input)) < BATCH_BYTES:
        end += 1
    return tests[start:end]


def _sized(value: Any) -> bytes:
    data = marshal.dumps(value, 4)
    return len(data).to_bytes(8) + data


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
    last_line = result.stderr.strip().rpartition("\n")[2]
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
