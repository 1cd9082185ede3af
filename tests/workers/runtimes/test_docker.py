"""What is particular to the docker runtime, on the real Engine."""

import asyncio
import json
import socket
import sys
import tempfile
from pathlib import Path

import pytest

from envserver.workers.cache import shared_root
from envserver.workers.errors import ConfigError, SandboxError
from envserver.workers.retries import RetryPolicy
from envserver.workers.runtimes.base import Sandbox
from envserver.workers.runtimes.pool import RuntimePool
from tests.support.docker_image import base_image, docker, docker_options
from tests.support.runtimes import RuntimeCase, eventually, open_pool

CASE = RuntimeCase("docker", docker_options)
# Leaves one container running and one only created, and waits to be killed.
OWNER = """
import asyncio, sys
from envserver.workers.runtimes.docker import runtime as docker

async def main():
    config = docker.DockerConfig(image=sys.argv[1], pull=False)
    running, created = (docker.DockerRuntime(config, docker.Sandbox()) for _ in range(2))
    await running.start()
    await running.background("sleep 200")
    with docker._listening(str(created.label)):
        created._create()
        print(running.label, created.label, flush=True)
        await asyncio.sleep(200)

asyncio.run(main())
"""


@pytest.fixture
async def pool():
    async with open_pool(CASE) as pool:
        yield pool


async def is_gone(name):
    return (await asyncio.to_thread(docker, "container", "inspect", str(name), check=False)).returncode != 0


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        (Sandbox(image="envserver-test:missing"), "no image 'envserver-test:missing'"),
        (Sandbox(image="Not A Name"), "Not A Name"),
        (Sandbox(cpus=100_000), "CPUs"),
        (Sandbox(memory=512), "32MiB"),
    ],
)
async def test_what_cannot_work_is_refused(pool, asked, reason):
    with pytest.raises(ConfigError, match=reason):
        pool.check(asked)


@pytest.mark.parametrize("usual", [False, True])
async def test_chroot_needs_the_usual_capabilities(pool, usual):
    runtime = await pool.acquire(Sandbox(usual_capabilities=usual))
    result = await runtime.run(["python3", "-c", "import os; os.chroot('/tmp')"])
    assert ("PermissionError" in result.stderr, result.exit_code) == (not usual, int(not usual))


async def test_a_failed_pull_is_refused():
    with socket.socket() as nobody_listens:
        nobody_listens.bind(("127.0.0.1", 0))
        image = f"127.0.0.1:{nobody_listens.getsockname()[1]}/tasks:1"
        async with open_pool(CASE, pull=True) as pool:
            with pytest.raises(ConfigError, match=f"cannot use the image '{image}'.*refused"):
                pool.check(Sandbox(image=image))


def test_a_missing_daemon_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(ConfigError, match=f"Docker is not running at unix://{tmp_path}/none"):
        RuntimePool("docker", {"pull": False}, RetryPolicy()).check(Sandbox())


async def test_a_disk_limit_is_enforced_or_refused_with_the_remedy():
    async with open_pool(CASE, disk_in_memory=False) as pool:
        try:
            pool.check(Sandbox(disk="16MiB"))
        except ConfigError as error:
            assert "--runtime.disk-in-memory" in str(error)
        else:
            runtime = await pool.acquire(Sandbox(disk="16MiB"))
            assert (await runtime.run("head -c 30000000 /dev/zero > fill")).exit_code != 0


