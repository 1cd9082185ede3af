"""Run sandboxed rollouts for three trainers while hosts, the broker and replicas fail, and count what went wrong."""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from benchmarks import lineup, peer
from benchmarks.chaos.rig import Rig
from benchmarks.instant_engine import instant_engine
from benchmarks.job import Job
from benchmarks.processes import free_port
from benchmarks.workload import Workload

SILENCE_THAT_MEANS_LOST = 120
LEAST_BETWEEN_FAULTS = 30
"""Rollouts, so that each fault meets work under way."""


def storm(args: argparse.Namespace) -> bool:
    injected: Counter[str] = Counter()
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        rig = Rig(stack, args.runtimes, args.seed)
        trainers = rig.trainers
        for trainer in trainers:
            trainer.reader.start()
            trainer.updater.start()
        kinds = [(name, inject) for name, inject in rig.faults().items() if any(word in name for word in args.only)]
        schedule = [kinds[number % len(kinds)] for number in range(args.faults)]
        rig.random.shuffle(schedule)
        for number, (name, inject) in enumerate(schedule, start=1):
            due = args.rollouts * number // (args.faults + 1)
            if not reaches(rig, max(due, delivered(rig) + LEAST_BETWEEN_FAULTS)):
                break
            print(f"{time.monotonic() - began:5.0f} s, {delivered(rig):,} rollouts: {name}", flush=True)
            inject()
            injected[name] += 1
        went_on = reaches(rig, max(args.rollouts, delivered(rig) + LEAST_BETWEEN_FAULTS))
        for trainer in trainers:
            trainer.has_enough = True
        for trainer in trainers:
            trainer.reader.join(SILENCE_THAT_MEANS_LOST)
            trainer.updater.join(10)
        failures = Counter({"lost": sum((trainer.asked - trainer.delivered).total() for trainer in trainers)})
        for trainer in trainers:
            failures.update(trainer.failures)
        failures.update({"calls in a pause": rig.weights.calls_in_a_pause, "processes left": rig.stop()})
    errors = sum((trainer.errors for trainer in trainers), Counter())
    pauses, reruns = sum(trainer.pauses for trainer in trainers), sum(trainer.reruns for trainer in trainers)
    print(
        f"envserver: {delivered(rig):,} rollouts, {pauses} pauses, {injected.total()} faults of {len(injected)} kinds"
    )
    print(f"  ran more than once on one broker: {reruns:,}; ended as typed errors: {dict(errors) or 0}")
    print("  " + ", ".join(f"{count} {what}" for what, count in failures.items()))
    return went_on and injected.total() == args.faults and not any(failures.values())


def delivered(rig: Rig) -> int:
    return sum(sum(list(trainer.delivered.values())) for trainer in rig.trainers)


def reaches(rig: Rig, count: int) -> bool:
    seen, since = 0, time.monotonic()
    while (now := delivered(rig)) < count and time.monotonic() - since < SILENCE_THAT_MEANS_LOST:
        if now > seen:
            seen, since = now, time.monotonic()
        time.sleep(0.1)
    return now >= count


def kill_one_peer_worker() -> None:
    contender = replace(lineup.VERIFIERS, client=lineup.program("verifiers_losses", peer.PYTHON))
    contender.prepare()
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch, instant_engine(Workload(200), Path(scratch)) as url:
        job = Job(Workload(200), f"tcp://127.0.0.1:{free_port()}", url, workers=2, concurrency=128)
        with lineup.running(contender, job) as run:
            run.roll_out(1)
            next(member for member in run.server.members() if "--multiprocessing-fork" in member.cmdline()).kill()
            print(f"verifiers, one of two workers killed: {run.client.root.stdout.readline().decode().strip()}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--rollouts", type=int, default=20_000, help="at least; they go on until the last fault")
    parser.add_argument("--faults", type=int, default=34)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="WORD", help="the faults with one of these in their name"
    )
    parser.add_argument(
        "--runtimes", nargs="+", default=["subprocess", "sandbox"], help="shared out among the trainers"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-peer", action="store_true", help="leave verifiers out")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.inside:  # in a mount namespace of its own, the small file systems go when the run does
        unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
        os.execvp("unshare", [*unshare, sys.executable, "-m", "benchmarks.chaos", *sys.argv[1:], "--inside"])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # with its clean-up
    passed = storm(args)
    if not args.no_peer:
        kill_one_peer_worker()
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
