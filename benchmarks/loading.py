"""What it costs to load a large local file: the first 5 tasks, all of them, and all of them in 4 workers.

python -m benchmarks.loading [--gigabytes 1]
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import ProcessTree, clean_environment

ROW_BYTES = 4000
BATCH = 5000


@dataclass
class Cost:
    seconds: float
    private_mb: float
    page_cache_mb: float
    written_mb: float

    @property
    def memory_mb(self) -> float:
        return self.private_mb + self.page_cache_mb


def batches(gigabytes: float) -> Iterator[list[dict[str, str]]]:
    """Random text, so that the Parquet file is as large as the JSONL one."""
    generator = random.Random(0)
    for first in range(0, int(gigabytes * 1e9 / ROW_BYTES), BATCH):
        numbers = range(first, first + BATCH)
        yield [{"question": generator.randbytes(ROW_BYTES // 2).hex(), "answer": str(n)} for n in numbers]


def write(path: Path, gigabytes: float) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if path.suffix == ".parquet":
        with pq.ParquetWriter(path, pa.schema({"question": pa.string(), "answer": pa.string()})) as writer:
            for rows in batches(gigabytes):
                writer.write_table(pa.Table.from_pylist(rows))
    else:
        with path.open("w") as file:
            for rows in batches(gigabytes):
                file.writelines(json.dumps(row) + "\n" for row in rows)


def private_bytes() -> int:
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines() if "RssAnon" in line)
    return int(fields["RssAnon"].split()[0]) * 1024


def work(path: str, limit: str) -> None:
    """Loads the taskset as a worker does, reads tasks from all over it, and stays until it is stopped."""
    import envserver.tasksets.dataset
    import envserver.workers.data.arrow  # noqa: F401  (the libraries are not data, so they load before the clock starts)
    from envserver.workers.config import RolloutConfig
    from envserver.workers.running.environment import Environment

    config = RolloutConfig.parse({"tasksets": {"big": {"name": "dataset", "data": path, "limit": json.loads(limit)}}})
    before, began = private_bytes(), time.perf_counter()
    environment = Environment("big", config.tasksets["big"], config)
    seconds = time.perf_counter() - began
    for example in range(0, environment.size, 20):
        assert environment.task(example, None).answer == str(example)
    print(json.dumps([seconds, private_bytes() - before]), flush=True)
    sys.stdin.read()


def measure(path: Path, limit: int | None, workers: int) -> Cost:
    """Starts with no cache of ours, and none of the file in the kernel's."""
    cache = path.parent / ".cache"
    shutil.rmtree(cache, ignore_errors=True)
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    argv = [sys.executable, "-m", "benchmarks.loading", "--work", str(path), json.dumps(limit)]
    with contextlib.ExitStack() as stack:
        trees = [
            stack.enter_context(ProcessTree(argv, clean_environment(path.parent), path.parent / f"{n}.log", piped=True))
            for n in range(workers)
        ]
        reports = []
        for tree in trees:
            if not tree.root.stdout or not (line := tree.root.stdout.readline()):
                raise tree.failure("did not load")
            reports.append(json.loads(line))
        written = [file for file in cache.rglob("*") if file.is_file()]
        resident = subprocess.check_output(["fincore", "--bytes", "--noheadings", "--output=RES", path, *written])
    return Cost(
        seconds=max(seconds for seconds, _ in reports),
        private_mb=sum(private for _, private in reports) / 1e6,
        page_cache_mb=sum(map(int, resident.split())) / 1e6,
        written_mb=sum(file.stat().st_size for file in written) / 1e6,
    )


def report(path: Path) -> None:
    first, full, four = measure(path, 5, 1), measure(path, None, 1), measure(path, None, 4)
    print(f"\n{path.suffix[1:]}, {path.stat().st_size / 1e9:.2f} GB")
    print(f"{'':16}{'seconds':>10}{'private MB':>12}{'page cache MB':>15}{'written MB':>12}")
    for name, cost in (("first 5", first), ("all, 1 worker", full), ("all, 4 workers", four)):
        print(f"{name:16}{cost.seconds:10.3f}{cost.private_mb:12.1f}{cost.page_cache_mb:15.1f}{cost.written_mb:12.1f}")
    print(
        f"first 5: {full.seconds / first.seconds:.0f}x faster, in {first.memory_mb / full.memory_mb:.1%} of the memory"
    )
    print(f"4 workers: {four.memory_mb / full.memory_mb:.2f}x the memory of one")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        work(*arguments.work)
        return
    if not shutil.which("fincore"):
        sys.exit("this needs fincore, from util-linux (Debian: apt-get install util-linux-extra)")
    for name in ("rows.jsonl", "rows.parquet"):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder) / name, arguments.gigabytes)
            report(Path(folder) / name)


if __name__ == "__main__":
    main()
