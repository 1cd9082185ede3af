"""Weight updates under running rollouts, and how busy the batch stream keeps an engine with long-tailed latency."""

import argparse
import asyncio
import itertools
import random
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from envserver import Client
from tests.e2e.echo import serve
from tests.support.engine import StandIn
from tests.support.server import wait_for
from tests.support.token_engine import write_tokenizer
from tests.support.updates import TURNS, UpdatingEngine, mislabelled, serve_chat, update_weights

SLOTS, GROUPS, N = 64, 16, 4
MEDIAN_SECONDS, SIGMA, LONGEST_SECONDS = 0.3, 1.0, 6.0
TRAINING_STEP = 0.2


def weight_updates(rollouts: int, updates: int) -> bool:
    outputs = []
    with (
        tempfile.TemporaryDirectory() as folder,
        UpdatingEngine(write_tokenizer(Path(folder)), reports_spans=True, step=0.02) as engine,
        serve_chat(engine, "--workers", "2", "--retries.model.max-retries", "0") as server,
        Client(server.address) as client,
    ):
        client.set_policy_version(0)
        reader = threading.Thread(target=outputs.extend, args=[client.rollouts(range(rollouts), max_in_flight=64)])
        reader.start()
        for number, how in zip(range(1, updates + 1), itertools.cycle(["abort", "keep", "drain"])):
            wait_for(lambda due=rollouts * number // (updates + 2): len(outputs) >= due)
            update_weights(client, engine, how)
        reader.join()
    scored = [output for output in outputs if output.reward == TURNS]
    tokens = sum(sum(output.branches[0].loss_mask) for output in scored)
    failures = {
        "lost": rollouts - len({output.example_id for output in scored}),
        "restarted": sum(output.attempt > 1 for output in outputs),
        "tokens sampled and thrown away": sum(len(call.token_ids) for call in engine.calls) - tokens,
        "tokens with a wrong version": sum(map(mislabelled, scored)),
    }
    crossed = sum(max(output.branches[0].policy_versions) > output.policy_version for output in scored)
    print(f"{engine.version} updates during {rollouts:,} rollouts of {TURNS} turns; {crossed} rollouts crossed one")
    print("  " + ", ".join(f"{count} {what}" for what, count in failures.items()))
    return not any(failures.values())


class FixedCapacity(StandIn):
    """Runs a fixed number of generations at once, each for a log-normal time."""

    def __init__(self, slots: int = SLOTS, median: float = MEDIAN_SECONDS, longest: float = LONGEST_SECONDS) -> None:
        super().__init__(self._generate)
        self._size, self._median, self._longest = slots, median, longest
        self.spans: list[list[float]] = []
        self._slots = asyncio.Semaphore(slots)
        self._random = random.Random(0)

    async def _generate(self, body: dict) -> str:
        async with self._slots:
            self.spans.append(span := [time.monotonic(), float("inf")])
            try:
                await asyncio.sleep(min(self._longest, self._median * self._random.lognormvariate(0, SIGMA)))
            finally:
                span[1] = time.monotonic()
        return "done"

    def busy(self, start: float, end: float) -> float:
        seconds = sum(max(0, min(end, to) - max(start, since)) for since, to in self.spans)
        return seconds / (self._size * (end - start))


def utilisation(name: str, batches: Callable[[Client], Iterable[object]], seconds: float) -> float:
    with FixedCapacity() as engine, serve(engine) as server, Client(server.address) as client:
        steps = []
        for _ in batches(client):
            steps.append(time.monotonic())
            if steps[-1] - steps[0] > seconds:
                break
            time.sleep(TRAINING_STEP)
        busy = engine.busy(steps[0], steps[-1])
    print(f"{name}: engine {busy:.1%} busy, {(len(steps) - 1) / (steps[-1] - steps[0]):.2f} batches a second")
    return busy


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.async_rl", description=__doc__)
    parser.add_argument("--rollouts", type=int, default=2000, choices=range(100, 2001), metavar="100..2000")
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=30)
    args = parser.parse_args()
    exact = weight_updates(args.rollouts, args.updates)
    busy = utilisation("batch stream", lambda client: client.batches(size=GROUPS, n=N), args.seconds)
    utilisation(
        "waiting for each whole batch",
        lambda client: (list(client.groups(range(GROUPS), N)) for _ in itertools.count()),
        args.seconds,
    )
    sys.exit(0 if exact and busy >= 0.95 else 1)


if __name__ == "__main__":
    main()
