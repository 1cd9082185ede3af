"""Compare envserver with its released commit, or with `verifiers`, on five bash commands in a new sandbox."""

import argparse
import contextlib
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from rich import box
from rich.console import Console
from rich.table import Table
from uv import find_uv_bin

from benchmarks import peer
from benchmarks.job import Job
from benchmarks.lineup import ENVSERVER_COMMAND, Contender, _released, program, running
from benchmarks.processes import ROOT, ProcessTree, clean_environment, free_port, wait_for_port
from benchmarks.workload import MIN_TOKENS, Workload

WORKERS, CONCURRENCY = 2, 4
RUNTIMES = {"released": ("subprocess", "sandbox", "docker"), "verifiers": ("subprocess", "docker")}


def envserver(name: str, *runtime: str) -> Contender:
    def serve(job: Job) -> list[str]:
        taskset = ROOT / "benchmarks" / "contenders" / "envserver_shell.py"
        flags = ["--workers", str(job.workers), "--bind", job.address, "--inference-url", job.inference_url]
        return [ENVSERVER_COMMAND, "serve", "--taskset", str(taskset), "--harness", "bash", *runtime, *flags]

    return Contender(name, serve, program("envserver_shell"))


def verifiers(name: str, harness: str, runtime: dict[str, str]) -> Contender:
    agent = json.dumps({"harness": {"id": harness}, "runtime": runtime})
    server, client = (program(f"verifiers_shell_{part}", peer.PYTHON) for part in ("server", "client"))
    return Contender(name, lambda job: [*server(job), agent], client, peer.install, _peer_environment)


def _peer_environment(scratch: Path) -> dict[str, str]:
    """Its own bash harness installs its program's packages with uv, during the warm-up."""
    index = {name: value for name, value in os.environ.items() if name.startswith(("UV_", "SSL_CERT_"))}
    uv = {"UV_CACHE_DIR": str(peer.CACHE / "uv"), "UV_PYTHON": str(peer.PYTHON), "UV_PYTHON_DOWNLOADS": "never"}
    path = os.pathsep.join([str(Path(find_uv_bin()).parent), os.environ["PATH"]])
    return peer.environment(scratch) | index | uv | {"PATH": path}


def lineup(runtime: str, image: str, against: str) -> list[Contender]:
    """The first contender is the one that the others are held against."""
    flags = ("--runtime", runtime, *(("--runtime.image", image) if runtime == "docker" else ()))
    # Warm containers would be started between turns, where nothing counts their cost.
    cold = ("--runtime.most-warm", "0") if runtime == "docker" else ()
    ours = envserver("envserver", *flags, *cold)
    if against == "released":
        return [ours, _released("released", envserver("released", *flags))]
    if runtime == "subprocess":
        return [
            ours,
            verifiers("verifiers, its bash harness", "bash", {"type": "subprocess"}),
            verifiers("verifiers, loop in the worker", "verifiers_shell", {"type": "subprocess"}),
        ]
    return [
        ours,
        envserver("envserver, open network", *flags, *cold, "--runtime.network", "open"),
        verifiers("verifiers, loop in the worker", "verifiers_shell", {"type": "docker", "image": image}),
    ]


def machine_cpu_seconds() -> float:
    """Also counts Docker's Engine and containers, and the kernel's threads that take namespaces apart."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


def warm_up(contender: Contender, url: str, seconds: float, stack: contextlib.ExitStack) -> Callable[[], list[float]]:
    """Return a function that times one turn: seconds a rollout, by the clock, its processes' CPU and the machine's."""
    contender.prepare()
    job = Job(Workload(MIN_TOKENS), f"tcp://127.0.0.1:{free_port()}", url, WORKERS, CONCURRENCY)
    run = stack.enter_context(running(contender, job))
    run.roll_out(CONCURRENCY)
    run.server.wait_until_idle()
    began = time.perf_counter()
    run.roll_out(CONCURRENCY)  # a worker that was still starting missed the first round
    count = CONCURRENCY * max(2, math.ceil(seconds / (time.perf_counter() - began)))

    def turn() -> list[float]:
        own, machine, began = run.cpu_seconds(), machine_cpu_seconds(), time.perf_counter()
        run.roll_out(count)
        took = time.perf_counter() - began
        run.server.wait_until_idle()  # what it does after the last result is its cost too
        machine = machine_cpu_seconds() - machine
        return [spent / count for spent in (took, run.cpu_seconds() - own, machine)]

    return turn


def compare(runtime: str, contenders: list[Contender], url: str, rounds: int, seconds: float) -> Table:
    """A machine's speed drifts, so the contenders take turns, and each ratio is the median of the rounds' own."""
    print(f"{runtime}: {len(contenders)} contenders, {rounds} rounds", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        turns = [warm_up(contender, url, seconds, stack) for contender in contenders]
        by_round = [[turn() for turn in turns] for _ in range(rounds)]
    headings = [part for name in ("clock ms", "CPU ms", "machine's CPU ms") for part in (name, "envserver to it")]
    table = Table(runtime, *headings, box=box.MARKDOWN)
    for row, contender in enumerate(contenders):
        cells = []
        for column in range(3):
            ratio = statistics.median(spent[0][column] / spent[row][column] for spent in by_round)
            milliseconds = 1000 * statistics.median(spent[row][column] for spent in by_round)
            cells += [f"{milliseconds:,.1f}", f"{ratio:.2g}" if row else ""]
        if runtime == "docker":  # most of its work is done outside the contender's processes
            cells[2:4] = "", ""
        table.add_row(contender.name, *cells)
    return table


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sandboxes", description=__doc__)
    parser.add_argument("--against", choices=RUNTIMES, default="released")
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES["released"])
    parser.add_argument("--image", default="python:3.12-slim", help="it needs bash and python3")
    parser.add_argument("--rounds", type=int, default=5, help="how many turns each contender takes")
    parser.add_argument("--seconds", type=float, default=2, help="roughly how long a turn lasts")
    args, console, port = parser.parse_args(), Console(highlight=False, width=140), free_port()
    runtimes = args.runtimes or RUNTIMES[args.against]
    if not set(runtimes) <= set(RUNTIMES[args.against]):
        parser.error(f"{args.against} is compared only on {' and '.join(RUNTIMES[args.against])}")
    argv = [sys.executable, "-m", "benchmarks.contenders.shell_engine", str(port)]
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as scratch,
        ProcessTree(argv, clean_environment(Path(scratch)), Path(scratch, "stand-in.log")) as engine,
    ):
        wait_for_port(port, engine)
        for runtime in runtimes:
            contenders = lineup(runtime, args.image, args.against)
            console.print(compare(runtime, contenders, f"http://127.0.0.1:{port}/v1", args.rounds, args.seconds))
    console.print(
        f"workers: {WORKERS}, in flight: {CONCURRENCY}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}"
    )


if __name__ == "__main__":
    main()
