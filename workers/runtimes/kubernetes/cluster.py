"""Calls the Kubernetes API, and keeps alive the Job that owns a worker's pods."""

import asyncio
import contextlib
import json
import math
import os
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import structlog

from envserver.workers.errors import SandboxError
from envserver.workers.plugins import missing_extra
from envserver.workers.runtimes.base import NoCapacity
from envserver.workers.runtimes.kubernetes.pods import CONTAINER, Json, owner_job
from envserver.workers.runtimes.remote.link import Stream

try:
    from kubernetes_asyncio import client
    from kubernetes_asyncio.config import incluster_config, kube_config
except ImportError:
    raise missing_extra("the kubernetes runtime", "kubernetes") from None

log = structlog.get_logger()

_TIMEOUT = 60
_STDIN, _STDOUT, _STDERR, _STATUS = range(4)  # the first byte of each message of an exec
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True)
class Address:
    """Says which cluster and namespace to use. Unset fields are found as kubectl finds them."""

    kubeconfig: Path | None
    context: str | None
    namespace: str | None


class Refusal(SandboxError):
    """Raised when the API server says that it did not carry out a request, and would not on another try."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, retryable=False)
        self.status = status


class Cluster:
    """Holds a worker's connection to one namespace, for as long as its event loop runs."""

    def __init__(self, address: Address, orphan_timeout: float) -> None:
        self._address = address
        self._orphan_timeout = orphan_timeout
        self._owner: Json | None = None
        self._owner_born = 0.0
        self._making_owner = asyncio.Lock()
        self._connected = asyncio.get_running_loop().create_future()
        self._keeper = asyncio.create_task(self._keep())

    @classmethod
    async def at(cls, address: Address, orphan_timeout: float) -> "Cluster":
        key = (asyncio.get_running_loop(), address, orphan_timeout)
        if key not in _clusters:
            _clusters[key] = cls(address, orphan_timeout)
            _clusters[key]._keeper.add_done_callback(lambda _: _clusters.pop(key))
        cluster = _clusters[key]
        if problem := await asyncio.shield(cluster._connected):
            raise SandboxError(problem)
        return cluster

    async def create_pod(self, pod: Json, dry_run: bool = False) -> None:
        await self._call("create a pod", "POST", self._pods, pod, [("dryRun", "All")] if dry_run else [])

    async def pod(self, name: str) -> Json | None:
        with _unless_missing():
            return await self._call("read a pod", "GET", f"{self._pods}/{name}")
        return None

    async def delete_pod(self, name: str) -> None:
        with _unless_missing():
            await self._call("delete a pod", "DELETE", f"{self._pods}/{name}")

    async def owner(self, image: str) -> Json:
        """Return a reference to this worker's Job, for a pod's `ownerReferences`.

        The Job runs nothing. The worker keeps putting off its deadline; once that passes, the cluster deletes it and
        every pod that it owns. So pods go away even when nothing of envserver is left to remove them.
        """
        async with self._making_owner:
            if self._owner is None:
                born = time.monotonic()
                job = await self._call("create a job", "POST", self._jobs, owner_job(image, self._orphan_timeout))
                names = {field: job["metadata"][field] for field in ("name", "uid")}
                self._owner, self._owner_born = {"apiVersion": "batch/v1", "kind": "Job", **names}, born
            return self._owner

    async def execute(self, pod: str, argv: Sequence[str]) -> "Execution":
        settings = self._api.configuration
        query = [("container", CONTAINER), *((name, "true") for name in ("stdin", "stdout", "stderr"))]
        headers = {auth["key"]: auth["value"] for auth in (await settings.auth_settings()).values()}
        with _as_sandbox_error("start a process in a pod"):
            async with asyncio.timeout(_TIMEOUT):
                # The library's own exec client leaves out the kubeconfig's proxy and TLS server name.
                socket = await self._api.rest_client.pool_manager.ws_connect(
                    f"{settings.host}{self._pods}/{pod}/exec",
                    params=query + [("command", word) for word in argv],
                    headers=headers,
                    protocols=["v4.channel.k8s.io"],
                    heartbeat=_TIMEOUT,  # a load balancer drops a silent connection
                    proxy=settings.proxy,
                    server_hostname=settings.tls_server_name,
                )
        return Execution(socket)

    async def _call(
        self, action: str, method: str, path: str, body: Json | None = None, query: Sequence[tuple[str, str]] = ()
    ) -> Json:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        with _as_sandbox_error(action):
            response = await self._api.call_api(
                path,
                method,
                query_params=[*query, *([("fieldValidation", "Strict")] if method == "POST" else [])],
                header_params={"Content-Type": kind},
                body=body,
                auth_settings=["BearerToken"],
                _preload_content=False,  # building the library's classes costs more than the request
                _request_timeout=_TIMEOUT,
            )
            answer: Json = json.loads(await response.read())
        if response.ok:
            return answer
        message = f"Kubernetes cannot {action}: {answer.get('message')}"
        if response.status == 429 or "exceeded quota" in message or "on resourcequotas" in message:
            raise NoCapacity(message)
        raise Refusal(message, response.status) if response.status < 500 else SandboxError(message)

    async def _keep(self) -> None:
        try:
            settings, loader = await self._load_settings()
            self._api: Any = client.ApiClient(settings)
        except Exception as error:  # whatever a kubeconfig or its credential plugin causes
            self._connected.set_result(f"found no usable Kubernetes credentials: {' '.join(str(error).split())}")
            return
        self._connected.set_result(None)
        refreshing = asyncio.create_task(_refresh_token(loader, settings))
        try:
            while True:
                await asyncio.sleep(self._orphan_timeout / 4)
                await self._put_off_deadline()
        finally:
            refreshing.cancel()
            if self._owner:
                with contextlib.suppress(SandboxError, TimeoutError):  # then its deadline removes it
                    async with asyncio.timeout(5):
                        path, policy = f"{self._jobs}/{self._owner['name']}", {"propagationPolicy": "Background"}
                        await self._call("delete a job", "DELETE", path, policy)
            await self._api.close()

    async def _load_settings(self) -> tuple[Any, Any]:
        address, loader = self._address, None
        settings: Any = client.Configuration()
        settings.connection_pool_maxsize = 0  # no limit: each sandbox holds a connection
        path = address.kubeconfig or os.environ.get("KUBECONFIG")
        if not path and not address.context and "KUBERNETES_SERVICE_HOST" in os.environ:
            incluster_config.load_incluster_config(settings)
            usual = await asyncio.to_thread(_OWN_NAMESPACE.read_text)
        else:
            path = str(path or "~/.kube/config")
            loader = await kube_config.load_kube_config(path, address.context, settings, persist_config=False)
            usual = (loader.current_context or {})["context"].get("namespace", "default")
        self._pods = f"/api/v1/namespaces/{address.namespace or usual}/pods"
        self._jobs = f"/apis/batch/v1/namespaces/{address.namespace or usual}/jobs"
        return settings, loader

    async def _put_off_deadline(self) -> None:
        if not self._owner:
            return
        seconds = math.ceil(time.monotonic() - self._owner_born + self._orphan_timeout)
        try:
            async with asyncio.timeout(self._orphan_timeout / 4):
                with _unless_missing():
                    change = {"spec": {"activeDeadlineSeconds": seconds}}
                    await self._call("renew a job", "PATCH", f"{self._jobs}/{self._owner['name']}", change)
                    return
            self._owner = None
        except (SandboxError, TimeoutError) as error:
            log.warning("could not renew the job that keeps this worker's pods", error=str(error))


