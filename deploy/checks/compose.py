"""Runs docker-compose.yml's CPU profile on this host's Engine, with a trainer outside it, and kills a worker."""

import argparse
import itertools
import os
import secrets
import subprocess
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from deploy.checks.base_image import base_image
from deploy.checks.report import check, run
from envserver import AuthenticationError, Client, RolloutOutput
from tests.support.server import free_address, wait_for

GROUP = 4
SAMPLING = {"temperature": 1.0, "max_tokens": 4}


class Project:
    """The stack, under a name and on ports of its own."""

    def __init__(self, offline_base: bool) -> None:
        self.name = f"envserver-check-{secrets.token_hex(3)}"
        self.image = f"{self.name}:latest"
        ports = {f"{part}_PORT": free_address().rpartition(":")[2] for part in ("BROKER", "METRICS", "INFERENCE")}
        self.address = f"tcp://127.0.0.1:{ports['BROKER_PORT']}"
        self._env = os.environ | ports | {"COMPOSE_PROJECT_NAME": self.name, "COMPOSE_PROFILES": "cpu"}
        self._env |= {"IMAGE": self.image} | ({"BASE_IMAGE": base_image()} if offline_base else {})

    def compose(self, *words: str | Path) -> str:
        return run("docker", "compose", *words, env=self._env)

    def download_model(self) -> None:
        """Fills the cache volume over the host's network, which may reach what a container's does not."""
        self.compose("create")
        timeouts = [f"--env={name}" for name in os.environ if name.startswith("HF_HUB_")]
        start = ("docker", "run", "--rm", "--network=host", f"--volume={self.name}_cache:/cache", *timeouts, self.image)
        run(*start, "eval", "reverse-text", "-n1", "-r1", "--workers=1", "--sampling.max-tokens=1")

    def remove(self) -> None:
        self.compose("down", "--volumes", "--timeout=5")
        subprocess.run(["docker", "image", "rm", "--no-prune", self.image], capture_output=True)


class Trainer:
    """Asks for rollouts until it is told to stop, and then takes the rest."""

    def __init__(self, client: Client) -> None:
        self.stop = threading.Event()
        self.asked: Counter[int] = Counter()
        self.got: list[RolloutOutput] = []
        self._client = client

    def train(self) -> None:
        for output in self._client.rollouts(self._examples(), GROUP, sampling=SAMPLING, max_in_flight=24):
            self.got.append(output)

    def _examples(self) -> Iterator[int]:
        for example in itertools.takewhile(lambda _: not self.stop.is_set(), itertools.cycle(range(1000))):
            self.asked[example] += GROUP
            yield example


def check_keys(project: Project, key: Path) -> None:
    for service, expected in (("broker", ["/keys/broker/server.key"]), ("worker", ["/keys/worker/worker.key"])):
        seen = project.compose("exec", service, "find", "/keys", "-name", "*.key").split()
        user = project.compose("exec", service, "id", "-u")
        check(seen == expected and user != "0", f"the {service} runs as user {user}, and sees only {', '.join(seen)}")
    project.compose("cp", "keys:/keys/trainer/trainer.key", key)
    with Client(project.address) as stranger:
        try:
            stranger.info()
        except AuthenticationError as error:
            check(True, f"a trainer with no key is refused: {error}")
        else:
            check(False, "a trainer with no key is refused")


def disturb(project: Project, client: Client, trainer: Trainer) -> None:
    wait_for(lambda: trainer.got)
    project.compose("up", "--wait", "--scale", "worker=3")
    check(len(client.status().workers) == 3, "workers scale to 3")

    # The model stands still meanwhile, so that the victim surely dies with rollouts in hand.
    wait_for(lambda: all(worker.running for worker in client.status().workers))
    project.compose("pause", "embedded")
    victim = max(client.status().workers, key=lambda worker: worker.running)
    run("docker", "kill", victim.name.rpartition("-")[0])  # a worker is named after its host, which is its container
    project.compose("unpause", "embedded")
    wait_for(lambda: client.status().workers_lost)
    requeued = client.status().requeued
    check(requeued, f"one is killed, and its {requeued} rollouts are queued again")

    wait_for(lambda: any(output.attempt > 1 for output in trainer.got))
    project.compose("up", "--wait", "--scale", "worker=1")
    status = wait_for(lambda: (status := client.status()) and len(status.workers) == 1 and status)
    check((status.workers_lost, status.requeued) == (1, requeued), "workers scale to 1, and no rollout starts again")

    project.compose("down")
    before = len(trainer.got)
    project.compose("up", "--wait")
    wait_for(lambda: len(trainer.got) > before)
    check(True, "after `down` and `up`, the same trainer goes on with the same key")


def check_delivery(trainer: Trainer) -> None:
    got = trainer.got
    once_each = Counter(out.example_id for out in got) == trainer.asked and len({o.rollout_id for o in got}) == len(got)
    check(once_each, f"{trainer.asked.total()} rollouts were asked for, and {len(got)} arrived, once each")
    usable = sum(out.reward is not None and any(1 in branch.loss_mask for branch in out.branches) for out in got)
    check(usable == len(got), f"{usable} have a reward and sampled tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--offline-base", action="store_true", help="make the base image with debootstrap")
    project = Project(parser.parse_args().offline_base)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
        try:
            project.compose("build")
            size = int(run("docker", "image", "inspect", "--format={{.Size}}", project.image))
            print(f"The image takes {size / 1e6:.0f} MB.", flush=True)
            project.download_model()
            project.compose("up", "--wait")
            check_keys(project, key := Path(folder, "trainer.key"))
            with Client(project.address, key=key) as client:
                trainer = Trainer(client)
                training = thread.submit(trainer.train)
                disturb(project, client, trainer)
                trainer.stop.set()
                training.result(timeout=300)
            check_delivery(trainer)
        except BaseException:
            print(project.compose("logs", "--tail=20"))
            raise
        finally:
            project.remove()


if __name__ == "__main__":
    main()
