"""A set-up step runs once, every sandbox gets its files and nobody else's, and snapshots do not pile up."""

import asyncio
import contextlib

import pytest

from envserver.workers.errors import TasksetError
from envserver.workers.runtimes.base import Sandbox
from envserver.workers.runtimes.snapshots import Snapshots
from tests.support.runtimes import APPTAINER, CASES, eventually, open_pool

BY_NAME = {case.name: case for case in (*CASES, APPTAINER)}
BUILD = """
mkdir -p built/empty built/sealed; echo data > built/file; chmod 750 built/file; ln -s file built/link
echo x > built/sealed/x; chmod 555 built/sealed; touch -d 2001-01-01 built/file; head -c 300000 /dev/urandom > big
echo home > ~/mine; rm -f /project/README; setsid sleep 300 >/dev/null 2>&1 &
"""
LOOK = """cd built; stat -c '%n %a %F' *; stat -c %Y file; cat link ~/mine sealed/x; ls /project/README 2>/dev/null
grep -al 'sleep.30[0]' /proc/$(cat ../pid)/cmdline 2>/dev/null; true"""


class Step:
    def __init__(self):
        self.runs = 0

    async def __call__(self, runtime):
        self.runs += 1
        assert (await runtime.run(BUILD + "echo $! > pid")).exit_code == 0
        self.seen = (await runtime.run(LOOK)).stdout


@contextlib.asynccontextmanager
async def open_snapshots(name, **options):
    async with open_pool(BY_NAME[name], **options) as pool:
        snapshots = Snapshots(pool)
        try:
            yield snapshots
        finally:
            await pool.close()
            await snapshots.close()


@pytest.mark.parametrize("name", ["sandbox", "docker", "modal", pytest.param("apptainer", marks=pytest.mark.apptainer)])
async def test_every_sandbox_has_the_steps_files_and_none_of_anothers(name):
    step = Step()
    async with open_snapshots(name) as snapshots:
        first, second = await asyncio.gather(*(snapshots.acquire(Sandbox(), "task", step) for _ in range(2)))
        await first.run("echo spoilt > built/file; touch built/new")
        third = await snapshots.acquire(Sandbox(), "task", step)
        *files, process = step.seen.splitlines()
        assert process.startswith("/proc/")
        for runtime in (second, third):
            assert (await runtime.run(LOOK)).stdout.splitlines() == files
        assert step.runs == (3 if first.remote else 1)
    assert first.remote or not [at for at in await first.existing(first.config) if at == first.origin.place]


async def test_the_least_recently_used_snapshots_go_when_there_is_no_room():
    step = Step()
    async with open_snapshots("sandbox", snapshot_space=700_000) as snapshots:
        for task, runs in (("a", 1), ("b", 2), ("a", 2), ("c", 3), ("a", 3), ("b", 4)):
            await snapshots.release(await snapshots.acquire(Sandbox(), task, step))
            assert step.runs == runs, task


async def test_a_snapshot_that_is_too_large_lasts_while_it_is_used():
    step = Step()
    async with open_snapshots("docker", snapshot_space=1000) as snapshots:
        group = [await snapshots.acquire(Sandbox(), "task", step) for _ in range(2)]
        assert step.runs == 1
        runtime, tag = group[0], group[0].origin.place
        assert (await runtime.existing(runtime.config))[tag] == tag.partition(":")[2]  # which is how orphans are found

        async def is_gone():
            return tag not in await runtime.existing(runtime.config)

        for member in group:
            await snapshots.release(member)
        await eventually(is_gone)


async def test_a_failed_step_fails_those_who_waited_and_is_tried_again():
    async def failing(runtime):
        raise TasksetError("no disk")

    async with open_snapshots("sandbox") as snapshots:
        group = (snapshots.acquire(Sandbox(), "task", failing) for _ in range(3))
        assert [str(error) for error in await asyncio.gather(*group, return_exceptions=True)] == ["no disk"] * 3
        assert await (await snapshots.acquire(Sandbox(), "task", Step())).read("built/file") == b"data\n"


async def test_the_step_ends_when_the_last_who_waits_for_it_does():
    began, ended = asyncio.Event(), asyncio.Event()

    async def endless(runtime):
        began.set()
        try:
            await runtime.run("sleep 300")
        finally:
            ended.set()

    async with open_snapshots("sandbox") as snapshots:
        first, second = (asyncio.create_task(snapshots.acquire(Sandbox(), "task", endless)) for _ in range(2))
        await began.wait()
        first.cancel()
        await asyncio.wait([first])
        assert not ended.is_set()
        second.cancel()
        await asyncio.wait_for(ended.wait(), 60)
