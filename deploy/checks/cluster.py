"""Runs deploy/kubernetes, with our own image, and the kubernetes runtime, on a real node: see node.py."""

import argparse
import asyncio
import contextlib
import json
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from shutil import copytree

from deploy.checks import pods as runtime
from deploy.checks.agent_tasks import check_agent_tasks, install_agent
from deploy.checks.base_image import base_image as debian_image
from deploy.checks.kubernetes import MANIFESTS, make_secrets
from deploy.checks.node import Node, enter, one_node
from deploy.checks.report import check, run
from envserver import Client
from tests.support.container_tasks import repository_image
from tests.support.docker_image import base_image
from tests.support.engine import Say, StandIn
from tests.support.server import wait_for

PARTS = ("conformance", "refusals", "pod", "quota", "deletions", "orphans", "agents", "delivery", "inside")
ROLLOUTS = 2000

_SERVICE, _ENGINE = "10.96.0.10", "10.96.0.20"
# What this small node needs: it has two cores, no DNS, and no registry.
_POD_PATCH = [
    {"op": "add", "path": "/spec/template/spec/hostAliases", "value": [{"ip": _SERVICE, "hostnames": ["envserver"]}]},
    {"op": "replace", "path": "/spec/template/spec/containers/0/resources/requests/cpu", "value": "100m"},
    {"op": "add", "path": "/spec/template/spec/containers/0/imagePullPolicy", "value": "Never"},
]


class Deployment:
    """Our manifests, applied to the namespace `default`."""

    def __init__(self, node: Node, image: str) -> None:
        self.node, self._image, self._broker, self._engine_port = node, image, "", 0
        make_secrets(["kubectl", f"--cache-dir={node.folder}/cache"], node.folder / "keys")
        for port in (5000, 5001, 9090):
            node.forward(_SERVICE, port, lambda port=port: (self._broker or "127.0.0.1", port))
        node.forward(_ENGINE, 8000, lambda: ("127.0.0.1", self._engine_port))

    @contextlib.contextmanager
    def serving(self, engine: StandIn, settings: str, files: dict[str, str]) -> Iterator[Client]:
        """Apply the manifests with `settings` in envserver.toml, and with `files` in each worker's /tasks."""
        self._engine_port = int(engine.url.rpartition(":")[2].partition("/")[0])
        folder = Path(tempfile.mkdtemp(dir=self.node.folder))
        base = copytree(MANIFESTS, folder / "base")
        (base / "envserver.toml").write_text(f'inference-url = "http://{_ENGINE}:8000/v1"\n{settings}')
        mount = {"name": "worker", "volumeMounts": [{"name": "tasks", "mountPath": "/tasks"}]}
        spec = {"containers": [mount], "volumes": [{"name": "tasks", "configMap": {"name": "tasks"}}]}
        workers = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "envserver-worker"}}
        patches = [
            ("Deployment", _POD_PATCH),
            ("Service", [{"op": "add", "path": "/spec/clusterIP", "value": _SERVICE}]),
        ]
        name, _, tag = self._image.partition(":")
        overlay = {
            "resources": ["base"],
            "components": ["base/sandboxes"],
            "images": [{"name": "registry.example.com/envserver", "newName": name, "newTag": tag}],
            "configMapGenerator": [{"name": "tasks", "literals": [f"{file}={text}" for file, text in files.items()]}],
            "patches": [{"target": {"kind": kind}, "patch": json.dumps(patch)} for kind, patch in patches]
            + [{"patch": json.dumps(workers | {"spec": {"template": {"spec": spec}}})}],
        }
        (folder / "kustomization.yaml").write_text(json.dumps(overlay))
        self.node.kubectl("apply", "--validate=strict", "--kustomize", folder)
        endpoints = ("endpointslices", "-lkubernetes.io/service-name=envserver")
        addresses = r'-ojsonpath={.endpoints[*].addresses[0]}{"\n"}'
        with (
            self.node.watching(lambda line: setattr(self, "_broker", line.rpartition(" ")[2]), *endpoints, addresses),
            Client(f"tcp://{_SERVICE}:5000", key=self.node.folder / "keys/client.key", connect_timeout=300) as client,
        ):
            try:
                self.wait_until_ready()
                yield client
            except BaseException:
                print(self.node.kubectl("get", "pods", "-A"), self.node.kubectl("get", "events")[-3000:], sep="\n")
                print(self.node.kubectl("logs", "-lapp.kubernetes.io/name=envserver", "--tail=30"))
                raise
            finally:
                self.node.kubectl("delete", "--kustomize", folder, "--ignore-not-found", "--cascade=foreground")

    def wait_until_ready(self) -> None:
        for part in ("broker", "worker"):
            self.node.kubectl("rollout", "status", f"deployment/envserver-{part}", "--timeout=240s")

    def pods(self, component: str) -> list[str]:
        return self.node.kubectl("get", "pods", f"-lapp.kubernetes.io/component={component}", "-oname").split()


