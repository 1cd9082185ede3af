"""Sandboxes that are forked from one template are as well confined, and as separate, as those made anew."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from envserver.workers.errors import SandboxError
from envserver.workers.runtimes.base import Sandbox
from envserver.workers.runtimes.bubblewrap import launch
from tests.support.runtimes import RuntimeCase, eventually, open_pool, sleeper_and_supervisor

CASE = RuntimeCase("sandbox")
# What is on top at each mount point, every file outside the host's folders, and what limits the processes.
DESCRIBE = """
awk '{ top[$2] = $3 " " $4 } END { for (point in top) print point, top[point] }' /proc/self/mounts
find / /etc /dev /dev/shm /dev/pts -xdev ! -name init.pyc -printf '%p %m %u %y %l\\n'
grep -E '^(CapPrm|CapEff|NoNewPrivs|Seccomp|Groups|Umask|NSpid|Cpus_allowed):' /proc/{1,self}/status
cat /proc/self/limits /proc/self/cgroup /proc/net/route /proc/net/if_inet6; hostname; whoami
"""
MOUNT_LATER = """
import asyncio, subprocess, sys
from envserver.workers.runtimes.base import Sandbox
from tests.support.runtimes import RuntimeCase, open_pool

async def main(folder):
    async with open_pool(RuntimeCase("sandbox"), read_only=[folder]) as pool:
        await pool.acquire(Sandbox())
        subprocess.run(["mount", "-t", "tmpfs", "later", f"{folder}/data"], check=True)
        open(f"{folder}/data/old", "w").close()
        result = await (await pool.acquire(Sandbox())).run("ls; touch new", cwd=f"{folder}/data")
        print(result.stdout, result.stderr)

asyncio.run(main(sys.argv[1]))
"""


@pytest.fixture
async def pool():
    async with open_pool(CASE) as pool:
        if not launch.can_fork():
            pytest.skip("sandboxes cannot be forked here")
        yield pool


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as parent:
        (folder := Path(parent, "a folder")).mkdir()
        yield folder


@pytest.mark.parametrize("asked", [Sandbox(), Sandbox(workdir="/var/a/b", disk="8MiB"), Sandbox(workdir="/tmp")])
async def test_a_fork_has_all_that_bubblewrap_would_give(pool, asked, monkeypatch):
    async def described():
        return set((await (await pool.acquire(asked)).run(DESCRIBE)).stdout.splitlines())

    forked = await described()
    monkeypatch.setattr(launch, "can_fork", lambda: False)
    made = await described()
    assert len(made) > 50
    assert not made - forked
    assert all(line.startswith("/proc/") and " proc ro," in line for line in forked - made), forked - made


async def test_forks_share_no_namespace_and_nothing_writable(pool):
    script = """readlink /proc/self/ns/{mnt,net,pid,ipc,uts,cgroup}
        for point in $(awk '$4 ~ /^rw/ { print $2 }' /proc/self/mounts); do test -d $point && stat -c %d $point; done"""
    runtimes = [await pool.acquire(Sandbox()) for _ in range(2)]
    first, second = [set((await runtime.run(script)).stdout.split()) for runtime in runtimes]
    assert len(first) == len(second) >= 10
    assert not first & second


if os.geteuid() == 0:  # nobody else may look into a supervisor, or mount

    async def test_a_fork_holds_no_descriptor_of_the_template_or_of_a_neighbour(pool):
        supervisors = [(await sleeper_and_supervisor(await pool.acquire(Sandbox())))[1] for _ in range(3)]
        held = [
            {str(link.readlink()) for link in Path(f"/proc/{process.pid}/fd").iterdir()}
            - {"/dev/null", "/", "/dev/shm"}
            for process in (*supervisors, supervisors[0].parent())
        ]
        sockets = [{name for name in names if name.startswith("socket:")} for names in held]
        assert [len(names) for names in sockets[:3]] == [2, 2, 2]  # to the worker, and the lifeline
        assert [len(names) for names in held[:3]] == [3, 3, 3]
        assert len(set().union(*held[:3])) == 9
        assert len(held[0] & held[3]) == 1

    def test_what_the_host_mounts_later_is_read_only_too(pool, folder):
        (folder / "data").mkdir()
        # In a namespace of its own, whose mounts reach its sandboxes as a systemd host's do.
        script = 'mount --make-rshared / && exec "$@"'
        argv = ["unshare", "--mount", "sh", "-c", script, "sh", sys.executable, "-c", MOUNT_LATER, folder]
        said = subprocess.run(argv, cwd=Path(__file__).parents[3], capture_output=True, text=True)
        assert said.stdout.startswith("old") and "Read-only" in said.stdout, said


async def test_stopping_a_fork_ends_all_in_it_and_leaves_its_neighbour(pool):
    runtime, neighbour = [await pool.acquire(Sandbox()) for _ in range(2)]
    _, supervisor = await sleeper_and_supervisor(runtime)
    processes = [supervisor, *supervisor.children()]
    supervisor.suspend()  # so that it cannot end by itself
    await pool.release(runtime)
    assert not any(process.is_running() for process in processes)
    assert (await neighbour.run("echo fine")).stdout == "fine\n"


async def test_a_template_that_is_killed_is_a_fault_and_is_replaced(pool):
    process, supervisor = await sleeper_and_supervisor(await pool.acquire(Sandbox()))
    template = supervisor.parent()
    bwrap = template.parent()
    template.kill()
    with pytest.raises(SandboxError):
        await process.wait()

    async def has_ended():
        return bwrap.status() == "zombie"

    await eventually(has_ended)
    assert (await (await pool.acquire(Sandbox())).run("echo fine")).stdout == "fine\n"


async def test_a_template_that_makes_way_for_others_outlasts_its_sandboxes(pool):
    runtime = await pool.acquire(Sandbox())
    template = (await sleeper_and_supervisor(runtime))[1].parent()
    for number in range(launch._MOST_TEMPLATES):
        await pool.release(await pool.acquire(Sandbox(workdir=f"/other-{number}")))
    assert (await runtime.run("echo fine")).stdout == "fine\n"
    await pool.release(runtime)

    async def has_ended():
        return not template.is_running()

    await eventually(has_ended)


async def test_a_folder_that_the_host_replaces_is_seen_anew_and_one_that_has_gone_is_named(folder):
    async with open_pool(CASE, read_only=[folder]) as pool:
        await pool.acquire(Sandbox())
        folder.rename(folder.with_name("old"))
        folder.mkdir()
        (folder / "new").write_text("seen")
        assert await (await pool.acquire(Sandbox())).read(f"{folder}/new") == b"seen"
        shutil.rmtree(folder)
        with pytest.raises(SandboxError, match="a folder"):
            await pool.acquire(Sandbox())


async def test_a_template_that_fails_before_its_first_request_still_says_why(folder, monkeypatch):
    find = launch._template_for

    def once_it_has_ended(*arguments):
        (template := find(*arguments)).process.wait()
        return template

    async with open_pool(CASE, read_only=[folder]) as pool:
        await pool.acquire(Sandbox())
        shutil.rmtree(folder)
        monkeypatch.setattr(launch, "_template_for", once_it_has_ended)
        with pytest.raises(SandboxError, match="a folder"):
            await pool.acquire(Sandbox())


async def test_many_can_start_at_once():
    async with open_pool(CASE, concurrent_starts=40) as pool:
        runtimes = await asyncio.gather(*(pool.acquire(Sandbox()) for _ in range(40)))
        results = await asyncio.gather(*(runtime.run("echo >> count; wc -l < count") for runtime in runtimes))
    assert {result.stdout for result in results} == {"1\n"}
