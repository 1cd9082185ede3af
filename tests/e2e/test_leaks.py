"""With 20 sandboxes live under the real server, SIGKILL leaves nothing, and takes nothing of a neighbour's."""

import asyncio
import contextlib
import os
import secrets
import tempfile
from pathlib import Path

import psutil
import pytest

from envserver import AsyncClient
from envserver.workers.runtimes.labels import Label
from tests.support.docker_image import docker
from tests.support.engine import Say, StandIn
from tests.support.runtimes import CASES, eventually, open_pool
from tests.support.server import Command, Serve, alive

LIVE = 20
LOCAL = [case for case in CASES if case.name in ("subprocess", "sandbox", "docker")]
TASKSET = """
from envserver import Task, Taskset, TasksetConfig, reward

class Waiting(Taskset[Task, TasksetConfig]):
    def load_tasks(self):
        return [Task(prompt="Go.")]

    @reward
    async def kept(self, task, rollout):
        return await (await rollout.runtime()).read("file") == b"kept"
"""


class Model:
    """Leaves a file and a detached process in each sandbox, then thinks until it is told to answer."""

    def __init__(self):
        self.may_answer = False
        self.change_sleeper()

    def change_sleeper(self):
        self.sleeper = ["sleep", f"600.{secrets.randbelow(10**12)}"]

    async def script(self, body):
        if len(body["messages"]) == 1:
            return Say(None, [("bash", {"command": f"printf kept > file; setsid {' '.join(self.sleeper)} &"})])
        while not self.may_answer:
            await asyncio.sleep(0.2)
        return "Done."

    async def sleepers(self, count):
        async def enough():
            await asyncio.sleep(0.2)
            found = [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == self.sleeper]
            return len(found) >= count and found

        return await eventually(enough, 150)


class Host:
    """Servers that share a temporary folder, as those of one user do."""

    def __init__(self, temp, runtime, options, taskset):
        self.temp, self.runtime = Path(temp), runtime
        self.env = os.environ | {"TMPDIR": temp}
        self.flags = ["--taskset", taskset, "--harness", "bash", "--runtime", runtime]
        self.flags += [word for name, value in options.items() for word in (f"--runtime.{name}", value)]

    @contextlib.contextmanager
    def serving(self, model):
        with StandIn(model.script) as engine:
            flags = [*self.flags, "--inference-url", engine.url, "--runtime.reap-interval", 3600]
            with Serve(*flags, env=self.env) as server:
                yield server

    def sandboxes(self, pid):
        """A worker's folders, sockets and containers."""
        names = [path.stem for path in self.temp.iterdir()]
        if self.runtime == "docker":
            names += docker("ps", "--all", "--format", "{{.Names}}").stdout.decode().split()
        return [name for name in names if (label := Label.parse(name)) and label.pid == pid]

    async def cleared_of(self, pid, processes):
        async def cleared():
            return not any(map(alive, processes)) and not await asyncio.to_thread(self.sandboxes, pid)

        await eventually(cleared, 150)


@pytest.fixture(params=LOCAL, ids=lambda case: case.name)
async def host(request, tmp_path):
    (taskset := tmp_path / "waiting.py").write_text(TASKSET)
    async with open_pool(request.param) as pool:
        options = pool.config.model_dump(exclude_unset=True)
    with tempfile.TemporaryDirectory() as temp:  # short, or the server keeps its sockets elsewhere
        yield Host(temp, request.param.name, options, taskset)


@contextlib.asynccontextmanager
async def rolling_out(server, count):
    async def collect():
        async with AsyncClient(server.address) as client:
            return [output async for output in client.rollouts([0] * count)]

    outputs = asyncio.create_task(collect())
    try:
        yield outputs
    finally:
        outputs.cancel()
        await asyncio.wait([outputs])


async def kill_with_sandboxes_live(host, server, model, kill):
    """Returns the worker's pid, and the processes that must end."""
    model.change_sleeper()
    async with rolling_out(server, LIVE):
        sleepers = await model.sleepers(LIVE)
        [worker] = server.workers()
        assert host.runtime == "sandbox" or len(host.sandboxes(worker.pid)) >= LIVE
        processes = [worker, *worker.children(recursive=True), *sleepers]
        kill(worker)
    return worker.pid, processes


@pytest.mark.timeout(600)
async def test_sigkill_of_a_worker_and_then_of_the_whole_server_leaves_nothing(host):
    def kill_everything_at_once(worker):
        """As a cluster's scheduler may, so that no process of the server's can clear up."""
        helpers = [child for child in worker.children() if "bwrap" not in child.name()]
        everything = [psutil.Process(server.process.pid), *helpers, worker]
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in everything:
                with contextlib.suppress(psutil.NoSuchProcess):
                    act(process)

    spared, doomed = Model(), Model()
    with host.serving(spared) as neighbour:
        async with rolling_out(neighbour, 2) as outputs:
            untouched = await spared.sleepers(2)
            with host.serving(doomed) as server:
                await host.cleared_of(*await kill_with_sandboxes_live(host, server, doomed, psutil.Process.kill))
                left = await kill_with_sandboxes_live(host, server, doomed, kill_everything_at_once)
            with host.serving(Model()):
                await host.cleared_of(*left)
            with Command("gc", "--runtime", host.runtime, env=host.env) as gc:
                assert gc.wait() == 0
            assert all(map(alive, untouched))
            spared.may_answer = True
            assert [(output.reward, output.attempt) for output in await outputs] == [(1.0, 1)] * 2
    assert not list(host.temp.iterdir())