def check_delivery(deployment: Deployment) -> None:
    node, got, allowed = deployment.node, [], Counter[str]()

    async def answer(_: object) -> Say:  # it holds the rest back, so that each disturbance meets running rollouts
        while len(got) >= allowed["rollouts"]:
            await asyncio.sleep(0.2)
        await asyncio.sleep(0.5)
        return Say("olleh")

    def go_on_to(share: float) -> None:
        allowed["rollouts"] = int(ROLLOUTS * share)
        wait_for(lambda: len(got) >= allowed["rollouts"], 300)
        wait_for(lambda: time.sleep(1) or client.status().running >= 60)

    def train() -> None:
        for output in client.rollouts(range(ROLLOUTS // 4), 4, max_in_flight=64):
            got.append(output)

    with (
        StandIn(answer) as engine,
        deployment.serving(engine, 'taskset = "reverse-text"', {"unused": "1"}) as client,
    ):
        node.kubectl("scale", "deployment/envserver-worker", "--replicas=2")
        deployment.wait_until_ready()
        training = ThreadPoolExecutor(1).submit(train)
        go_on_to(0.2)
        victim = max(client.status().workers, key=lambda worker: worker.running)
        node.kubectl("delete", "pod", victim.name.rpartition("-")[0], "--grace-period=1")
        requeued = wait_for(lambda: time.sleep(1) or client.status().requeued)
        check(requeued, f"a worker pod is deleted, and its {requeued} rollouts are queued again")
        deployment.wait_until_ready()
        go_on_to(0.4)
        [broker] = deployment.pods("broker")
        node.kubectl("delete", broker, "--grace-period=1")
        deployment.wait_until_ready()
        go_on_to(0.6)
        check(deployment.pods("broker") != [broker], "the broker pod is deleted, and the same trainer goes on")
        old = set(deployment.pods("worker"))
        node.kubectl("rollout", "restart", "deployment/envserver-worker")
        wait_for(lambda: time.sleep(1) or len(client.status().workers) > 2, 240)
        go_on_to(0.8)
        deployment.wait_until_ready()
        allowed["rollouts"] = 2 * ROLLOUTS
        training.result(300)
        wait_for(lambda: time.sleep(1) or old.isdisjoint(deployment.pods("worker")))
        check(True, "a rolling update replaces every worker")
    once_each = Counter(out.example_id for out in got) == dict.fromkeys(range(ROLLOUTS // 4), 4)
    scored = len({out.rollout_id for out in got if out.reward is not None})
    check(once_each and scored == ROLLOUTS, f"{len(got)} of {ROLLOUTS} arrive, once each, and {scored} are scored")


def check_inside(deployment: Deployment, pods: runtime.Pods) -> None:
    pods.grant("default:envserver-worker")
    options = {"name": "kubernetes", "namespace": runtime.NAMESPACE, "image": pods.options["image"]}
    settings = 'taskset = "/tasks/files.py"\ninference.client = "chat"\n[runtime]\n' + "".join(
        f'{k} = "{v}"\n' for k, v in options.items()
    )
    with (
        StandIn(runtime.writes_the_file) as engine,
        pods.node.enforcing_policy(runtime.NAMESPACE),
        deployment.serving(engine, settings, {"files.py": runtime.TASKSET}) as client,
    ):
        rewards = [out.reward for out in client.rollouts([0], 2)]
        check(rewards == [1, 1], f"a worker pod tests the network and runs sandboxes, on its own account: {rewards}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"which checks to run, of: {', '.join(PARTS)}")
    parser.add_argument("--image", help="an image of deploy/Dockerfile with EXTRAS=kubernetes; by default one is built")
    flags = parser.parse_args()

    def images() -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            tags = [base_image(), runtime.bare_image(base_image(), Path(folder)), repository_image()]
        if "agents" in flags.parts:
            install_agent()
        return [*tags, flags.image or own_image()] if {"delivery", "inside"} & set(flags.parts) else tags

    with one_node(enter(images)) as node:
        base, bare, repository, *own = node.images
        pods, deployment = runtime.Pods(node, base), own and Deployment(node, *own)
        checks = {
            "conformance": lambda: asyncio.run(runtime.check_conformance(pods)),
            "refusals": lambda: asyncio.run(runtime.check_refusals(pods)),
            "pod": lambda: asyncio.run(runtime.check_pod(pods, bare)),
            "quota": lambda: asyncio.run(runtime.check_quota(pods)),
            "deletions": lambda: runtime.check_deletions(pods),
            "orphans": lambda: runtime.check_orphans(pods),
            "agents": lambda: check_agent_tasks(pods.serve, repository, node.folder),
            "delivery": lambda: check_delivery(deployment),
            "inside": lambda: check_inside(deployment, pods),
        }
        failed = []
        for part in flags.parts:
            try:
                checks[part]()
            except (Exception, SystemExit):  # the node is slow to start, so the other parts still run
                failed.append(part)
                traceback.print_exc(limit=-3)
        check(not failed, f"failed parts: {', '.join(failed) or 'none'}")


def own_image() -> str:
    arguments = [f"--build-arg=BASE_IMAGE={debian_image()}", "--build-arg=EXTRAS=kubernetes"]
    run("docker", "build", "--network=host", "--file=deploy/Dockerfile", *arguments, "--tag=envserver-check:node", ".")
    return "envserver-check:node"


if __name__ == "__main__":
    main()
