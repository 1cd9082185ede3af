"""The conformance suite: what every runtime must do. The sandbox's image needs bash, python3 and the usual tools."""

import asyncio
import contextlib
import os
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
from aiohttp import web

from envserver.workers.errors import SandboxError
from envserver.workers.runtimes.base import Runtime, Sandbox, WriteError
from envserver.workers.runtimes.pool import RuntimePool

T = TypeVar("T")
Rule = Callable[[Runtime, RuntimePool], Awaitable[None]]

RULES: dict[str, Rule] = {}
OUTPUT_LIMIT = 10_000
"""The `output_limit` of the pool that the rules are given."""

_WAIT = 60.0
# Three sleepers that record their numbers: a child, one in a session of its own, and one whose parent has gone too.
_TREE = """
sleep 300 & echo $! >> pids
setsid sleep 300 & echo $! >> pids
(setsid sleep 300 & echo $! >> pids)
echo ready; touch ready; sleep 300
"""
_SURVIVORS = "for pid in $(cat pids); do grep -sh '^State:.[^ZX]' /proc/$pid/status; done; true"


class Breach(Exception):
    """Raised when a runtime breaks a rule. The traceback leads to the step that showed it."""


async def try_rule(name: str, pool: RuntimePool) -> None:
    """Try one rule in a new sandbox."""
    async with _sandbox(pool) as runtime:
        await RULES[name](runtime, pool)


def _rule(function: Rule) -> Rule:
    RULES[function.__name__.replace("_", " ")] = function
    return function


@_rule
async def a_script_gives_its_streams_and_exit_code(runtime: Runtime, pool: RuntimePool) -> None:
    result = await runtime.run("echo out; echo err >&2; [[ a == a ]] && exit 3")
    _same((result.exit_code, result.stdout, result.stderr), (3, "out\n", "err\n"))
    _same((result.timed_out, result.truncated), (False, False))


@_rule
async def arguments_stay_text(runtime: Runtime, pool: RuntimePool) -> None:
    words = ["$(id)", "a b", "'\"", "*", "", "é😀", "-n"]
    _same((await runtime.run(["printf", "%s|", *words])).stdout, "|".join(words) + "|")


@_rule
async def a_command_gets_its_stdin_env_and_cwd(runtime: Runtime, pool: RuntimePool) -> None:
    await runtime.run("mkdir 'a b'")
    result = await runtime.run('wc -c; echo "$X"; pwd', stdin=b"\xff" * 300_000, env={"X": "$y z"}, cwd="a b")
    _same(result.stdout.splitlines(), ["300000", "$y z", f"{runtime.workdir}/a b"])
    _same((await runtime.run('cat; echo "[$X]"', timeout=_WAIT)).stdout, "[]\n")
    _same((await runtime.run("true", stdin=b"unread" * 100_000)).exit_code, 0)


@_rule
async def a_long_script_runs_and_keeps_its_stdin(runtime: Runtime, pool: RuntimePool) -> None:
    result = await runtime.run(f"x={'é' * 200_000}\nprintf %s $x | wc -c; cat; exit 4", stdin=b"in")
    _same((result.exit_code, result.stdout), (4, "400000\nin"))


@_rule
async def a_command_that_cannot_run_is_a_result(runtime: Runtime, pool: RuntimePool) -> None:
    _same((await runtime.run(["no-such-program"])).exit_code, 127)
    _same((await runtime.run("kill -9 $$")).exit_code, 137)
    _same(await _succeeds(runtime, "echo a\0b"), False)
    _same((await runtime.run("--version")).exit_code, 127)
    _same(await _succeeds(runtime, ["echo", "x" * 300_000]), False)
    _same(await _succeeds(runtime, "true", cwd="missing"), False)
    _same((await runtime.run("printf '\\377'; echo '\ud800'")).stdout, "\ufffd?\n")


@_rule
async def removing_the_workdir_is_no_fault(runtime: Runtime, pool: RuntimePool) -> None:
    await runtime.write("answer", "1")
    await runtime.run(["rm", "-rf", runtime.workdir])
    _same(await _succeeds(runtime, "cat answer"), False)
    with _raises(FileNotFoundError):
        await runtime.read("answer")


@_rule
async def output_keeps_its_head_and_tail(runtime: Runtime, pool: RuntimePool) -> None:
    result = await runtime.run("echo first; seq 200000; echo last")
    _same((result.truncated, result.stdout[:8], result.stdout[-12:]), (True, "first\n1\n", "200000\nlast\n"))
    _same(len(result.stdout) < OUTPUT_LIMIT + 100, True)


