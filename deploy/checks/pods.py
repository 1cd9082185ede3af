"""Checks the kubernetes runtime on a real node, with only the rights that deploy/kubernetes/sandboxes gives it."""

import asyncio
import contextlib
import json
import random
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from deploy.checks.node import Node
from deploy.checks.report import ROOT, check, run
from envserver import Client, ConfigError, Sandbox
from envserver._checks.runtime import OUTPUT_LIMIT, RULES, try_rule
from envserver.workers.errors import SandboxError
from envserver.workers.retries import RetryPolicy
from envserver.workers.runtimes.pool import RuntimePool
from tests.support.engine import Say, StandIn
from tests.support.server import Serve, wait_for

NAMESPACE = "envserver-sandboxes"
TASKSET = """
from envserver import Sandbox, Task, Taskset, reward

class Files(Taskset):
    harness, sandbox = "bash", Sandbox(isolated=True, memory="256MiB")

    def load_tasks(self):
        return [Task(prompt="Write the file.")]

    @reward
    async def written(self, task, rollout):
        return float((await (await rollout.runtime()).run("sleep 3; test -e done", timeout=60)).exit_code == 0)
"""


def writes_the_file(body: dict) -> str | Say:
    if body["messages"][-1]["role"] == "tool":
        return "Done."
    return Say(tool_calls=[("bash", {"command": "sleep 5; touch done"})])


class Pods:
    def __init__(self, node: Node, image: str) -> None:
        self.node = node
        node.kubectl("apply", "--validate=strict", "-f", ROOT / "deploy/kubernetes/sandboxes/namespace.yaml")
        node.kubectl("create", "serviceaccount", "outside")
        self.grant("default:outside")
        kubeconfig = node.kubeconfig("outside", {"token": node.kubectl("create", "token", "outside")})
        self.options = {"kubeconfig": str(kubeconfig), "namespace": NAMESPACE, "image": image, "orphan-timeout": 20}
        self.flags = [f"--runtime.{name}={value}" for name, value in self.options.items()]
        self.flags += ["--runtime=kubernetes", "--runtime.allow-unenforced-network"]
        wait_for(lambda: self.kubectl("get", "serviceaccount", "--output=name"))

    def kubectl(self, *words: str) -> str:
        return self.node.kubectl(f"--namespace={NAMESPACE}", *words)

    def grant(self, account: str) -> None:
        name = account.replace(":", "-")
        self.kubectl("create", "rolebinding", name, "--role=envserver-sandboxes", f"--serviceaccount={account}")

    def running(self) -> list[str]:
        return self.kubectl("get", "pods", "--field-selector=status.phase=Running", "--output=name").split()

    @contextlib.asynccontextmanager
    async def pool(self, **options: object) -> AsyncIterator[RuntimePool]:
        settings = self.options | {"allow-unenforced-network": True} | options
        pool = RuntimePool("kubernetes", settings, RetryPolicy(max_retries=0))
        try:
            yield pool
        finally:
            await pool.close()

    @contextlib.contextmanager
    def serve(self, *flags: str) -> Iterator[Client]:
        with Serve(*flags, *self.flags) as server, Client(server.address) as client:
            yield client


async def check_conformance(pods: Pods) -> None:
    async with pods.pool(output_limit=OUTPUT_LIMIT) as pool:
        names = list(RULES)
        for first in range(0, len(names), 4):
            await asyncio.gather(*(try_rule(name, pool) for name in names[first : first + 4]))
    check(True, f"all {len(names)} rules of the conformance suite hold")


async def check_refusals(pods: Pods) -> None:
    async def refusal(sandbox: Sandbox, **options: object) -> str:
        async with pods.pool(**options) as pool:
            try:
                pool.check(sandbox)
            except ConfigError as error:
                return str(error)
        return ""

    strict = {"allow-unenforced-network": False}
    said = await refusal(Sandbox(), **strict)
    check("it reached another pod" in said, f"a cluster that ignores the NetworkPolicy is refused: {said}")
    check(not await refusal(Sandbox(network="open"), **strict), "an open network needs no policy")
    with pods.node.enforcing_policy(NAMESPACE):
        check(not (said := await refusal(Sandbox(), **strict)), f"one that enforces it is accepted {said}")
    for options, sign in (
        ({"pod-template": "spec: {nodeSelecter: {pool: cpu}}"}, "unknown field"),
        ({"pod-template": "spec: {runtimeClassName: gvisor}"}, "gvisor"),
        ({"pod-template": "spec: {hostPID: true}"}, "PodSecurity"),
        ({"namespace": "default"}, "forbidden"),
    ):
        check(sign in (said := await refusal(Sandbox(), **options)), f"{options} is refused: {said}")


