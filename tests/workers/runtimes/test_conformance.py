"""What every runtime must do."""

import asyncio
import socket

import aiohttp
import pytest
from aiohttp import web

from envserver.workers.errors import SandboxError
from envserver.workers.runtimes.base import Sandbox, WriteError
from tests.support.runtimes import eventually, every_runtime, open_pool

pytestmark = every_runtime

# Three sleepers that record their numbers: a child, one in a session of its own, and one whose parent has gone too.
TREE = """
sleep 300 & echo $! >> pids
setsid sleep 300 & echo $! >> pids
(setsid sleep 300 & echo $! >> pids)
echo ready; touch ready; sleep 300
"""
SURVIVORS = "for pid in $(cat pids); do grep -sh '^State:.[^ZX]' /proc/$pid/status; done; true"


@pytest.fixture
async def pool(case):
    async with open_pool(case, output_limit=10_000) as pool:
        yield pool


@pytest.fixture
async def runtime(pool):
    return await pool.acquire(Sandbox())


async def succeeds(runtime, script):
    return (await runtime.run(script)).exit_code == 0


async def tree_is_gone(runtime):
    assert len((await runtime.read("pids")).split()) == 3
    return not (await runtime.run(SURVIVORS)).stdout


async def test_a_script_gives_its_streams_and_exit_code(runtime):
    result = await runtime.run("echo out; echo err >&2; [[ a == a ]] && exit 3")
    assert (result.exit_code, result.stdout, result.stderr) == (3, "out\n", "err\n")
    assert not result.timed_out
    assert not result.truncated


async def test_arguments_stay_text(runtime):
    words = ["$(id)", "a b", "'\"", "*", "", "é😀", "-n"]
    assert (await runtime.run(["printf", "%s|", *words])).stdout == "|".join(words) + "|"


async def test_stdin_env_and_cwd(runtime):
    await runtime.run("mkdir 'a b'")
    result = await runtime.run('wc -c; echo "$X"; pwd', stdin=b"\xff" * 300_000, env={"X": "$y z"}, cwd="a b")
    assert result.stdout.splitlines() == ["300000", "$y z", f"{runtime.workdir}/a b"]
    assert (await runtime.run('cat; echo "[$X]"', timeout=60)).stdout == "[]\n"
    assert (await runtime.run("true", stdin=b"unread" * 100_000)).exit_code == 0


async def test_a_long_script_runs_and_keeps_its_stdin(runtime):
    result = await runtime.run(f"x={'é' * 200_000}\nprintf %s $x | wc -c; cat; exit 4", stdin=b"in")
    assert (result.exit_code, result.stdout) == (4, "400000\nin")


async def test_a_command_that_cannot_run_is_a_result(runtime):
    assert (await runtime.run(["no-such-program"])).exit_code == 127
    assert (await runtime.run("kill -9 $$")).exit_code == 137
    assert (await runtime.run("echo a\0b")).exit_code != 0
    assert (await runtime.run("--version")).exit_code == 127
    assert (await runtime.run(["echo", "x" * 300_000])).exit_code != 0
    assert (await runtime.run("true", cwd="missing")).exit_code != 0
    assert (await runtime.run("printf '\\377'; echo '\ud800'")).stdout == "\ufffd?\n"


async def test_removing_the_workdir_is_no_fault(runtime):
    await runtime.write("answer", "1")
    await runtime.run(["rm", "-rf", runtime.workdir])
    assert not await succeeds(runtime, "cat answer")
    with pytest.raises(FileNotFoundError):
        await runtime.read("answer")


async def test_output_keeps_its_head_and_tail(runtime):
    result = await runtime.run("echo first; seq 200000; echo last")
    assert result.truncated
    assert result.stdout.startswith("first\n1\n")
    assert result.stdout.endswith("200000\nlast\n")
    assert len(result.stdout) < 10_100


async def test_a_time_out_keeps_the_output_and_kills_the_tree(runtime):
    timeout = 0.5
    while (result := await runtime.run(f"rm -f pids\n{TREE}", timeout=timeout)).stdout != "ready\n":
        timeout *= 2  # a busy machine had not got that far
    assert (result.timed_out, result.exit_code) == (True, 137)
    await eventually(lambda: tree_is_gone(runtime))


async def test_cancellation_kills_the_tree_and_nothing_else(runtime):
    bystander = (await runtime.run("sleep 300 & echo $!")).stdout.strip()
    running = asyncio.create_task(runtime.run(TREE))
    await eventually(lambda: succeeds(runtime, "test -e ready"))
    assert not await tree_is_gone(runtime)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    await eventually(lambda: tree_is_gone(runtime))
    assert await succeeds(runtime, f"grep '^State:.[^ZX]' /proc/{bystander}/status")


async def test_a_child_left_behind_neither_holds_up_its_command_nor_dies(runtime):
    script = "(for i in $(seq 1200); do test -e go && break; sleep 0.05; done; echo late; touch alive) & echo early"
    assert (await runtime.run(script)).stdout == "early\n"
    await runtime.write("go", "")
    await eventually(lambda: succeeds(runtime, "test -e alive"))


