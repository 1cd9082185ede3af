"""Runs each sandbox as a Modal Sandbox."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

from envserver.workers.errors import ConfigError, SandboxError
from envserver.workers.plugins import missing_extra
from envserver.workers.runtimes.base import Sandbox
from envserver.workers.runtimes.remote.base import RemoteConfig, RemoteRuntime
from envserver.workers.runtimes.remote.link import Stream

try:
    import modal
    from modal.exception import AuthError, ImageBuildError, InvalidError, NotFoundError, PermissionDeniedError
except ImportError:
    raise missing_extra("the modal runtime", "modal") from None

_LABEL = "envserver"
_labels: dict[str, str] = {}  # by sandbox id: each costs a request, and none changes
_apps: dict[str, "modal.App"] = {}


class ModalConfig(RemoteConfig):
    app: str = "envserver"
    """The Modal app that holds the sandboxes. It is made if it is missing."""
    region: str | None = None
    """Where Modal runs the sandboxes."""
    add_python: str | None = None
    """A version of Python, such as 3.12, for Modal to add to every image."""
    registry_secret: str | None = None
    """The Modal Secret that holds REGISTRY_USERNAME and REGISTRY_PASSWORD, for images in a private registry."""


class ModalRuntime(RemoteRuntime[ModalConfig]):
    """A Modal Sandbox: any image, on Modal's machines."""

    def __init__(self, config: ModalConfig, sandbox: Sandbox) -> None:
        super().__init__(config, sandbox)
        self._handle: modal.Sandbox | None = None
        self._app: modal.App | None = None

    @classmethod
    def check(cls, config: ModalConfig, sandbox: Sandbox) -> None:
        if asked := [name for name in ("processes", "disk") if getattr(sandbox, name)]:
            raise ConfigError(f"the modal runtime cannot limit {' or '.join(asked)}; use --runtime docker")
        try:
            with _as_sandbox_error("open the app"):
                modal.App.lookup(config.app, create_if_missing=True)
        except SandboxError as error:
            raise ConfigError(str(error)) from None

    async def create(self) -> None:
        cpus, memory = self.sandbox.cpus, math.ceil((self.sandbox.memory or 0) / (1 << 20))
        with _as_sandbox_error("create a sandbox"):
            self._app = await _app(self.config.app)
            self._handle = await modal.Sandbox.create.aio(
                "sleep",
                "infinity",
                app=self._app,
                image=_image(self.image, self.config.add_python, self.config.registry_secret),
                tags={_LABEL: str(self.label)},
                timeout=math.ceil(self.config.lease),
                region=self.config.region,
                cpu=(cpus, cpus) if cpus else None,  # a request and a limit
                memory=(memory, memory) if memory else None,
                block_network=self.sandbox.network != "open",
            )
        _labels[self._handle.object_id] = str(self.label)

    async def execute(self, argv: Sequence[str]) -> Stream:
        async def write(data: bytes) -> None:
            process.stdin.write(data)
            await process.stdin.drain.aio()

        if not self._handle:
            raise SandboxError("the sandbox has not been started", retryable=False)
        with _as_sandbox_error("start a process"):
            process = await self._handle.exec.aio(*argv, text=False)
        return Stream(write, process.stdout, process.stderr)

    async def destroy(self) -> None:
        with _as_sandbox_error("remove a sandbox"):
            if self._handle:
                await _terminate(self._handle)
            elif self._app:
                async for handle in modal.Sandbox.list.aio(app_id=self._app.app_id, tags={_LABEL: str(self.label)}):
                    await _terminate(handle)
        self._handle = self._app = None

    @classmethod
    async def existing(cls, config: ModalConfig) -> Mapping[str, str]:
        found = {}
        with _as_sandbox_error("list sandboxes"):
            app = await _app(config.app)
            async for handle in modal.Sandbox.list.aio(app_id=app.app_id):
                with contextlib.suppress(NotFoundError):
                    label = _labels.get(handle.object_id) or (await handle.get_tags.aio()).get(_LABEL, "")
                    found[handle.object_id] = label
        _labels.clear()
        _labels.update(found)
        return found

    @classmethod
    async def remove(cls, config: ModalConfig, sandbox_id: str) -> None:
        with _as_sandbox_error("remove a sandbox"), contextlib.suppress(NotFoundError):
            await _terminate(modal.Sandbox.from_id(sandbox_id))


async def _app(name: str) -> "modal.App":
    if name not in _apps:
        _apps[name] = await modal.App.lookup.aio(name, create_if_missing=True)
    return _apps[name]


def _image(name: str, add_python: str | None, secret: str | None) -> "modal.Image":
    login = modal.Secret.from_name(secret) if secret else None
    return modal.Image.from_registry(name, secret=login, add_python=add_python).entrypoint([])


async def _terminate(handle: "modal.Sandbox") -> None:
    with contextlib.suppress(NotFoundError):
        await handle.terminate.aio()
    await handle.detach.aio()  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def _as_sandbox_error(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the SDK also lets gRPC's and the network's errors through
        permanent = isinstance(error, AuthError | PermissionDeniedError | InvalidError | ImageBuildError)
        raise SandboxError(f"Modal cannot {action}: {' '.join(str(error).split())}", retryable=not permanent) from None
