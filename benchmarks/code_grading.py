"""Compare the `code` taskset's grading, in a new sandbox for each program, with a bare Python for each test."""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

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


async def measure(tests: dict[str, list[str]], rounds: int, folder: Path) -> dict[str, list[tuple[float, float]]]:
    """Return each contender's seconds on the clock and of CPU, for each turn."""
    (folder / "task.jsonl").write_text(json.dumps({"prompt": "Sort.", "tests": tests}))
    times = defaultdict(list)

    async def bare() -> None:
        for given, wanted in zip(tests["inputs"], tests["outputs"], strict=True):
            command = [BASE_PYTHON, "-I", "-S", "-c", PROGRAM]
            assert subprocess.check_output(command, input=given, text=True) == wanted

    async def sandboxed() -> None:
        [output] = await run()
        assert output.reward == 1, output

    with StandIn(lambda _: f"```python{PROGRAM}```") as engine:
        async with worker("code", engine.url, {"data": str(folder / "task.jsonl")}) as run:
            await sandboxed()
            for _ in range(rounds):
                for name, contender in {"a bare Python for each test": bare, "envserver": sandboxed}.items():
                    clock, cpu = time.perf_counter(), sum(os.times()[:4])
                    await contender()
                    times[name].append((time.perf_counter() - clock, sum(os.times()[:4]) - cpu))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    for workload, (count, size) in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as folder:
            times = asyncio.run(measure(cases(count, size), rounds, Path(folder)))
        for name, turns in times.items():
            clock, cpu = statistics.median(turn[0] for turn in turns), statistics.fmean(turn[1] for turn in turns)
            print(f"{workload}, {name}: {count / clock:.0f} tests a second, {1000 * cpu / count:.2f} CPU ms a test")


if __name__ == "__main__":
    main()
