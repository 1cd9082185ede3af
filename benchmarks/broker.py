"""The broker alone: how many results it passes from instant workers to one client for each second of its CPU time."""

import argparse
import queue
import statistics
import sys
import tempfile
import time
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.compare import figure, machine
from benchmarks.lineup import ENVSERVER_COMMAND
from benchmarks.processes import ProcessTree, allow_many_files, clean_environment, free_port
from envserver import Client
from envserver.protocol import messages as wire
from envserver.protocol.framing import encode
from envserver.protocol.ledger import Ending, Ledger
from envserver.protocol.request import RunSpec
from tests.released import install as release

# Workers, rollouts in flight, and the bytes of a result: those of the `short`, `long` and `tools` workloads.
CASES = [(2, 512, 4_400), (256, 8192, 4_400), (256, 1024, 116_000), (256, 256, 450_000), (256, 32, 4_400)]


class Trainer:
    """Keeps a number of requests open. It leaves results undecoded, so as not to be the slowest part."""

    def __init__(self, client: Client, in_flight: int, size: int) -> None:
        self.results = 0
        self.faults: queue.SimpleQueue[Ending] = queue.SimpleQueue()
        self._result, self._spec = bytes(size), encode(RunSpec())
        self._ledger = client._connection.ledger
        client._connection.post(lambda ledger: [self._submit(ledger) for _ in range(in_flight)])

    def _submit(self, ledger: Ledger) -> None:
        ledger.submit(wire.Run(0, "instant", 0, "0123456789ab-12345"), self._spec, self._arrive)

    def _arrive(self, _: wire.Run, ending: Ending) -> None:
        if ending != self._result:
            self.faults.put(ending)
            return
        self.results += 1
        self._submit(self._ledger)


def measure(
    workers: int, in_flight: int, size: int, seconds: float, scratch: Path, is_released: bool
) -> list[tuple[float, float]]:
    """For each of three spans: results per CPU-second of the broker, and per second."""
    bind, worker_bind = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
    serve = [ENVSERVER_COMMAND, "serve", "instant", "--workers", "0", "--bind", bind, "--worker-bind", worker_bind]
    serve += ["--inference-url", "http://127.0.0.1:9/v1"]  # only workers would call it
    pool = [sys.executable, "-m", "benchmarks.contenders.instant_workers", worker_bind, str(workers), str(size)]
    environment = clean_environment(scratch)
    if is_released:  # the broker alone, under the same client and workers
        serve[:1] = [str(release.install() / "bin/python"), "-P", "-m", "envserver"]
        environment["PYTHONPATH"] = str(release.install() / "source")
    with (
        ProcessTree(serve, environment, scratch / "broker.log") as broker,
        ProcessTree(pool, clean_environment(scratch), scratch / "workers.log") as crowd,
        Client(bind, connect_timeout=60) as client,
    ):
        while len(client.status().workers) < workers:
            crowd.check_running()
            time.sleep(0.1)
        trainer, spans = Trainer(client, in_flight, size), []
        for _ in range(4):
            results, cpu, began = trainer.results, broker.cpu_seconds(), time.perf_counter()
            time.sleep(seconds)
            results = trainer.results - results
            spans.append((results / (broker.cpu_seconds() - cpu), results / (time.perf_counter() - began)))
        status = client.status()
        if not trainer.faults.empty() or status.requeued or len(status.workers) != workers:
            raise broker.failure("lost a worker, or passed a wrong result on")
    return spans[1:]  # the first is the warm-up


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.broker", description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.5, help="the length of each of three spans")
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="which rows, from 0")
    parser.add_argument("--turns", type=int, default=1, help="how often this and the released broker take turns")
    given = parser.parse_args()
    allow_many_files()
    headings = "workers", "in flight", "result kB", "results per CPU-second", "range", "results a second"
    table = Table(*headings, "released, per CPU-second", "ratio", box=box.MARKDOWN)
    for workers, in_flight, size in (CASES[index] for index in given.cases):
        spans: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
        for is_released in [False, True] * given.turns:
            with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
                spans[is_released] += measure(workers, in_flight, size, given.seconds, Path(scratch), is_released)
        by_cpu, by_clock = zip(*spans[False], strict=True)
        ours, released = statistics.median(by_cpu), statistics.median(rate for rate, _ in spans[True])
        spread = f"{figure(min(by_cpu))} to {figure(max(by_cpu))}"
        figures = figure(ours), spread, figure(statistics.median(by_clock)), figure(released), f"{ours / released:.2f}"
        table.add_row(str(workers), f"{in_flight:,}", f"{size / 1000:g}", *figures)
    Console(highlight=False, width=200).print(machine(), table)


if __name__ == "__main__":
    main()
