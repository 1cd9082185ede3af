"""Nothing outlives a killed owner, and nothing of a live one is touched."""

import asyncio
import contextlib
import dataclasses
import json
import os
import secrets
import sys
import tempfile
import time

import psutil
import pytest

from envserver.workers.runtimes.base import Sandbox
from envserver.workers.runtimes.labels import Label
from envserver.workers.runtimes.reaper import collect
from tests.support.runtimes import RuntimeCase, eventually, open_pool

OWNER = """
import asyncio, json, sys
from envserver.workers.retries import RetryPolicy
from envserver.workers.runtimes.base import Sandbox
from envserver.workers.runtimes.pool import RuntimePool

async def main(count, token):
    pool = RuntimePool("subprocess", {}, RetryPolicy())
    runtimes = await asyncio.gather(*(pool.acquire(Sandbox()) for _ in range(int(count))))
    for runtime in runtimes:
        await runtime.run(f"touch file; setsid sleep 200.{token} &")
        await runtime.background(["sleep", f"200.{token}"])
    print(json.dumps([str(runtime.label) for runtime in runtimes]), flush=True)
    await asyncio.sleep(200)

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture(autouse=True)
def temp(tmp_path, monkeypatch):
    """A temporary folder that no other server reaps."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path


class Owner:
    """A real process that holds sandboxes, each with two sleepers in it."""

    def __init__(self):
        self.token = str(secrets.randbelow(10**12))

    def sleepers(self):
        wanted = ["sleep", f"200.{self.token}"]
        return [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == wanted]

    async def has(self, count):
        return len(self.sleepers()) == count

    async def kill(self):
        """Its janitor too, so that its sandboxes are left."""
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            for child in psutil.Process(self.process.pid).children() if self.process.returncode is None else ():
                if "envserver-janitor" in child.cmdline():
                    child.kill()
            self.process.kill()
        await self.process.wait()


@contextlib.asynccontextmanager
async def owner_of(count):
    owner = Owner()
    argv = (sys.executable, "-c", OWNER, str(count), owner.token)
    owner.process = await asyncio.create_subprocess_exec(*argv, stdout=asyncio.subprocess.PIPE)
    try:
        owner.labels = json.loads(await owner.process.stdout.readline())
        await eventually(lambda: owner.has(2 * count))
        yield owner
    finally:
        await owner.kill()
        for sleeper in owner.sleepers():
            sleeper.kill()


async def test_a_running_worker_clears_up_after_a_killed_one_and_spares_a_live_one(temp):
    async with open_pool(RuntimeCase("subprocess"), reap_interval=0.1) as pool:
        await pool.start(Sandbox())
        async with owner_of(2) as doomed, owner_of(2) as spared:
            await doomed.kill()

            async def cleared():
                return await doomed.has(0) and {path.name for path in temp.iterdir()} == set(spared.labels)

            await eventually(cleared)
            assert await spared.has(4)


async def test_the_janitor_clears_up_when_no_worker_is_left(temp):
    async with owner_of(2) as doomed, owner_of(1) as spared:
        doomed.process.kill()

        async def cleared():
            return await doomed.has(0) and [path.name for path in temp.iterdir()] == spared.labels

        await eventually(cleared)
        assert await spared.has(2)


async def test_the_next_start_clears_up_even_if_a_folder_was_deleted(temp):
    async with owner_of(2) as owner:
        await owner.kill()
        await (await asyncio.create_subprocess_exec("rm", "-r", temp / owner.labels[0])).wait()
        assert await owner.has(4)
        async with open_pool(RuntimeCase("subprocess"), reap_interval=3600) as pool:
            await pool.start(Sandbox())

            async def cleared():
                return await owner.has(0) and not list(temp.iterdir())

            await eventually(cleared)


async def test_collect_lists_and_removes_only_when_told(temp):
    local = {"subprocess": {}}
    (temp / "envserver-notes").mkdir()
    async with owner_of(2) as owner:
        assert await collect(True, local) == []
        await owner.kill()
        listed = [orphan for orphan in await collect(False) if orphan.runtime == "subprocess"]
        assert [orphan.id for orphan in listed] == sorted(str(temp / label) for label in owner.labels)
        assert str(owner.process.pid) in listed[0].reason
        assert await owner.has(4)
        assert await collect(True, local) == listed
        assert await owner.has(0)
    assert [path.name for path in temp.iterdir()] == ["envserver-notes"]


def test_a_label_says_when_its_sandbox_is_an_orphan():
    mine = Label.new(lease=60)
    assert Label.parse(str(mine)) == mine
    assert len(str(mine)) <= 63
    assert mine.pid == os.getpid()
    ended = int(time.time()) - 1
    assert not dataclasses.replace(mine, expires=ended).why_orphaned()
    assert dataclasses.replace(mine, born=mine.born - 1).why_orphaned()  # its number has been used again
    elsewhere = dataclasses.replace(mine, host="0" * 12, born=1)
    assert not elsewhere.why_orphaned()
    assert "lease" in dataclasses.replace(elsewhere, expires=ended).why_orphaned()


async def test_one_worker_of_a_pool_searches_and_another_takes_over():
    program = """
import sys
from envserver.workers.runtimes import reaper
for _ in sys.stdin:
    print(reaper._is_elected(reaper.RuntimeKind.find("subprocess", {"lease": 4321})), flush=True)
"""
    pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
    workers = [await asyncio.create_subprocess_exec(sys.executable, "-c", program, **pipes) for _ in range(2)]

    async def searches(worker):
        worker.stdin.write(b"\n")
        return await worker.stdout.readline() == b"True\n"

    assert [await searches(worker) for worker in workers * 2] == [True, False, True, False]
    workers[0].kill()
    await workers[0].wait()
    assert await searches(workers[1])
    await workers[1].communicate(b"")
