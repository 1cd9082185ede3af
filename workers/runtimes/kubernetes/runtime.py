"""Runs each sandbox as a Kubernetes pod."""

import asyncio
import contextlib
import functools
import random
import threading
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Self

from pydantic import ByteSize, Field, FilePath

from envserver.workers.cache import shared_root
from envserver.workers.errors import ConfigError, SandboxError
from envserver.workers.runtimes.base import NoCapacity, Sandbox
from envserver.workers.runtimes.blocking import run_blocking
from envserver.workers.runtimes.kubernetes import pods
from envserver.workers.runtimes.kubernetes.cluster import Address, Cluster, Execution, Refusal
from envserver.workers.runtimes.remote.base import RemoteConfig, RemoteRuntime
from envserver.workers.runtimes.remote.link import Stream, python_command

_STATUS_DELAY = 20.0  # how long a node may take to report that a container has ended
_POLICY_DELAY = 10.0  # how long a network plugin may take to apply a policy to a new pod
_PARTS: dict[str, type] = {"apiVersion": str, "kind": str, "metadata": dict, "spec": dict}
_PORT = 18080
_LISTEN = f"""
import socket, time
server = socket.create_server(("", {_PORT}), family=socket.AF_INET6 if ":" in "%s" else socket.AF_INET)
print("listening", flush=True)
time.sleep(600)
"""
_CONNECT = f"""
import os, socket
api = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT")
for name, (host, port) in (("another pod", ("%s", {_PORT})), ("the API server", api)):
    try:
        if host:
            socket.create_connection((host.encode(), int(port)), 2)
            raise SystemExit("it reached " + name)
    except OSError:
        pass
"""


class KubernetesConfig(RemoteConfig):
    image: str = "python:3.12-slim"
    """Container image. It needs /bin/sh, sleep and the basic file tools."""
    memory: ByteSize = Field(ByteSize(2 << 30), gt=0)
    """Memory for all processes together."""
    namespace: str | None = None
    """Where the pods run. By default, the kubeconfig's namespace, or the worker's own."""
    kubeconfig: FilePath | None = None
    """The cluster's address and credentials. By default, $KUBECONFIG, the pod's own, or ~/.kube/config."""
    context: str | None = None
    """The kubeconfig's context to use."""
    pod_template: str = ""
    """YAML, or a YAML file, to merge into every pod: node selectors, tolerations, pull secrets, a runtime class."""
    allow_unenforced_network: bool = False
    """Skip the test that pods have no network. Their commands may then reach whatever any pod can."""
    orphan_timeout: float = Field(120.0, ge=10)
    """Seconds after which the cluster deletes the pods of a worker that it no longer hears from."""