@_rule
async def a_timeout_keeps_the_output_and_kills_the_tree(runtime: Runtime, pool: RuntimePool) -> None:
    timeout = 0.5
    while (result := await runtime.run(f"rm -f pids\n{_TREE}", timeout=timeout)).stdout != "ready\n":
        if (timeout := 2 * timeout) > _WAIT:  # a busy machine may not have got that far
            break
    _same((result.stdout, result.timed_out, result.exit_code), ("ready\n", True, 137))
    await _eventually(lambda: _tree_is_gone(runtime))


@_rule
async def cancellation_kills_the_tree_and_nothing_else(runtime: Runtime, pool: RuntimePool) -> None:
    bystander = (await runtime.run("sleep 300 & echo $!")).stdout.strip()
    running = asyncio.create_task(runtime.run(_TREE))
    await _eventually(lambda: _succeeds(runtime, "test -e ready"))
    _same(await _tree_is_gone(runtime), False)
    running.cancel()
    await asyncio.wait([running])
    _same(running.cancelled(), True)
    await _eventually(lambda: _tree_is_gone(runtime))
    _same(await _is_alive(runtime, bystander), True)


@_rule
async def a_child_left_behind_neither_holds_up_its_command_nor_dies(runtime: Runtime, pool: RuntimePool) -> None:
    script = "(for i in $(seq 1200); do test -e go && break; sleep 0.05; done; echo late; touch alive) & echo early"
    _same((await runtime.run(script)).stdout, "early\n")
    await runtime.write("go", "")
    await _eventually(lambda: _succeeds(runtime, "test -e alive"))


@_rule
async def a_background_process_can_be_read_and_killed(runtime: Runtime, pool: RuntimePool) -> None:
    process = await runtime.background(_TREE)

    async def is_ready() -> bool:
        return process.tail() == "ready"

    await _eventually(is_ready)
    await process.kill()
    _same(await process.wait(), 137)
    await process.kill()
    await _eventually(lambda: _tree_is_gone(runtime))
    process = await runtime.background("seq 1000; echo broke >&2; exit 5")
    _same((await process.wait(), process.tail(14)), (5, "999\n1000\nbroke"))


@_rule
async def commands_run_side_by_side(runtime: Runtime, pool: RuntimePool) -> None:
    results = await asyncio.gather(*(runtime.run(f"echo {n}") for n in range(10)))
    _same([result.stdout for result in results], [f"{n}\n" for n in range(10)])


@_rule
async def files_come_back_as_written(runtime: Runtime, pool: RuntimePool) -> None:
    data = bytes(range(256)) * 2000
    await runtime.write("-new folder/$(x)'.bin", data)
    _same(await runtime.read(f"{runtime.workdir}/-new folder/$(x)'.bin"), data)
    _same(await runtime.read("-new folder/$(x)'.bin", limit=5), data[:5])
    await runtime.write("text", "é")
    _same((await runtime.run("cat text")).stdout, "é")


@_rule
async def only_regular_files_are_read_or_written(runtime: Runtime, pool: RuntimePool) -> None:
    await runtime.run("mkdir folder; mkfifo fifo; ln -s /dev/zero endless; ln -s loop loop")
    for path in ("missing", "folder", "fifo", "endless", "loop", "a\0b"):
        with _raises(FileNotFoundError):
            await runtime.read(path)
    with _raises(WriteError):
        await runtime.write("folder", "x")
    await runtime.write("fifo", "x")
    _same(await runtime.read("fifo"), b"x")


@_rule
async def upload_leaves_out_git_and_venv(runtime: Runtime, pool: RuntimePool) -> None:
    with _programs("src/a.py", ".git/HEAD", ".venv/x", "src/.git/HEAD", ".gitignore", "run.sh") as folder:
        await runtime.upload(folder, "uploaded")
        await runtime.upload(folder / "run.sh", "bin/tool")
    listing = await runtime.run("find . -type f", cwd="uploaded")
    _same(sorted(listing.stdout.split()), ["./.gitignore", "./run.sh", "./src/a.py"])
    _same((await runtime.run("uploaded/run.sh; bin/tool")).stdout, "ran\nran\n")


@_rule
async def a_shared_folder_is_usable_inside(runtime: Runtime, pool: RuntimePool) -> None:
    with _programs("agent") as folder:
        _same((await runtime.run([f"{await runtime.share(folder)}/agent"])).stdout, "ran\n")