class Execution:
    """Splits the WebSocket of one program in a pod into its standard streams."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self.stream = Stream(self._write, self._stdout(), self._stderr())
        self.status: Json | None = None
        """How the program ended, or why it did not start."""
        self._socket = socket
        self._complaints: asyncio.Queue[bytes] = asyncio.Queue()

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._socket.close()

    async def _write(self, data: bytes) -> None:
        await self._socket.send_bytes(bytes([_STDIN]) + data)

    async def _stdout(self) -> AsyncIterator[bytes]:
        try:
            async for message in self._socket:
                if message.type is aiohttp.WSMsgType.BINARY and len(message.data) > 1:
                    channel, data = message.data[0], message.data[1:]
                    if channel == _STDOUT:
                        yield data
                    elif channel == _STDERR:
                        self._complaints.put_nowait(data)
                    elif channel == _STATUS:
                        self.status = json.loads(data)
                        self._complaints.put_nowait((self.status or {}).get("message", "").encode())
                        return
            raise ConnectionError("the connection to the pod closed")
        finally:
            self._complaints.put_nowait(b"")

    async def _stderr(self) -> AsyncIterator[bytes]:
        while data := await self._complaints.get():
            yield data


async def _refresh_token(loader: Any, settings: Any) -> None:
    """Keep running the kubeconfig's credential plugin, if it has one, since its tokens last only minutes."""
    while loader:
        try:
            await kube_config.refresh_token(loader, settings)
            return
        except Exception as error:
            log.warning("could not refresh the Kubernetes token", error=str(error))


@contextlib.contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        if refusal.status != 404:
            raise


@contextlib.contextmanager
def _as_sandbox_error(action: str) -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, OSError, ValueError) as error:
        reason = f"HTTP {error.status}" if isinstance(error, aiohttp.ClientResponseError) else str(error)
        raise SandboxError(f"Kubernetes cannot {action}: {reason or 'it did not answer'}") from None


_clusters: dict[tuple[asyncio.AbstractEventLoop, Address, float], Cluster] = {}
