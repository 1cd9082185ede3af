"""Compare envserver with `verifiers` on a rollout of five bash commands, in a subprocess runtime and in Docker."""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from uv import find_uv_bin

from benchmarks import peer
from benchmarks.job import Job
from benchmarks.lineup import ENVSERVER_COMMAND, Contender, program, running
from benchmarks.processes import ROOT, ProcessTree, clean_environment, free_port, wait_for_port
from benchmarks.workload import MIN_TOKENS, Workload

WORKERS, CONCURRENCY = 2, 4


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


def lineups(image: str) -> dict[str, list[Contender]]:
    """By runtime. The first of each is the one that the others are held against."""
    docker = ("--runtime", "docker", "--runtime.image", image)
    return {
        "subprocess": [
            envserver("envserver"),
            verifiers("verifiers, its bash harness", "bash", {"type": "subprocess"}),
            verifiers("verifiers, loop in the worker", "verifiers_shell", {"type": "subprocess"}),
        ],
        "docker": [
            envserver("envserver", *docker),
            envserver("envserver, open network", *docker, "--runtime.network", "open"),
            verifiers("verifiers, loop in the worker", "verifiers_shell", {"type": "docker", "image": image}),
        ],
    }


def measure(contender: Contender, url: str, seconds: float) -> tuple[int, float, float]:
    """After a warm-up: how many rollouts ran, their rate, and the CPU seconds of each."""
    contender.prepare()
    job = Job(Workload(MIN_TOKENS), f"tcp://127.0.0.1:{free_port()}", url, WORKERS, CONCURRENCY)
    with running(contender, job) as run:
        run.roll_out(CONCURRENCY)
        run.server.wait_until_idle()
        began = time.perf_counter()
        run.roll_out(CONCURRENCY)  # a worker that was still starting missed the first round
        count = CONCURRENCY * max(2, math.ceil(seconds / (time.perf_counter() - began)))
        cpu_before, began = run.cpu_seconds(), time.perf_counter()
        run.roll_out(count)
        return count, count / (time.perf_counter() - began), (run.cpu_seconds() - cpu_before) / count


def compare(runtime: str, contenders: list[Contender], url: str, seconds: float) -> Table:
    table = Table(runtime, "rollouts", "a second", "envserver's rate to it", "CPU ms each", box=box.MARKDOWN)
    ours = None
    for contender in contenders:
        print(f"{runtime}: {contender.name}", file=sys.stderr)
        count, rate, cpu = measure(contender, url, seconds)
        ours = ours or rate
        # The Engine, and all that runs in a container, is outside the contender's processes.
        cost = "" if runtime == "docker" else f"{1000 * cpu:,.0f}"
        table.add_row(contender.name, str(count), f"{rate:.2f}", f"{ours / rate:.1f}x", cost)
    return table


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sandboxes", description=__doc__)
    parser.add_argument("--runtimes", nargs="+", choices=lineups(""), default=list(lineups("")))
    parser.add_argument("--image", default="python:3.12-slim", help="it needs bash and python3")
    parser.add_argument("--seconds", type=float, default=6, help="roughly how long each contender is timed for")
    args, console, port = parser.parse_args(), Console(highlight=False, width=120), free_port()
    argv = [sys.executable, "-m", "benchmarks.contenders.shell_engine", str(port)]
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as scratch,
        ProcessTree(argv, clean_environment(Path(scratch)), Path(scratch, "stand-in.log")) as engine,
    ):
        wait_for_port(port, engine)
        for runtime in args.runtimes:
            console.print(compare(runtime, lineups(args.image)[runtime], f"http://127.0.0.1:{port}/v1", args.seconds))
    console.print(
        f"workers: {WORKERS}, in flight: {CONCURRENCY}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}"
    )


if __name__ == "__main__":
    main()
