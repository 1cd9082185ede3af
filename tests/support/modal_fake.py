"""A fake of the part of Modal's SDK that the runtime uses. test_modal.py checks it against the real signatures."""

import contextlib
import importlib
import os
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support.remote_machine import Machine, chunks, require_machines

LARGEST_BUFFER = 2 << 20


class aio:
    """As the SDK has it, `method.aio(...)` is the form to await."""

    def __init__(self, function):
        self.function = function

    def __get__(self, instance, owner):
        return SimpleNamespace(aio=self.function.__get__(instance, owner))


class Service:
    """The state behind the fake."""

    def __init__(self, errors):
        self.errors = errors
        self.requests = {}  # what each sandbox was created with, by id
        self.machines = {}
        self.lose_create_replies = False
        self.logged_in = True

    def running(self):
        return [name for name, machine in self.machines.items() if machine.running]

    async def lose_sandboxes(self):
        for machine in self.machines.values():
            await machine.destroy()


class _Lookup:
    def __call__(self, name, *, create_if_missing=False):
        if not Sandbox.service.logged_in:
            raise Sandbox.service.errors.AuthError("Token missing.")
        assert create_if_missing
        return App()

    async def aio(self, name, *, create_if_missing=False):
        return self(name, create_if_missing=create_if_missing)


class App:
    app_id = "ap-0"
    lookup = _Lookup()


class Image:
    @staticmethod
    def from_registry(tag, secret=None, *, add_python=None):
        image = Image()
        image.tag = f"{tag} with {secret}" if secret else tag
        return image

    def entrypoint(self, entrypoint_commands):
        return self


class Secret:
    @staticmethod
    def from_name(name):
        return name


class StreamWriter:
    def __init__(self, pipe):
        self.pipe, self.buffer = pipe, b""

    def write(self, data):
        self.buffer += data
        if len(self.buffer) > LARGEST_BUFFER:
            raise BufferError("Buffer size exceed limit. Call drain to flush the buffer.")

    @aio
    async def drain(self):
        self.pipe.write(self.buffer)
        self.buffer = b""
        await self.pipe.drain()


class ContainerProcess:
    def __init__(self, process):
        self.stdin = StreamWriter(process.stdin)
        self.stdout, self.stderr = chunks(process.stdout), chunks(process.stderr)


class Sandbox:
    service: Service

    def __init__(self, object_id):
        self.object_id = object_id

    @aio
    @staticmethod
    async def create(
        *args, app=None, tags=None, image=None, timeout=300, region=None, cpu=None, memory=None, block_network=False
    ):
        assert isinstance(app, App)
        service, name = Sandbox.service, f"sb-{len(Sandbox.service.machines)}"
        limits = {"timeout": timeout, "cpu": cpu, "memory": memory, "block_network": block_network}
        service.requests[name] = {"image": image.tag, "tags": tags, **limits}
        service.machines[name] = Machine(image.tag)
        if service.lose_create_replies:
            raise service.errors.ConnectionError("the reply was lost")
        return Sandbox(name)

    @aio
    @staticmethod
    async def list(*, app_id=None, tags=None):
        assert app_id == App.app_id
        for name in Sandbox.service.running():
            if (tags or {}).items() <= Sandbox.service.requests[name]["tags"].items():
                yield Sandbox(name)

    @staticmethod
    def from_id(sandbox_id):
        return Sandbox(sandbox_id)

    @aio
    async def exec(self, *args, text=True):
        assert not text
        if self.object_id not in self.service.running():
            raise self.service.errors.NotFoundError("the sandbox has finished")
        return ContainerProcess(await self.service.machines[self.object_id].execute(*args))

    @aio
    async def get_tags(self):
        return self.service.requests[self.object_id]["tags"]

    @aio
    async def terminate(self):
        await self.service.machines[self.object_id].destroy()

    @aio
    async def detach(self):
        pass


def real_modal():
    """The SDK, for its signatures and errors alone."""
    with mock.patch.dict(os.environ, MODAL_SERVER_URL="http://127.0.0.1:0"):
        return pytest.importorskip("modal")


@contextlib.contextmanager
def modal_service():
    require_machines()
    Sandbox.service = Service(real_modal().exception)
    runtime = importlib.import_module("envserver.workers.runtimes.remote.modal")
    with mock.patch.object(runtime, "modal", SimpleNamespace(App=App, Image=Image, Secret=Secret, Sandbox=Sandbox)):
        runtime._labels.clear()
        runtime._apps.clear()
        yield Sandbox.service


@contextlib.contextmanager
def modal_options():
    with modal_service():
        yield {}
