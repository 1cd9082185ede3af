"""Trainers that take rollouts, update their weights in pauses, and audit all that they get."""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter
from collections.abc import Iterator

from benchmarks.chaos.engines import Weights
from benchmarks.chaos.notes import EXAMPLES
from envserver import Client, RolloutOutput
from tests.support.engine import END, render
from tests.support.network import Relay

FAILURES = (
    "delivered twice",
    "scored other than 1",
    "with wrong tokens",
    "tokens with a wrong version",
    "calls raised",
)
_IN_FLIGHT = 12


class Trainer:
    """Trains one adapter or, with None, the server's own model, for which it pauses the whole server."""

    def __init__(
        self, stack: contextlib.ExitStack, address: str, model: str | None, taskset: str, weights: Weights, seed: int
    ) -> None:
        self.relay = stack.enter_context(Relay(address))
        self.client = stack.enter_context(Client(self.relay.address, connect_timeout=60))
        self.asked: Counter[int] = Counter()
        self.delivered: Counter[int] = Counter()
        self.failures = Counter(dict.fromkeys(FAILURES, 0))
        self.errors: Counter[str] = Counter()
        self.reruns = self.pauses = 0
        self.has_enough = False
        self._model, self._taskset, self._weights = model, taskset, weights
        self._random = random.Random(seed)
        self._ids: set[str] = set()
        self._stall: tuple[float, threading.Event] | None = None
        weights.versions[model] = 0
        self.client.set_policy_version(0, model=model)
        self.reader = threading.Thread(target=self._counting_raises, args=[self._read], daemon=True)
        self.updater = threading.Thread(target=self._counting_raises, args=[self._update], daemon=True)

    def stall_in_a_pause(self, seconds: float) -> None:
        """Silences the client in its next pause, as a held GIL does. Returns when that has begun."""
        self._stall = seconds, (begun := threading.Event())
        begun.wait(120)

    def _counting_raises(self, work) -> None:
        try:
            work()
        except Exception:
            self.failures["calls raised"] += 1
            self._weights.loading.discard(self._model)
            self.client.resume(model=self._model)  # so that the other trainers can finish
            raise

    def _examples(self) -> Iterator[int]:
        for example in itertools.cycle(range(EXAMPLES)):
            if self.has_enough:
                return
            self.asked[example] += 1
            yield example

    def _read(self) -> None:
        for output in self.client.rollouts(
            self._examples(), taskset=self._taskset, model=self._model, max_in_flight=_IN_FLIGHT
        ):
            self._audit(output)

    def _update(self) -> None:
        model, weights = self._model, self._weights
        while self.reader.is_alive():
            time.sleep(self._random.uniform(1, 5))
            self.client.pause(model=model)
            weights.loading.add(model)
            weights.versions[model] += 1
            if self._stall:
                (seconds, begun), self._stall = self._stall, None
                self.client._connection.post(lambda _, seconds=seconds, begun=begun: begun.set() or time.sleep(seconds))
            time.sleep(0.15)
            self.client.set_policy_version(weights.versions[model], model=model)
            weights.loading.remove(model)
            self.client.resume(model=model)
            self.pauses += 1

    def _audit(self, output: RolloutOutput) -> None:
        self.failures["delivered twice"] += output.rollout_id in self._ids
        self._ids.add(output.rollout_id)
        self.delivered[output.example_id] += 1
        self.reruns += output.attempt > 1
        messages = output.prompt + output.completion
        if output.reward != (None if output.error else 1):
            self.failures["scored other than 1"] += 1
            said = [message["content"] for message in output.completion]
            print(
                f"  scored {output.reward}, {output.stop_condition}: {said}, in {output.timing.run:.1f} s", flush=True
            )
        if output.error:
            self.errors[output.error.type] += 1
            print(f"  {output.error.type} in attempt {output.attempt}: {output.error.message[:200]}", flush=True)
            return
        for turn in output.trajectory:
            branch, version = output.branches[turn.branch], int(messages[turn.message]["content"].split()[0])
            labels = branch.policy_versions[turn.start : turn.end]
            self.failures["tokens with a wrong version"] += sum(label != version for label in labels)
        if output.reward == 1:
            sent = render(messages, output.oai_tools)
            sent = sent[: len(sent) - sent[::-1].index(END)]  # without the opening of another turn
            self.failures["with wrong tokens"] += [branch.token_ids.tolist() for branch in output.branches] != [sent]
