"""What the modal runtime asks of the SDK, and that the fake has the real SDK's shape."""

import inspect
import operator

import pytest

from envserver.workers.errors import ConfigError
from envserver.workers.runtimes.base import Sandbox
from tests.support import modal_fake as fake
from tests.support.runtimes import RuntimeCase, open_pool

CALLS = """
App.lookup App.lookup.aio Image.from_registry Image.entrypoint StreamWriter.write StreamWriter.drain.aio
Sandbox.create.aio Sandbox.list.aio Sandbox.from_id Sandbox.exec.aio Sandbox.get_tags.aio Sandbox.terminate.aio
Sandbox.detach.aio Secret.from_name
""".split()  # noqa: SIM905
BOUND = ("self", "cls")


@pytest.fixture
def service():
    with fake.modal_service() as service:
        yield service


@pytest.mark.parametrize("call", CALLS)
def test_the_fake_takes_only_what_the_sdk_takes(call):
    modal = fake.real_modal()
    real = operator.attrgetter(call)(modal.io_streams if call.startswith("StreamWriter") else modal)
    theirs, ours = (
        {name: given for name, given in inspect.signature(function).parameters.items() if name not in BOUND}
        for function in (inspect.unwrap(real), operator.attrgetter(call)(fake))
    )
    for name, parameter in ours.items():
        assert (parameter.kind, parameter.default) == (theirs[name].kind, theirs[name].default)
    for name in theirs.keys() - ours.keys():
        assert theirs[name].default is not inspect.Parameter.empty or theirs[name].kind is inspect.Parameter.VAR_KEYWORD


def test_the_sdks_streams_are_as_the_fakes():
    modal = fake.real_modal()
    assert all(hasattr(modal.container_process.ContainerProcess, name) for name in ("stdin", "stdout", "stderr"))
    assert hasattr(modal.io_streams.StreamReader, "__aiter__")
    assert hasattr(modal.Sandbox, "object_id")
    assert hasattr(modal.App, "app_id")
    assert modal.io_streams.MAX_BUFFER_SIZE >= fake.LARGEST_BUFFER


@pytest.mark.parametrize(("network", "blocked"), [(None, True), ("none", True), ("open", False)])
async def test_a_sandbox_has_its_limits_label_and_lease(service, network, blocked):
    async with open_pool(RuntimeCase("modal"), lease=600) as pool:
        runtime = await pool.acquire(Sandbox(image="task:1", cpus=2, memory="1GiB", network=network))
    assert service.requests["sb-0"] == {
        "image": "task:1",
        "tags": {"envserver": str(runtime.label)},
        "timeout": 600,
        "cpu": (2, 2),
        "memory": (1024, 1024),
        "block_network": blocked,
    }
    assert not service.running()


async def test_a_private_registry_gets_its_secret(service):
    async with open_pool(RuntimeCase("modal"), registry_secret="login") as pool:
        await pool.acquire(Sandbox(image="task:1"))
    assert service.requests["sb-0"]["image"] == "task:1 with login"


async def test_missing_credentials_are_refused_at_start_up(service):
    async with open_pool(RuntimeCase("modal")) as pool:
        service.logged_in = False
        with pytest.raises(ConfigError, match="Token missing"):
            pool.check(Sandbox(cpus=1))
