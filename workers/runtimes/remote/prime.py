"""Runs each sandbox as a virtual machine at Prime Intellect."""

import asyncio
import contextlib
import math
import shlex
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence

from pydantic import ByteSize, Field, PositiveFloat

from envserver.workers.errors import ConfigError, SandboxError
from envserver.workers.plugins import missing_extra
from envserver.workers.runtimes.base import NoCapacity, Sandbox
from envserver.workers.runtimes.remote.base import RemoteConfig, RemoteRuntime
from envserver.workers.runtimes.remote.link import Stream

try:
    import prime_sandboxes as prime
except ImportError:
    raise missing_extra("the prime runtime", "prime") from None

_OURS = "envserver"
_GIB = 1 << 30
_REFUSALS = ("HTTP 400", "HTTP 403", "HTTP 422")
_clients: dict[asyncio.AbstractEventLoop, "asyncio.Future[prime.AsyncSandboxClient]"] = {}
_users: Counter[asyncio.AbstractEventLoop] = Counter()


class PrimeConfig(RemoteConfig):
    cpus: PositiveFloat = 1.0
    """CPU cores."""
    memory: ByteSize = Field(ByteSize(2 * _GIB), gt=0)
    """The machine's memory."""
    disk: ByteSize = Field(ByteSize(5 * _GIB), gt=0)
    """The machine's disk."""
    region: str | None = None
    """Where Prime runs the sandboxes."""
    start_timeout: PositiveFloat = 3600.0
    """Seconds that one try at starting a sandbox may take. Prime converts an image when it is first used."""


class PrimeRuntime(RemoteRuntime[PrimeConfig]):
    """A Prime Intellect sandbox: any image, in a virtual machine on Prime's hardware."""

    def __init__(self, config: PrimeConfig, sandbox: Sandbox) -> None:
        super().__init__(config, sandbox)
        self._held = contextlib.AsyncExitStack()
        self._client: prime.AsyncSandboxClient | None = None
        self._id: str | None = None

    @classmethod
    def check(cls, config: PrimeConfig, sandbox: Sandbox) -> None:
        if sandbox.processes:
            raise ConfigError("the prime runtime cannot limit processes; use --runtime docker")
        try:
            with _as_sandbox_error("list sandboxes"):
                api = prime.APIClient()
                with api.client:
                    prime.SandboxClient(api).list(per_page=1)
        except SandboxError as error:
            raise ConfigError(str(error)) from None

    async def create(self) -> None:
        with _as_sandbox_error("create a sandbox"):
            request = prime.CreateSandboxRequest(
                name=str(self.label),
                labels=[_OURS, str(self.label)],
                idempotency_key=str(self.label),
                timeout_minutes=math.ceil(self.config.lease / 60),
                docker_image=self.image,
                cpu_cores=self.sandbox.cpus or self.config.cpus,
                memory_gb=(self.sandbox.memory or self.config.memory) / _GIB,
                disk_size_gb=(self.sandbox.disk or self.config.disk) / _GIB,
                network_allowlist=None if self.sandbox.network == "open" else [],
                region=self.config.region,
            )
            self._client = await self._held.enter_async_context(_shared_client())
            self._id = (await self._client.create(request)).id
            await self._client.wait_for_creation(self._id, max_attempts=math.ceil(self.config.start_timeout))

    async def execute(self, argv: Sequence[str]) -> Stream:
        if not self._client or not self._id:
            raise SandboxError("the sandbox has not been started", retryable=False)
        with _as_sandbox_error("start a process"):
            process = await self._client.open_process(self._id, f"exec {shlex.join(argv)}")
        self._held.push_async_callback(process.detach)
        return Stream(process.write_stdin, process.stdout, process.stderr)

    async def destroy(self) -> None:
        if self._client:
            with _as_sandbox_error("remove a sandbox"):
                async with _shared_client() as client:
                    await self._held.aclose()
                    for sandbox_id in [self._id] if self._id else await _labelled(client, str(self.label)):
                        await _delete(client, sandbox_id)
            self._client = None

    @classmethod
    async def existing(cls, config: PrimeConfig) -> Mapping[str, str]:
        with _as_sandbox_error("list sandboxes"):
            async with _shared_client() as client:
                return await _labelled(client, _OURS)

    @classmethod
    async def remove(cls, config: PrimeConfig, sandbox_id: str) -> None:
        with _as_sandbox_error("remove a sandbox"):
            async with _shared_client() as client:
                await _delete(client, sandbox_id)


async def _labelled(client: prime.AsyncSandboxClient, label: str) -> dict[str, str]:
    found: dict[str, str] = {}
    cursor = None
    while True:
        page = await client.list(labels=[label], exclude_terminated=True, cursor=cursor)
        for sandbox in page.sandboxes:
            if label in sandbox.labels:
                found[sandbox.id] = next((text for text in sandbox.labels if text.startswith(f"{_OURS}-")), "")
        if not (cursor := page.next_cursor):
            return found


async def _delete(client: prime.AsyncSandboxClient, sandbox_id: str) -> None:
    try:
        await client.delete(sandbox_id)
    except prime.APIError as error:
        if not str(error).startswith("HTTP 404"):  # the SDK gives the status only as text
            raise


@contextlib.asynccontextmanager
async def _shared_client() -> AsyncIterator[prime.AsyncSandboxClient]:
    """Lend the one client that a worker's sandboxes share, which pools connections and batches polls."""
    loop = asyncio.get_running_loop()
    if not _users[loop]:
        _clients[loop] = loop.run_in_executor(None, prime.AsyncSandboxClient)  # it reads files
    _users[loop] += 1
    try:
        yield await asyncio.shield(_clients[loop])
    finally:
        _users[loop] -= 1
        if not _users[loop]:
            del _users[loop]
            await (await _clients.pop(loop)).aclose()


@contextlib.contextmanager
def _as_sandbox_error(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the SDK's errors have no common base
        permanent = isinstance(
            error, prime.UnauthorizedError | prime.PaymentRequiredError | prime.SandboxImagePullError
        )
        status = str(error)[:8]  # the SDK gives it only as text
        message = f"Prime cannot {action}: {' '.join(str(error).split())}"
        if status == "HTTP 429":
            raise NoCapacity(message) from None
        raise SandboxError(message, retryable=not permanent and status not in _REFUSALS) from None
