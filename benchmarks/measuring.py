"""Measures contenders: their CPU side by side, and their latency, memory, start-up and bytes one at a time."""

import contextlib
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.instant_engine import instant_engine, reset
from benchmarks.job import Job
from benchmarks.lineup import Contender, Running, running
from benchmarks.processes import allow_many_files, free_port
from benchmarks.workload import Workload

WORKERS = 2
_WARM_UP = 4
_FEWEST_TIMED = 10


@dataclass(frozen=True)
class Load:
    workload: Workload
    concurrency: int
    delay: float = 0
    """Seconds that a model call takes. With any, `concurrency` rollouts are sent at once, and no more."""


Entry = tuple[Contender, Load]


@dataclass(frozen=True)
class _Started:
    run: Running
    load: Load
    url: str
    first_rollout: float
    idle_megabytes: float

    def batch_for(self, seconds: float) -> int:
        """How many rollouts take about that long."""
        if self.load.delay:
            return self.load.concurrency
        count, took = self.load.concurrency // 2, 0.0
        while took < seconds / 5:
            count, began = 2 * count, time.perf_counter()
            self.run.roll_out(count)
            took = time.perf_counter() - began
        return max(self.load.concurrency, round(count * seconds / took))

    def cpu_ms(self, count: int) -> float:
        reset(self.url, self.load.delay)
        before = self.run.cpu_seconds()
        self.run.roll_out(count)
        return 1000 * (self.run.cpu_seconds() - before) / count


@contextlib.contextmanager
def _started(contender: Contender, load: Load) -> Iterator[_Started]:
    allow_many_files()
    # A stand-in of its own: connecting to a port is slower while earlier connections to it linger.
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch, instant_engine(load.workload, Path(scratch)) as url:
        job = Job(load.workload, f"tcp://127.0.0.1:{free_port()}", url, WORKERS, load.concurrency)
        began = time.perf_counter()
        with running(contender, job) as run:
            run.roll_out(1)
            first_rollout = time.perf_counter() - began
            for _ in range(2):  # a worker that was still starting misses the first round
                run.roll_out(_WARM_UP)
                run.server.wait_until_idle()
            yield _Started(run, load, url, first_rollout, run.server.pss_megabytes())


def cpu_in_turns(entries: list[Entry], rounds: int, seconds: float) -> list[list[float]]:
    """Each entry's CPU milliseconds a rollout, round by round.

    A machine's speed drifts by more than the differences sought. So all are started first, and they take short turns.
    """
    with contextlib.ExitStack() as stack:
        turns = [_turn(contender, load, seconds, stack) for contender, load in entries]
        by_round = [[turn() for turn in turns] for _ in range(rounds)]
    return [list(column) for column in zip(*by_round, strict=True)]


def _turn(contender: Contender, load: Load, seconds: float, stack: contextlib.ExitStack) -> Callable[[], float]:
    def from_cold() -> float:
        with _started(contender, load) as fresh:
            return fresh.cpu_ms(load.concurrency)

    def from_warm() -> float:
        started.run.roll_out(load.concurrency)  # opens the connections that lapsed during the others' turns
        return started.cpu_ms(count)

    if load.delay:  # thousands of lingering connections would slow its next turn
        return from_cold
    started = stack.enter_context(_started(contender, load))
    count = started.batch_for(seconds)
    return from_warm


def alone(contender: Contender, load: Load, seconds: float) -> dict[str, float]:
    """The figures that a neighbour would change, by their headings."""
    with _started(contender, load) as started:
        run, count = started.run, started.batch_for(seconds)
        bytes_before, memory = run.roll_out(0).wire_bytes, []
        reset(started.url, load.delay)
        report = run.roll_out(count, lambda: memory.append(run.server.pss_megabytes()))
        meter = reset(started.url)
        figures = {
            "trainer kB": (report.wire_bytes - bytes_before) / count / 1000,
            "engine kB": meter.body_bytes / count / 1000,
            "busy MB": max([*memory, run.server.pss_megabytes()]),
            "idle MB": started.idle_megabytes,
            "first rollout s": started.first_rollout,
        }
        if load.delay:
            added = [latency - load.delay for latency in report.latencies]
            return _percentiles(added) | figures | {"calls at once": meter.most_open}
        return _percentiles(_one_at_a_time(run, seconds)) | figures


def _one_at_a_time(run: Running, seconds: float) -> list[float]:
    latencies, until = [], time.perf_counter() + seconds
    while len(latencies) < _FEWEST_TIMED or time.perf_counter() < until:
        latencies += run.roll_out(1).latencies
    return latencies


def _percentiles(seconds: list[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    return {f"p{rank} ms": 1000 * ordered[math.ceil(len(ordered) * rank / 100) - 1] for rank in (50, 99)}
