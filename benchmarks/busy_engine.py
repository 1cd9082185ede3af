"""How busy the default settings keep an engine, when each rollout has 5 s of set-up and 5 s of grading."""

import argparse
import contextlib
import itertools
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.async_rl import FixedCapacity
from benchmarks.compare import machine
from benchmarks.processes import allow_many_files
from envserver import Client, EnvServerError, RolloutOutput
from tests.released import install as release

TASKSETS = Path(__file__).parent / "contenders/slow_stages.py"
MEDIAN_SECONDS, LONGEST_SECONDS = 6.0, 60.0
N = 8
TARGET = 0.95


@dataclass(frozen=True)
class Case:
    title: str
    taskset: str
    takes_batches: bool = False


CASES = {
    "async": Case("async set-up and reward", "Awaits"),
    "plain": Case("a plain reward that blocks", "Blocks"),
    "batches": Case("async, in batches of the engine's size", "Awaits", takes_batches=True),
    "sandbox": Case("commands in a sandbox", "RunsCommands"),
}


class Training:
    """An engine, a server at its defaults, with two workers, and a trainer that takes results as they come."""

    def __init__(self, case: Case, version: release.Version, slots: int, stack: contextlib.ExitStack) -> None:
        self.engine = stack.enter_context(FixedCapacity(slots, MEDIAN_SECONDS, LONGEST_SECONDS))
        flags = "--taskset", f"{TASKSETS}:{case.taskset}", "--inference-url", self.engine.url, "--workers", "2"
        self.client = stack.enter_context(Client(stack.enter_context(version.serve(*flags)).address))
        self._wrong = self._dropped = self.most_running = 0
        self.thread = threading.Thread(target=self._train, args=[case, slots], daemon=True)

    @property
    def failed(self) -> int:
        return self._wrong + self._dropped

    def _train(self, case: Case, slots: int) -> None:
        with contextlib.suppress(EnvServerError):  # the client is closed at the end
            for output in self._outputs(case, slots):
                self._wrong += output.reward != 1

    def _outputs(self, case: Case, slots: int) -> Iterator[RolloutOutput]:
        if not case.takes_batches:
            yield from self.client.rollouts(itertools.cycle(range(10_000)))
            return
        batches = self.client.batches(size=slots // N, n=N)
        for batch in batches:
            self._dropped = sum(batches.dropped.values())
            yield from itertools.chain.from_iterable(batch)

    def look(self) -> None:
        assert self.thread.is_alive(), "the trainer has stopped"
        self.most_running = max(self.most_running, self.client.status().running)


def measure(
    entries: list[tuple[Case, release.Version]], slots: int, warm_up: float, seconds: float
) -> list[tuple[float, int, int]]:
    """Runs the entries side by side. Returns each one's busy share, most rollouts at once, and failures."""
    with contextlib.ExitStack() as stack:
        trainings = [Training(case, version, slots, stack) for case, version in entries]
        start = time.monotonic() + warm_up
        for training in trainings:
            training.thread.start()
        while time.monotonic() < start + seconds:
            time.sleep(1)
            for training in trainings:
                training.look()
        return [(each.engine.busy(start, start + seconds), each.most_running, each.failed) for each in trainings]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.busy_engine", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["async", "plain", "batches"])
    parser.add_argument("--slots", type=int, default=384, help="generations that the engine runs at once")
    parser.add_argument("--warm-up", type=float, default=70, help="seconds before the measurement")
    parser.add_argument("--seconds", type=float, default=60)
    given = parser.parse_args()
    allow_many_files()
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        pythons = {"envserver": Path(sys.executable), "released": release.install() / "bin/python"}
        rows = list(itertools.product(given.cases, pythons))
        entries = [(CASES[case], release.Version(pythons[name], Path(scratch))) for case, name in rows]
        psutil.cpu_percent()
        results = measure(entries, given.slots, given.warm_up, given.seconds)
    host = f"{machine()}, {psutil.cpu_percent():.0f}% of the CPU in use"  # a full host adds no sandboxes
    table = Table("set-up and grading", "server", "engine busy", "most rollouts at once", "failed", box=box.MARKDOWN)
    missed = False
    for (case, name), (busy, most, failed) in zip(rows, results, strict=True):
        table.add_row(CASES[case].title, name, f"{busy:.1%}", f"{most:,}", str(failed))
        missed |= name == "envserver" and (busy < TARGET or failed > 0)
    Console(highlight=False, width=200).print(f"an engine of {given.slots} slots; {host}", table)
    sys.exit(missed)


if __name__ == "__main__":
    main()
