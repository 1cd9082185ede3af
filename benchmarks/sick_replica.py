"""Throughput when one of three replicas hangs, slows down or fails, beside what the two good ones do alone."""

import argparse
import asyncio
import collections
import contextlib
import itertools
import sys
import time

from envserver import Client
from tests.e2e.echo import TASKSETS
from tests.support.engine import Fail, StandIn
from tests.support.server import Serve

FAULTS = ("hung", "hung, but passes probes", "20 times slower", "500 to real calls")
SETTLING = 30


class Replica(StandIn):
    """Samples `batch` calls at a time, each for `seconds`, and queues the rest."""

    fault = None

    def __init__(self, seconds: float, batch: int) -> None:
        super().__init__(self._echo)
        self._seconds, self._batch = seconds, asyncio.Semaphore(batch)

    async def _chat(self, request):
        if self.fault == "hung":
            await asyncio.Future()
        return await super()._chat(request)

    async def _echo(self, body):
        self.calls.clear()
        if self.fault == "500 to real calls":
            return Fail(500)
        async with self._batch:
            await asyncio.sleep(self._seconds * (20 if self.fault == "20 times slower" else 1))
        if self.fault and self.fault.startswith("hung"):
            await asyncio.Future()
        return body["messages"][-1]["content"]


def measure(fault: str | None, args: argparse.Namespace) -> tuple[float, int]:
    """Return the rollouts a second once the fault is `SETTLING` seconds old, and the errors from start to end."""
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(Replica(args.seconds, args.batch)) for _ in range(3 if fault else 2)]
        urls = ",".join(replica.url for replica in replicas)
        flags = ("--taskset", f"{TASKSETS}:Echo", "--inference-url", urls, "--worker.concurrency", args.slots)
        client = stack.enter_context(Client(stack.enter_context(Serve(*flags)).address))
        outputs = client.rollouts(itertools.cycle(range(1000)), n=4)
        errors = collections.Counter()

        def read(seconds: float) -> float:
            began, count = time.monotonic(), 0
            for output in outputs:
                count += 1
                errors[output.reward != 1] += 1
                if time.monotonic() > began + seconds:
                    break
            return count / (time.monotonic() - began)

        read(3)
        if fault:
            replicas[0].fault = fault
            read(SETTLING)
        return read(args.watch), errors[True]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sick_replica", description=__doc__)
    parser.add_argument("--slots", type=int, default=48)
    parser.add_argument("--batch", type=int, default=64, help="calls that a replica samples at once")
    parser.add_argument("--seconds", type=float, default=1.0, help="of one call")
    parser.add_argument("--watch", type=float, default=20)
    args = parser.parse_args()
    good, _ = measure(None, args)
    print(f"two good replicas: {good:.1f} rollouts a second", flush=True)
    passed = True
    for fault in FAULTS:
        rate, errors = measure(fault, args)
        print(f"and a third, {fault}: {rate / good:.0%} of that after {SETTLING} s, {errors} errors", flush=True)
        passed &= rate >= 0.9 * good and not errors
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
