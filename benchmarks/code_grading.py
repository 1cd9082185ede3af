"""Compare the `code` taskset's grading, in a new sandbox for each program, with a bare Python for each test."""

import argparse
import asyncio
import contextlib
import json
import resource
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import psutil

from envserver.workers.runtimes.host_python import BASE_PYTHON
from tests.support.engine import StandIn
from tests.support.rollouts import worker

PROGRAM = """
import sys
from collections import Counter

def main():
    numbers = list(map(int, sys.stdin.read().split()))
    print(len(Counter(numbers)))
    print(*sorted(numbers))

main()
"""
WORKLOADS = {"50 small tests": (50, 10), "10 tests of 1 MB": (10, 150_000)}
"""How many tests, and how many numbers in each."""


def cases(tests: int, size: int) -> dict[str, list[str]]:
    lists = [[(test + index * 7919) % 1_000_003 for index in range(size)] for test in range(tests)]
    return {
        "inputs": [" ".join(map(str, numbers)) for numbers in lists],
        "outputs": [f"{len(set(numbers))}\n{' '.join(map(str, sorted(numbers)))}\n" for numbers in lists],
    }


def descendants_cpu_seconds() -> float:
    """Count the living too: a sandbox's time goes to the template that forked it, which lasts as long as the worker."""
    total = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


async def timed(grade: Callable[[], Awaitable[None]]) -> tuple[float, float]:
    """Return the seconds of one grading, on the clock and of CPU."""
    others, own, clock = descendants_cpu_seconds(), time.process_time(), time.perf_counter()
    await grade()
    clock = time.perf_counter() - clock
    await asyncio.sleep(0.1)  # for its sandbox to end
    return clock, time.process_time() - own + descendants_cpu_seconds() - others


@contextlib.asynccontextmanager
async def contenders(tests: dict[str, list[str]]) -> AsyncIterator[dict[str, Callable[[], Awaitable[None]]]]:
    """Yield each contender's way to grade the program once."""

    async def bare() -> None:
        for given, wanted in zip(tests["inputs"], tests["outputs"], strict=True):
            command = [BASE_PYTHON, "-I", "-S", "-c", PROGRAM]
            assert subprocess.check_output(command, input=given, text=True) == wanted

    async def sandboxed() -> None:
        [output] = await run()
        assert output.reward == 1, output

    with tempfile.TemporaryDirectory() as folder, StandIn(lambda _: f"```python{PROGRAM}```") as engine:
        data = Path(folder, "task.jsonl")
        data.write_text(json.dumps({"prompt": "Sort.", "tests": tests}))
        async with worker("code", engine.url, {"data": str(data)}) as run:
            await sandboxed()
            yield {"a bare Python for each test": bare, "envserver": sandboxed}


async def measure(tests: dict[str, list[str]], rounds: int) -> dict[str, list[tuple[float, float]]]:
    """Return each contender's seconds on the clock and of CPU, for each turn."""
    times = defaultdict(list)
    async with contenders(tests) as graders:
        for _ in range(rounds):
            for name, grade in graders.items():
                times[name].append(await timed(grade))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    for workload, (count, size) in WORKLOADS.items():
        for name, turns in asyncio.run(measure(cases(count, size), rounds)).items():
            # Means, since /proc rounds a living process's time to 10 ms.
            clock, cpu = map(statistics.mean, zip(*turns, strict=True))
            print(f"{workload}, {name}: {count / clock:.0f} tests a second, {1000 * cpu / count:.2f} CPU ms a test")


if __name__ == "__main__":
    main()