@_rule
async def secrets_of_the_worker_are_not_passed_on(runtime: Runtime, pool: RuntimePool) -> None:
    os.environ["SOME_PROVIDER_CREDENTIAL"] = "hunter2"
    try:
        async with _sandbox(pool) as later:
            variables = (await later.run("env")).stdout
    finally:
        del os.environ["SOME_PROVIDER_CREDENTIAL"]
    _same(("PATH=" in variables, "hunter2" in variables), (True, False))


@_rule
async def each_sandbox_starts_anew_and_ends_for_good(runtime: Runtime, pool: RuntimePool) -> None:
    before = (await runtime.run("ls -A")).stdout
    await runtime.write("mine", "x")
    process = await runtime.background("sleep 300")
    async with _sandbox(pool) as other:
        _same((await other.run("ls -A")).stdout, before)
    await pool.release(runtime)
    await runtime.stop()
    _same(await process.wait() == 0, False)
    _same(str(runtime.label) in (await runtime.existing(pool.config)).values(), False)
    with _raises(SandboxError):
        await runtime.run("true")


@_rule
async def a_program_inside_reaches_the_worker(runtime: Runtime, pool: RuntimePool) -> None:
    async def echo(request: web.Request) -> web.Response:
        return web.Response(body=await request.read())

    app = web.Application()
    app.router.add_post("/echo", echo)
    await (runner := web.AppRunner(app)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = await runtime.reach(runner.addresses[0][1])
        _same(await runtime.reach(runner.addresses[0][1]), url)
        program = "import sys, urllib.request as r; print(len(r.urlopen(sys.argv[1], b'x' * 900_000).read()))"
        result = await runtime.run(["python3", "-c", program, f"{url}/echo"])
        _same(result.stdout or result.stderr, "900000\n")
    finally:
        await runner.cleanup()


@_rule
async def the_worker_reaches_a_port_inside(runtime: Runtime, pool: RuntimePool) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    await runtime.write("page", "served")
    await runtime.background(["python3", "-m", "http.server", "--bind", "127.0.0.1", str(port)])
    url = await runtime.expose(port)

    async def fetch() -> str:
        with contextlib.suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", f"{url}/page") as response:
                return await response.text() if response.ok else ""
        return ""

    _same(await _eventually(fetch), "served")


@_rule
async def kill_all_ends_detached_commands_and_keeps_the_sandbox(runtime: Runtime, pool: RuntimePool) -> None:
    detached = (await runtime.run("echo kept >file; setsid sleep 300 >/dev/null 2>&1 & echo $!")).stdout.strip()
    running = await runtime.background("sleep 300")
    _same(await _is_alive(runtime, detached), True)
    _same(await runtime.kill_all(), True)
    _same(await running.wait(), 137)
    _same(await _is_alive(runtime, detached), False)
    _same(await runtime.read("file"), b"kept\n")


def _same(found: object, wanted: object) -> None:
    if found != wanted:
        raise Breach(f"got {repr(found)[:200]}, and wanted {repr(wanted)[:200]}")


@contextlib.contextmanager
def _raises(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise Breach(f"{kind.__name__} was not raised")


async def _eventually(condition: Callable[[], Awaitable[T]]) -> T:
    deadline = asyncio.get_running_loop().time() + _WAIT
    while not (value := await condition()):
        if asyncio.get_running_loop().time() > deadline:
            raise Breach(f"it did not happen in {_WAIT:g} s")
        await asyncio.sleep(0.05)
    return value


@contextlib.asynccontextmanager
async def _sandbox(pool: RuntimePool) -> AsyncIterator[Runtime]:
    runtime = await pool.acquire(Sandbox())
    try:
        yield runtime
    finally:
        await pool.release(runtime)


@contextlib.contextmanager
def _programs(*names: str) -> Iterator[Path]:
    """Make a temporary folder of scripts that print "ran"."""
    with tempfile.TemporaryDirectory() as folder:
        for path in (Path(folder, name) for name in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("#!/bin/sh\necho ran")
            path.chmod(0o755)
        yield Path(folder)


async def _succeeds(runtime: Runtime, command: str | list[str], **options: Any) -> bool:
    return (await runtime.run(command, **options)).exit_code == 0


async def _is_alive(runtime: Runtime, pid: str) -> bool:
    return await _succeeds(runtime, ["grep", "-q", "^State:.[^ZX]", f"/proc/{pid}/status"])


async def _tree_is_gone(runtime: Runtime) -> bool:
    _same(len((await runtime.read("pids")).split()), 3)
    return not (await runtime.run(_SURVIVORS)).stdout