async def check_pod(pods: Pods, bare_image: str) -> None:
    pods.node.kubectl("label", "--overwrite", "node/node", "pool=cpu")
    template = "spec: {nodeSelector: {pool: cpu}, containers: [{env: [{name: TEAM, value: rl}]}]}"
    async with pods.pool(pod_template=template) as pool:
        runtime = await pool.acquire(Sandbox(image=bare_image, cpus=0.5, memory="128MiB", disk="100MiB"))
        seen = (await runtime.run("pwd; echo $TEAM; ls /var/run/secrets; command -v python3")).stdout
        check(seen == "/project\nrl\n", "an image with no Python runs in its own workdir, with no token")
        result = await runtime.run("head -c 400m /dev/zero | tail")
        check(result.exit_code == 137, "a command that is killed for its memory gives 137, and no fault")
        began, result = time.monotonic(), await runtime.run("head -c 150m /dev/zero > /tmp/fill; sleep 200")
        reason = json.loads(pods.kubectl("get", "pod", str(runtime.label), "-ojson"))["status"].get("reason")
        outcome = (reason, result.exit_code, (await runtime.run("true")).exit_code)
        check(outcome == ("Evicted", 137, 137), f"so does filling its disk, after {time.monotonic() - began:.0f} s")

        runtime = await pool.acquire(Sandbox(image=bare_image))
        result = await runtime.run("rm -r /project; kill -9 $PPID; sleep 200")
        check(result.exit_code == 137, "so does a command that kills the guest and leaves no way to start another")

        for way in ("deleted", "evicted"):
            runtime = await pool.acquire(Sandbox())
            process, name = await runtime.background("sleep 200"), str(runtime.label)
            eviction = pods.node.folder / "eviction.json"
            eviction.write_text(json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}))
            evict = ("create", f"--raw=/api/v1/namespaces/{NAMESPACE}/pods/{name}/eviction", f"--filename={eviction}")
            pods.kubectl(*(evict if way == "evicted" else ("delete", "pod", name)))
            [outcome] = await asyncio.gather(process.wait(), return_exceptions=True)
            check(isinstance(outcome, SandboxError), f"a pod that is {way} is a SandboxError: {outcome}")


async def check_quota(pods: Pods) -> None:
    pods.kubectl("create", "quota", "small", "--hard=pods=2")
    wait_for(lambda: pods.kubectl("get", "quota/small", "--output=jsonpath={.status.used.pods}"))
    held = Counter[str]()

    async def rollout() -> int:
        runtime = await pool.acquire(Sandbox())
        held["now"] += 1
        held["most"] = max(held["most"], held["now"])
        result = await runtime.run("sleep 2")
        held["now"] -= 1
        await pool.release(runtime)
        return result.exit_code

    async with pods.pool() as pool:
        codes = await asyncio.gather(*(rollout() for _ in range(6)))
    check((codes, held["most"]) == ([0] * 6, 2), "under a quota of 2 pods, 6 sandboxes take turns, with no retry")
    pods.kubectl("delete", "quota/small")


def check_deletions(pods: Pods) -> None:
    (taskset := pods.node.folder / "files.py").write_text(TASKSET)
    is_done, deleted, chance = threading.Event(), [], random.Random(0)

    def delete_at_random() -> None:
        while not is_done.wait(chance.uniform(2, 8)):
            if running := pods.running():
                deleted.append(pods.kubectl("delete", "--ignore-not-found", "--wait=false", chance.choice(running)))

    with (
        StandIn(writes_the_file) as engine,
        pods.serve(f"--taskset={taskset}", f"--inference-url={engine.url}") as client,
    ):
        (thread := threading.Thread(target=delete_at_random)).start()
        outputs = list(client.rollouts([0] * 20, max_in_flight=4))
        is_done.set()
        thread.join()
    outcomes = Counter(out.error.type if out.error else out.reward for out in outputs)
    claim = f"with {len(deleted)} pods deleted at random, 20 rollouts give {dict(outcomes)}"
    check(outcomes.keys() == {1.0, "SandboxError"} and len(outputs) == 20, claim)


def check_orphans(pods: Pods) -> None:
    async def never(_: object) -> None:
        await asyncio.sleep(3600)

    (taskset := pods.node.folder / "files.py").write_text(TASKSET)
    with (
        StandIn(never) as engine,
        Serve(f"--taskset={taskset}", f"--inference-url={engine.url}", *pods.flags) as server,
        Client(server.address) as client,
    ):
        ThreadPoolExecutor(1).submit(lambda: list(client.rollouts([0], 4)))  # closing the client ends it
        wait_for(lambda: time.sleep(1) or len(pods.running()) == 4)
        time.sleep(1.5 * pods.options["orphan-timeout"])
        check(len(pods.running()) == 4, "a live worker keeps its 4 pods past the orphan timeout")
        for process in server.descendants():
            process.suspend()  # so that none of them sees another die, and tidies up
        for process in (*server.descendants(), server.process):
            process.kill()
        began = time.monotonic()
        wait_for(lambda: time.sleep(1) or not pods.kubectl("get", "pods,jobs", "--output=name"))
        check(
            True, f"{time.monotonic() - began:.0f} s after SIGKILL of the server and its worker, no pod or job is left"
        )


def bare_image(base: str, folder: Path) -> str:
    """Return an image that has a WORKDIR and no Python."""
    tag = f"{base}-bare"
    (folder / "Dockerfile").write_text(f"FROM {base}\nRUN rm /usr/bin/python*\nWORKDIR /project\n")
    run("docker", "build", "--network=none", f"--tag={tag}", folder)
    return tag
