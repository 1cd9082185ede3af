"""A token-in engine whose weights a test can change, and a three-turn taskset to run on it."""

import asyncio
import itertools
import threading

from envserver import Task, Taskset, TasksetConfig, User, reward
from tests.support.server import Serve
from tests.support.token_engine import Sample, TokenEngine

TURNS = 3
REPLY_TOKENS = 6


class Asker(User):
    async def respond(self, rollout):
        return "more" if rollout.turns < TURNS else None


class Chat(Taskset[Task, TasksetConfig]):
    user = Asker

    def load_tasks(self):
        return [Task(prompt=f"chat {number}") for number in range(2000)]

    @reward
    async def turns(self, task, rollout):
        return rollout.turns


def serve_chat(engine, *flags):
    tokens = ("--inference.client", "tokens", "--model", "base")
    return Serve("--taskset", __name__, "--inference-url", engine.url, *tokens, *flags)


def letter(version):
    return ord("A") + version


class UpdatingEngine(TokenEngine):
    """Samples slowly, and each token names the weights that made it: A for version 0, B for 1, and so on."""

    def __init__(self, folder, kind="vllm", reports_spans=False, step=0.005):
        super().__init__(folder, self._decode, kind)
        self.version, self.aborts, self.open = 0, 0, 0
        self.reports_spans, self.step = reports_spans, step
        self.running = threading.Event()
        self.running.set()

    async def _decode(self, prompt):
        ids, aborts, reason = [], self.aborts, "stop"
        self.open += 1
        try:
            while len(ids) + len(prompt.rpartition("assistant\n")[2]) < REPLY_TOKENS:
                await asyncio.sleep(self.step)
                if self.aborts != aborts:
                    reason = "abort"
                    break
                if self.running.is_set():
                    ids.append(letter(self.version))
        finally:
            self.open -= 1
        versions = [token - letter(0) for token in ids] + [self.version] * (reason == "stop")
        return Sample(ids, reason, self._spans(versions) if self.reports_spans else None)

    def _spans(self, versions):
        spans, start = [], 0
        for version, run in itertools.groupby(versions):
            end = start + len(list(run))
            spans.append({"version": str(version) if version else "default", "start": start, "end": end})
            start = end
        return lambda response: (response.get("meta_info") or response["choices"][0]).update(weight_versions=spans)


def mislabelled(output):
    """How many sampled tokens carry a version other than the one that they name."""
    [branch] = output.branches
    sampled = [at for turn in output.trajectory for at in range(turn.start, turn.end - 1)]  # less the end token
    assert len(sampled) == TURNS * REPLY_TOKENS == sum(branch.loss_mask) - TURNS
    return sum(branch.token_ids[at] != letter(branch.policy_versions[at]) for at in sampled)


def update_weights(client, engine, how):
    """drain waits for open calls; abort has the engine cut them short; keep has it freeze them."""
    client.pause(drain=how == "drain")
    if how == "drain":
        assert not engine.open
    elif how == "abort":
        engine.aborts += 1
        client.pause()  # for any call that was still on its way to the engine
    else:
        engine.running.clear()
    engine.version += 1
    client.set_policy_version(engine.version)
    engine.running.set()
    client.resume()
