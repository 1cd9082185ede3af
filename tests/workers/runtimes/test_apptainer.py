"""What is particular to the apptainer runtime. deploy/checks/apptainer.py runs these as an ordinary user."""

import asyncio
import subprocess
import sys

import pytest

from envserver.workers.cache import shared_root
from envserver.workers.errors import ConfigError
from envserver.workers.runtimes.base import Sandbox
from envserver.workers.runtimes.reaper import collect
from envserver.workers.runtimes.snapshots import Snapshots
from tests.support.runtimes import APPTAINER, eventually, open_pool

pytestmark = pytest.mark.apptainer

# Holds a running sandbox and a snapshot, and waits to be killed.
OWNER = """
import asyncio, sys
from envserver.workers.runtimes.apptainer.runtime import *

async def main():
    config = ApptainerConfig(image=sys.argv[1], scratch=sys.argv[2])
    running, saved = (ApptainerRuntime(config, Sandbox()) for _ in range(2))
    await asyncio.gather(running.start(), saved.start())
    await saved.snapshot()
    await running.run("mkdir -p a/b; chmod 0 a; sleep 200.4321 &")
    print(flush=True)
    await asyncio.sleep(200)

asyncio.run(main())
"""


@pytest.fixture
async def pool():
    async with open_pool(APPTAINER) as pool:
        yield pool


async def test_a_reference_a_sif_file_and_a_folder_all_run(pool, tmp_path):
    sif, folder = tmp_path / "task_1.0.sif", tmp_path / "folder"
    subprocess.run(["apptainer", "-s", "build", "--mksquashfs-args=-noD -noF", sif, pool.config.image], check=True)
    subprocess.run(["apptainer", "-s", "build", "--sandbox", folder, sif], check=True)
    workdirs = {None: "/project", str(sif): "/project", "lab/task:1.0": "/project", str(folder): "/workspace"}
    async with open_pool(APPTAINER, sif_folder=tmp_path, pull=False) as offline:
        for image, workdir in workdirs.items():
            runtime = await offline.acquire(Sandbox(image=image))
            assert (await runtime.run("pwd; echo $COLOUR; rm /project/README")).stdout == f"{workdir}\nblue\n"
        assert (folder / "project/README").exists()
        for image, reason in (("lab/other:1", "no SIF file for"), ("./none.sif", "no SIF file or folder")):
            with pytest.raises(ConfigError, match=reason):
                offline.check(Sandbox(image=image))


async def test_a_folder_of_the_image_can_be_removed_and_made_anew_in_a_snapshot_too(pool):
    async def step(runtime):
        assert (await runtime.run("rm -r /usr/lib/locale && mkdir /usr/lib/locale")).exit_code == 0

    snapshots = Snapshots(pool)
    runtime = await snapshots.acquire(Sandbox(), "task", step)
    assert (await runtime.run("ls -A /usr/lib/locale && echo empty")).stdout == "empty\n"
    await snapshots.release(runtime)
    await snapshots.close()


async def test_the_shared_folder_is_read_only_and_no_variable_gets_in(pool, monkeypatch, tmp_path):
    monkeypatch.setenv("APPTAINERENV_KEY", "hunter2")
    monkeypatch.setenv("APPTAINER_BIND", str(tmp_path))
    runtime = await pool.acquire(Sandbox())
    assert "Read-only" in (await runtime.run(f"touch {shared_root()}/mine")).stderr
    assert (await runtime.run(f"env | grep -e hunter2 -e APPTAINER; ls -d {tmp_path} /.envserver*")).stdout == ""
    capabilities = int((await runtime.run("awk '/CapBnd/ {print $2}' /proc/self/status")).stdout, 16)
    assert not capabilities & (1 << 19 | 1 << 21)  # to trace, and to mount


async def test_a_killed_worker_leaves_no_process_and_its_layers_are_orphans(pool, tmp_path):
    arguments = (sys.executable, "-c", OWNER, pool.config.image, tmp_path)
    owner = await asyncio.create_subprocess_exec(*arguments, stdout=subprocess.PIPE)
    assert await owner.stdout.readline()

    async def has_sleeper(wanted):
        return ("sleep 200.4321\n" in subprocess.check_output(["ps", "-eo", "args"], text=True)) == wanted

    await eventually(lambda: has_sleeper(True))
    owner.kill()
    await owner.wait()
    await eventually(lambda: has_sleeper(False))
    assert [orphan.error for orphan in await collect(True, {"apptainer": {"scratch": tmp_path}})] == [None, None]
    assert not list(tmp_path.glob("*/*"))
