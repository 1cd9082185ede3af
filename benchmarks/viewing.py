"""Generate a large recorded run, and measure what `envserver view` needs to index it and to answer about it."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
import urllib.request
from array import array
from pathlib import Path

import psutil

from benchmarks.workload import PROMPT, Workload
from envserver import Branch, RolloutOutput
from envserver._evaluation.lines import to_line
from envserver._recording.growing_run import GrowingRun
from envserver.protocol.output import Turn, Usage

GROUP, TASKS, VERSIONS = 8, 5000, 1000
QUERIES = {
    "the run's figures": "run",
    "a page of the table, by reward": "table?sort=reward&order=desc&page=100",
    "the plots": "curves",
    "the tasks whose reward jumped": "tasks?kind=jumped",
    "a rollout's group": "group?id=g77-3",
}
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def template() -> bytes:
    """A line of the `short` workload, with a % field for each value that differs between rollouts."""
    work = Workload(200)
    read, sampled = work.read_ids(0), work.sampled_ids(0)
    arrays = array("i", read + sampled), [0] * len(read) + [1] * 200, array("f", [0] * len(read) + work.logprobs(0))
    output = RolloutOutput(
        rollout_id="g%(group)d-%(member)d",
        group_id="g%(group)d",
        example_id=-101,
        task="%(taskset)s",
        policy_version=-102,
        reward=-103,
        metrics={"correct": -103},
        prompt=[{"role": "user", "content": PROMPT}],
        completion=[{"role": "assistant", "content": work.content(0) + "%(aside)s"}],
        branches=[Branch(*map(bytearray, arrays))],
        trajectory=[Turn("stop", Usage(len(read), 200), 1, 0, len(read), len(read) + 200)],
    )
    line = to_line(output)
    for number, name in ((b"-101", b"task"), (b"-102", b"version"), (b"-103", b"reward")):
        line = line.replace(b":" + number, b":%(" + name + b")d")
    return line


def generate(folder: Path, rollouts: int) -> None:
    line, chance, groups = template(), random.Random(0), rollouts // GROUP
    with GrowingRun(folder, "recorded") as run:
        for group in range(groups):
            shared = {b"group": group, b"task": chance.randrange(TASKS), b"version": group * VERSIONS // groups}
            shared |= {b"taskset": (b"math", b"code")[group % 2], b"aside": b" A needle." * (group % 1000 == 0)}
            solved = (chance.random() < 0.2 + 0.6 * group / groups for _ in range(GROUP))
            run.append(b"".join(line % (shared | {b"member": at, b"reward": won}) for at, won in enumerate(solved)))


def measure(folder: Path) -> None:
    with subprocess.Popen([sys.executable, "-m", "envserver", "view", folder], stdout=subprocess.PIPE) as viewer:
        url, process, spent = viewer.stdout.readline().decode().strip(), psutil.Process(viewer.pid), 0.0

        def get(query: str) -> dict:
            with _direct.open(f"{url}api/{query}") as response:
                return json.load(response)

        def report(step: str, times: int = 1) -> None:
            nonlocal spent
            before, spent = spent, sum(process.cpu_times()[:2])
            peak = Path(f"/proc/{viewer.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
            print(f"| {step} | {(spent - before) / times:.2f} s | {int(peak) / 1024:.0f} MiB |", flush=True)

        try:
            report("starting, to the first page")
            while (run := get("run"))["loading"]:
                time.sleep(10)
            report(f"indexing {run['figures']['rollouts']:,} rollouts, {run['bytes'] / 1e9:.1f} GB")
            for step, query in QUERIES.items():
                for _ in range(3):
                    get(query)
                report(step, 3)
            while (table := get("table?text=needle"))["unsearched"]:
                pass
            report(f"searching all the text, with {table['matching']:,} found")
        finally:
            viewer.kill()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.viewing", description=__doc__)
    parser.add_argument("--rollouts", type=int, default=1_000_000, help="each takes about 8 kB of disk")
    parser.add_argument("--keep", type=Path, help="a folder to leave the run in, or to take it from")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        folder = args.keep or Path(scratch, "run")
        if not folder.exists():
            generate(folder, args.rollouts)
        measure(folder)


if __name__ == "__main__":
    main()