async def test_a_long_temporary_folder_works(pool, tmp_path, monkeypatch):
    (long := tmp_path / ("scratch" * 20)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    assert (await (await pool.acquire(Sandbox())).run("true")).exit_code == 0


async def test_no_file_grows_without_end():
    async with open_pool(CASE, largest_file="1MiB") as pool:
        runtime = await pool.acquire(Sandbox())
        assert (await runtime.run("head -c 3000000 /dev/zero > fill; wc -c < fill")).stdout == f"{1 << 20}\n"


async def test_an_images_user_workdir_and_variables_hold_but_not_its_entrypoint(pool):
    changes = ("USER agent", "WORKDIR /srv/app", "ENV GREETING=hi PYTHONHOME=/nowhere", 'ENTRYPOINT ["false"]')
    runtime = await pool.acquire(Sandbox(image=base_image(*changes)))
    result = await runtime.run(f"touch mine && echo $(whoami) $(id -G) $PWD $HOME $GREETING; ls -d {shared_root()}/.")
    assert result.stdout == f"agent 1000 50 /srv/app /home/agent hi\n{shared_root()}/.\n"


@pytest.mark.parametrize("disk", [None, "16MiB"])
async def test_the_images_files_are_in_the_workdir_and_can_be_changed(pool, disk):
    runtime = await pool.acquire(Sandbox(workdir="/project", disk=disk))
    assert (await runtime.run("echo more >> README; cat README")).stdout == "from the image\nmore\n"


async def test_a_script_runs_in_bash_or_else_in_sh(pool):
    runtime = await pool.acquire(Sandbox())
    assert (await runtime.run("echo $0 ${BASH_VERSION:+yes}; rm /usr/bin/bash")).stdout == "bash yes\n"
    assert (await runtime.run("echo $0 ${BASH_VERSION:+yes}; rm /usr/bin/sh")).stdout == "sh\n"
    assert (await runtime.run("true")).exit_code == 127


async def test_a_container_is_gone_once_released_even_if_it_does_not_end_by_itself(pool):
    for is_paused in (False, True):
        runtime = await pool.acquire(Sandbox())
        if is_paused:
            await asyncio.to_thread(docker, "pause", str(runtime.label))
        await pool.release(runtime)
        assert await is_gone(runtime.label)


@pytest.mark.parametrize(("user", "home"), [("root", "/home/root"), ("1000:50", "/home/agent"), ("4321", "/")])
async def test_home_is_that_of_the_images_user(pool, user, home):
    runtime = await pool.acquire(Sandbox(image=base_image(f"USER {user}")))
    assert (await runtime.run(["printenv", "HOME"])).stdout == f"{home}\n"


async def test_the_engine_is_told_the_limits(pool):
    runtime = await pool.acquire(Sandbox(cpus=0.5, memory="64MiB", processes=40))
    told = json.loads(docker("inspect", str(runtime.label)).stdout)[0]["HostConfig"]
    assert [told[name] for name in ("NanoCpus", "Memory", "MemorySwap", "PidsLimit")] == [5e8, 64 << 20, 64 << 20, 40]


async def test_commands_have_few_privileges_and_cannot_reach_the_first_process(pool):
    runtime = await pool.acquire(Sandbox())
    status = (await runtime.run("cat /proc/self/status")).stdout
    assert "CapBnd:\t00000000000000eb" in status
    assert "NoNewPrivs:\t1" in status
    assert (await runtime.run(["ls", "/proc/self/fd"])).stdout.split() == ["0", "1", "2", "3"]  # 3 is ls's own
    for attempt in (
        "resource.prlimit(1, resource.RLIMIT_NOFILE, (1, 1))",
        "open('/proc/1/mem', 'rb')",
        "socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET).connect('/.envserver.sock')",
    ):
        result = await runtime.run(["python3", "-c", f"import resource, socket; {attempt}"])
        assert "PermissionError" in result.stderr or "ConnectionRefusedError" in result.stderr, attempt


async def test_the_shared_root_is_mounted_read_only(pool):
    runtime = await pool.acquire(Sandbox())
    with tempfile.TemporaryDirectory(dir=shared_root()) as folder:
        Path(folder, "tool").write_text("installed")
        assert await runtime.share(Path(folder)) == folder
        result = await runtime.run("cat tool; echo changed > tool", cwd=folder)
    assert result.stdout == "installed"
    assert "Read-only" in result.stderr


@pytest.mark.parametrize("asked", [Sandbox(), Sandbox(disk="16MiB"), Sandbox(network="open")])
async def test_localhost_has_its_name(pool, asked):
    program = "import socket; print(socket.gethostbyname('localhost'))"
    assert (await (await pool.acquire(asked)).run(["python3", "-c", program])).stdout == "127.0.0.1\n"


async def test_an_open_network_has_a_route(pool):
    runtime = await pool.acquire(Sandbox(network="open"))
    assert "eth0" in (await runtime.run("cat /proc/net/route")).stdout


async def test_a_full_process_table_is_a_result(pool):
    runtime = await pool.acquire(Sandbox(processes=20))
    results = [await runtime.background(["sleep", "100"]) for _ in range(25)]
    assert await results[-1].wait() == 126
    assert "no room" in results[-1].tail()


async def test_a_container_that_its_commands_end_gives_results(pool):
    runtime = await pool.acquire(Sandbox(memory="32MiB"))
    result = await runtime.run("echo 1000 > /proc/1/oom_score_adj; head -c 60000000 /dev/zero > /dev/shm/a; sleep 9")
    assert result.exit_code == 137
    assert "out of memory" in result.stderr
    assert (await runtime.run("true")).exit_code == 137
    with pytest.raises(FileNotFoundError):
        await runtime.read("answer")


async def test_a_container_killed_from_outside_is_a_fault(pool):
    runtime = await pool.acquire(Sandbox())
    process = await runtime.background("sleep 100")
    await asyncio.to_thread(docker, "kill", str(runtime.label))
    with pytest.raises(SandboxError, match="from outside"):
        await process.wait()


async def test_a_killed_worker_leaves_nothing(pool):
    mine = await pool.acquire(Sandbox())
    owner = await asyncio.create_subprocess_exec(sys.executable, "-c", OWNER, base_image(), stdout=-1)
    try:
        running, created = (await owner.stdout.readline()).decode().split()
        assert not await is_gone(running)
        assert not await is_gone(created)
    finally:
        owner.kill()
        await owner.wait()
    await eventually(lambda: is_gone(running))  # with no reaper
    gc = await asyncio.create_subprocess_exec(sys.executable, "-m", "envserver", "gc", "--runtime", "docker")
    assert await gc.wait() == 0
    assert await is_gone(created)
    assert not Path(tempfile.gettempdir(), f"{created}.sock").exists()
    assert (await mine.run("true")).exit_code == 0