async def test_a_background_process(runtime):
    process = await runtime.background(TREE)

    async def ready():
        return process.tail() == "ready"

    await eventually(ready)
    await process.kill()
    assert await process.wait() == 137
    await process.kill()
    await eventually(lambda: tree_is_gone(runtime))
    process = await runtime.background("seq 1000; echo broke >&2; exit 5")
    assert await process.wait() == 5
    assert process.tail(14) == "999\n1000\nbroke"


async def test_commands_run_side_by_side(runtime):
    results = await asyncio.gather(*(runtime.run(f"echo {n}") for n in range(10)))
    assert [result.stdout for result in results] == [f"{n}\n" for n in range(10)]


async def test_files_round_trip(runtime):
    data = bytes(range(256)) * 2000
    await runtime.write("-new folder/$(x)'.bin", data)
    assert await runtime.read(f"{runtime.workdir}/-new folder/$(x)'.bin") == data
    assert await runtime.read("-new folder/$(x)'.bin", limit=5) == data[:5]
    await runtime.write("text", "é")
    assert (await runtime.run("cat text")).stdout == "é"


async def test_only_regular_files_are_read_or_written(runtime):
    await runtime.run("mkdir folder; mkfifo fifo; ln -s /dev/zero endless; ln -s loop loop")
    for path in ("missing", "folder", "fifo", "endless", "loop", "a\0b"):
        with pytest.raises(FileNotFoundError):
            await runtime.read(path)
    with pytest.raises(WriteError):
        await runtime.write("folder", "x")
    await runtime.write("fifo", "x")
    assert await runtime.read("fifo") == b"x"


async def test_upload_leaves_out_git_and_venv(runtime, tmp_path):
    for name in ("src/a.py", ".git/HEAD", ".venv/x", "src/.git/HEAD", ".gitignore", "run.sh"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("#!/bin/sh\necho ran")
    (tmp_path / "run.sh").chmod(0o755)
    await runtime.upload(tmp_path, "project")
    listing = await runtime.run("find . -type f", cwd="project")
    assert sorted(listing.stdout.split()) == ["./.gitignore", "./run.sh", "./src/a.py"]
    await runtime.upload(tmp_path / "run.sh", "bin/tool")
    assert (await runtime.run("project/run.sh; bin/tool")).stdout == "ran\nran\n"


async def test_a_shared_folder_is_usable_inside(runtime, tmp_path):
    (tmp_path / "agent").write_text("#!/bin/sh\necho shared")
    (tmp_path / "agent").chmod(0o755)
    assert (await runtime.run([f"{await runtime.share(tmp_path)}/agent"])).stdout == "shared\n"


async def test_the_workers_secrets_are_not_passed_on(pool, monkeypatch):
    monkeypatch.setenv("SOME_PROVIDER_CREDENTIAL", "hunter2")
    result = await (await pool.acquire(Sandbox())).run("env")
    assert "PATH=" in result.stdout
    assert "hunter2" not in result.stdout


async def test_each_sandbox_starts_empty_and_ends_for_good(pool, runtime):
    await runtime.write("mine", "x")
    process = await runtime.background("sleep 300")
    assert (await (await pool.acquire(Sandbox())).run("ls -A")).stdout == ""
    await pool.release(runtime)
    await runtime.stop()
    assert await process.wait() != 0
    assert str(runtime.label) not in (await runtime.existing(pool.config)).values()
    with pytest.raises(SandboxError):
        await runtime.run("true")


async def test_a_program_inside_reaches_the_worker(runtime):
    async def echo(request):
        return web.Response(body=await request.read())

    app = web.Application()
    app.router.add_post("/echo", echo)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        url = await runtime.reach(runner.addresses[0][1])
        assert await runtime.reach(runner.addresses[0][1]) == url
        program = "import sys, urllib.request as r; print(len(r.urlopen(sys.argv[1], b'x' * 900_000).read()))"
        result = await runtime.run(["python3", "-c", program, f"{url}/echo"])
        assert result.stdout == "900000\n", result.stderr
    finally:
        await runner.cleanup()


async def test_the_worker_reaches_a_port_inside(runtime):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    await runtime.write("page", "served")
    await runtime.background(["python3", "-m", "http.server", "--bind", "127.0.0.1", str(port)])
    url = await runtime.expose(port)

    async def fetch():
        try:
            async with aiohttp.request("GET", f"{url}/page") as response:
                return response.ok and await response.text()
        except aiohttp.ClientError:
            return None

    assert await eventually(fetch) == "served"


async def test_kill_all_ends_running_and_detached_commands_and_keeps_the_sandbox(runtime):
    detached = (await runtime.run("echo kept >file; setsid sleep 300 >/dev/null 2>&1 & echo $!")).stdout.strip()
    running = await runtime.background("sleep 300")
    is_alive = ["grep", "-q", "^State:.[^Z]", f"/proc/{detached}/status"]
    assert (await runtime.run(is_alive)).exit_code == 0
    assert await runtime.kill_all()
    assert await running.wait() == 137
    assert (await runtime.run(is_alive)).exit_code != 0
    assert await runtime.read("file") == b"kept\n"
