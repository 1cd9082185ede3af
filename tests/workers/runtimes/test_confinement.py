"""Runaway and prying programs in the isolating runtimes.

Each program stops by its own count, at a size that any machine can bear, even if the limit under test fails.
"""

import asyncio
import secrets
import socket
from pathlib import Path

import pytest

from envserver.workers.errors import SandboxError
from envserver.workers.runtimes.base import Sandbox, WriteError
from tests.support.runtimes import confining_runtimes, eventually, open_pool

pytestmark = confining_runtimes

FORK = """
import os, time
made = 0
for _ in range(150):
    try:
        if os.fork() == 0:
            os.execvp("sleep", ["sleep", "100"])
        made += 1
    except OSError:
        pass
print(made, flush=True)
time.sleep(100)
"""
# 400 MiB, split between argv[1] processes. Prints how many of them were killed.
EAT = """
import os, sys, time
shares = int(sys.argv[1])
for _ in range(shares):
    if os.fork() == 0:
        held = [bytearray(b"x") * (1 << 20) for _ in range(400 // shares)]
        time.sleep(float(sys.argv[2]))
        os._exit(0)
print("first ended with", os.wait()[1])
"""
CONNECT = "import socket, sys; socket.create_connection(('127.0.0.1', int(sys.argv[1])), 30)"


@pytest.fixture
async def pool(case):
    async with open_pool(case) as pool:
        yield pool


async def works(runtime):
    return (await runtime.run("echo fine | cat")).stdout == "fine\n"


async def test_forking_stops_at_the_limit_and_spares_a_neighbour(pool):
    runtime, neighbour = [await pool.acquire(Sandbox(processes=30)) for _ in range(2)]
    forker = await runtime.background(["python3", "-c", FORK])

    async def made():
        return forker.tail()

    assert 10 < int(await eventually(made)) < 30
    assert await works(neighbour)
    await forker.kill()
    await eventually(lambda: works(runtime))


@pytest.mark.parametrize("processes", [1, 8])
async def test_filling_memory_is_killed_and_is_a_result(pool, processes):
    runtime = await pool.acquire(Sandbox(memory="128MiB"))
    await runtime.write("answer", "kept")
    result = await runtime.run(["python3", "-c", EAT, str(processes), "60"])
    assert result.stdout == "first ended with 9\n" or result.exit_code == 137
    assert await runtime.read("answer") == b"kept"


async def test_memory_within_the_limit_is_left_alone(pool):
    runtime = await pool.acquire(Sandbox(memory="128MiB"))
    shared_after_fork = "import os, time; held = b'x' * (60 << 20); os.fork(); os.fork(); time.sleep(0.6); print(1)"
    assert (await runtime.run(f'python3 -uc "{shared_after_fork}" | tr -d "\\n"')).stdout == "1111"


async def test_filling_the_disk_stops_at_the_limit(pool):
    if pool.name == "apptainer":
        with pytest.raises(SandboxError, match="cannot limit a disk"):
            await pool.acquire(Sandbox(disk="16MiB"))
        return
    runtime = await pool.acquire(Sandbox(disk="16MiB"))
    for path in ("fill", "/tmp/fill", "$HOME/fill", "/fill", "/var/fill", "/dev/shm/fill", "/dev/fill", "/etc/fill"):
        assert (await runtime.run(f"head -c 100000000 /dev/zero > {path}")).exit_code != 0, path
    assert 8 << 20 < len(await runtime.read("fill", limit=100_000_000)) <= 16 << 20
    with pytest.raises(WriteError):
        await runtime.write("more", b"x" * 100_000)
    assert await works(runtime)


async def test_endless_printing_is_capped_and_timed_out(pool):
    runtime = await pool.acquire(Sandbox())
    timeout = 0.5
    while not (result := await runtime.run("timeout 60 yes & timeout 60 yes >&2", timeout=timeout)).truncated:
        timeout *= 2
    assert result.timed_out
    assert max(len(result.stdout), len(result.stderr)) < pool.config.output_limit + 100


async def test_no_key_answer_or_neighbour_can_be_found(pool, tmp_path, monkeypatch):
    secret = secrets.token_hex(8)
    monkeypatch.setenv("OPENAI_API_KEY", secret)
    (tmp_path / "answers.jsonl").write_text(secret)
    runtime, neighbour = [await pool.acquire(Sandbox()) for _ in range(2)]
    await neighbour.run(f"echo {secret} | tee mine /tmp/mine ~/mine /dev/shm/mine")
    await neighbour.background(["sh", "-c", "sleep 100; true", secret], env={"ITS_KEY": secret})
    search = "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; grep -rs '' /tmp /home /var/home /dev/shm ~ ."
    assert secret in (await neighbour.run(search)).stdout
    assert secret not in (await runtime.run(search)).stdout
    for path in (tmp_path / "answers.jsonl", Path(__file__), Path(pytest.__file__)):
        assert (await runtime.run(["test", "-e", str(path)])).exit_code == 1


async def test_links_do_not_lead_to_the_host(pool, tmp_path):
    (tmp_path / "answers").write_text("42")
    runtime = await pool.acquire(Sandbox())
    await runtime.run(f"ln -s {tmp_path}/answers file; ln -s {tmp_path} folder")
    for path in ("file", "folder/answers"):
        with pytest.raises(FileNotFoundError):
            await runtime.read(path)
    await asyncio.gather(runtime.write("file", "0"), runtime.write("folder/new", "0"), return_exceptions=True)
    assert list(tmp_path.iterdir()) == [tmp_path / "answers"]
    assert (tmp_path / "answers").read_text() == "42"


async def test_only_the_reached_port_can_be_reached(pool):
    with socket.create_server(("127.0.0.1", 0)) as proxy, socket.create_server(("127.0.0.1", 0)) as other:
        runtime = await pool.acquire(Sandbox(network="proxy"))
        url = await runtime.reach(proxy.getsockname()[1])
        assert (await runtime.run(["python3", "-c", CONNECT, url.rpartition(":")[2]])).exit_code == 0
        assert "Refused" in (await runtime.run(["python3", "-c", CONNECT, str(other.getsockname()[1])])).stderr
        assert (await runtime.run("tail -n +2 /proc/net/route")).stdout == ""
        with pytest.raises(SandboxError, match="none"):
            await (await pool.acquire(Sandbox(network="none"))).reach(proxy.getsockname()[1])


async def test_wrecking_the_sandbox_is_never_a_fault(pool):
    runtime = await pool.acquire(Sandbox())
    # The guard keeps the rest from running anywhere but in a sandbox with a process table of its own.
    guard = f'test "$(readlink /proc/self/ns/pid)" != "{Path("/proc/self/ns/pid").readlink()}" || exit 99'
    wreck = f"kill -INT 1; kill -STOP 1; kill -KILL 1; kill -KILL -1; chmod 0 {runtime.workdir}"
    assert (await runtime.run(f"{guard}\n{wreck}")).exit_code != 99
    assert (await runtime.run("cat answer")).exit_code != 0
    with pytest.raises(FileNotFoundError):
        await runtime.read("answer")