class KubernetesRuntime(RemoteRuntime[KubernetesConfig]):
    """A Kubernetes pod: any image, with limits on CPU, memory and disk."""

    def __init__(self, config: KubernetesConfig, sandbox: Sandbox) -> None:
        super().__init__(config, sandbox)
        self._name = str(self.label)
        self._may_exist = False
        self._execution: Execution | None = None
        self._verdict: bool | None = None

    @classmethod
    def check(cls, config: KubernetesConfig, sandbox: Sandbox) -> None:
        if sandbox.processes:
            raise ConfigError("the kubernetes runtime cannot limit processes; set the kubelet's podPidsLimit")
        try:
            run_blocking(cls(config, sandbox)._try_out())
        except SandboxError as error:
            raise ConfigError(str(error)) from None

    async def create(self) -> None:
        cluster, pod = await self._cluster(), self._manifest()
        pod["metadata"]["ownerReferences"] = [await cluster.owner(self.config.image)]
        try:
            self._may_exist = True
            await cluster.create_pod(pod)
        except (NoCapacity, Refusal):
            self._may_exist = False
            raise
        began = time.monotonic()
        while not pods.has_started(found := await self._pod_after(0.1 + min(2.0, (time.monotonic() - began) / 5))):
            # Until then it stays, since a pending pod is what makes an autoscaler add a node.
            if time.monotonic() - began > self.config.start_timeout / 2 and (why := pods.why_unschedulable(found)):
                raise NoCapacity(why)

    async def execute(self, argv: Sequence[str]) -> Stream:
        await self._hang_up()
        self._execution = await (await self._cluster()).execute(self._name, argv)
        return self._execution.stream

    async def destroy(self) -> None:
        await self._hang_up()
        if self._may_exist:
            await (await self._cluster()).delete_pod(self._name)
            self._may_exist = False

    async def share(self, folder: Path) -> str:
        """Skip the copy if a volume or the image already has the folder. Shared folders are named by their contents."""
        path = folder.absolute()
        if path.is_relative_to(shared_root()) and not (await self.run(["test", "-d", str(path)])).exit_code:
            return str(path)
        return await super().share(folder)

    async def ended_by_commands(self) -> bool:
        if self._verdict is None:
            self._verdict = await self._find_cause()
        return self._verdict

    async def _find_cause(self) -> bool:
        deadline = time.monotonic() + _STATUS_DELAY
        while (pod := await self._pod_after(0.25)) and not pods.was_disrupted(pod):
            if pods.has_ended(pod):
                return pods.passed_own_limit(pod)
            if time.monotonic() > deadline:
                # The pod runs and its node answers, yet no guest starts: commands have removed what that takes.
                return self._execution is not None and pods.lacks_files(self._execution.status)
        return False

    async def _pod_after(self, seconds: float) -> pods.Json | None:
        await asyncio.sleep(seconds)
        return await (await self._cluster()).pod(self._name)

    async def _hang_up(self) -> None:
        execution, self._execution = self._execution, None
        if execution:
            await execution.close()

    async def _cluster(self) -> Cluster:
        config = self.config
        return await Cluster.at(Address(config.kubeconfig, config.context, config.namespace), config.orphan_timeout)

    def _manifest(self) -> pods.Json:
        return pods.manifest(self._name, self.sandbox, self.config.lease, _template(self.config.pod_template))

    async def _try_out(self) -> None:
        """Have the API server judge a pod without making it, and test the network, once for each configuration."""
        with contextlib.suppress(NoCapacity):
            await (await self._cluster()).create_pod(self._manifest(), dry_run=True)
        if self.sandbox.network != "open" and not self.config.allow_unenforced_network:
            with _network_test:  # this thread's event loop has nothing else to do
                deadline = time.monotonic() + self.config.capacity_wait
                while self.config not in _enforcing:
                    try:
                        await self._test_network()
                        _enforcing.add(self.config)
                    except NoCapacity:
                        if time.monotonic() > deadline:
                            raise
                        await asyncio.sleep(random.uniform(1, 10))

    async def _test_network(self) -> None:
        async with self._trial("open") as neighbour, self._trial("none") as sealed:
            address = ((await neighbour._pod_after(0)) or {}).get("status", {}).get("podIP", "")
            listener = await neighbour.background(python_command(_LISTEN % address))
            deadline = time.monotonic() + _STATUS_DELAY
            while listener.tail() != "listening" or not address:
                if time.monotonic() > deadline:
                    raise SandboxError(f"cannot test the pods' network: {listener.tail(300) or 'no pod address'}")
                await asyncio.sleep(0.05)
            deadline = time.monotonic() + _POLICY_DELAY
            while (result := await sealed.run(python_command(_CONNECT % address), timeout=60)).exit_code:
                if time.monotonic() > deadline:
                    raise SandboxError(
                        f"a pod that should have no network has one ({result.stderr.strip()[-200:]}). Apply "
                        "envserver's NetworkPolicy, on a network plugin that enforces it, or accept the risk "
                        "with --runtime.allow-unenforced-network"
                    )
                await asyncio.sleep(1)

    @contextlib.asynccontextmanager
    async def _trial(self, network: str) -> AsyncIterator[Self]:
        """Start a sandbox like this one, with another network."""
        trial = type(self)(self.config, self.sandbox.model_copy(update={"network": network}))
        try:
            async with asyncio.timeout(self.config.start_timeout):
                await trial.start()
            yield trial
        except TimeoutError:
            raise SandboxError(f"a pod did not start in {self.config.start_timeout:g} s") from None
        finally:
            await trial.stop()


@functools.cache
def _template(text: str) -> pods.Json:
    import yaml  # type: ignore[import-untyped]  # it comes with the client library

    try:
        template = yaml.safe_load(text)
        if isinstance(template, str):
            template = yaml.safe_load(Path(text).expanduser().read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read runtime.pod-template: {' '.join(str(error).split())}") from None
    template = template or {}
    if not isinstance(template, dict) or not all(
        isinstance(part, _PARTS.get(name, ())) for name, part in template.items()
    ):
        raise ConfigError("runtime.pod-template must be part of a Pod, as in {spec: {runtimeClassName: gvisor}}")
    return template


_enforcing: set[KubernetesConfig] = set()
_network_test = threading.Lock()
