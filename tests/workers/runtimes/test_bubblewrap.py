"""What is particular to the sandbox runtime."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from envserver.workers.cache import shared_root
from envserver.workers.errors import ConfigError, SandboxError
from envserver.workers.retries import RetryPolicy
from envserver.workers.runtimes.base import Sandbox
from envserver.workers.runtimes.bubblewrap import host, launch
from envserver.workers.runtimes.pool import RuntimePool
from tests.support.runtimes import RuntimeCase, open_pool, sleeper_and_supervisor

CASE = RuntimeCase("sandbox")


@pytest.fixture(params=["forked", "made anew"])
async def pool(request, monkeypatch):
    if request.param != "forked":
        monkeypatch.setattr(launch, "can_fork", lambda: False)
    async with open_pool(CASE) as pool:
        yield pool


@pytest.mark.parametrize(
    ("asked", "reason"),
    [(Sandbox(image="debian"), "image"), (Sandbox(workdir="/usr/src"), "read-only"), (Sandbox(memory=512), "1MiB")],
)
async def test_what_cannot_work_is_refused(pool, asked, reason):
    with pytest.raises(ConfigError, match=reason):
        pool.check(asked)


def test_a_missing_bwrap_is_refused_with_the_remedy(tmp_path):
    program = "from envserver.workers.runtimes.bubblewrap import host; print(host.problem())"
    said = subprocess.run([sys.executable, "-c", program], env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert "apt install bubblewrap" in said.stdout


@pytest.mark.parametrize("name", ["subprocess", "sandbox", "docker"])
@pytest.mark.parametrize("asked", [Sandbox(isolated=True), Sandbox(image="debian")])
def test_a_host_without_linux_is_sent_to_a_runtime_that_works_there(name, asked, monkeypatch):
    pool = RuntimePool(name, {}, RetryPolicy())
    monkeypatch.setattr(host, "problem", host.problem.__wrapped__)
    with pytest.raises(ConfigError, match=r"use --runtime modal or prime$"), monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        pool.check(asked)


def test_the_runtimes_can_be_imported_where_the_c_library_lacks_the_calls_of_linux():
    program = """import ctypes, sys, types
import envserver.workers.runtimes.base, envserver.workers.runtimes.docker.engine, envserver.workers.runtimes.pipes
sys.platform, ctypes.PyDLL = "darwin", lambda *_, **__: types.SimpleNamespace(fork=None)
for name in ("bubblewrap", "docker", "apptainer"):
    __import__(f"envserver.workers.runtimes.{name}.runtime")
"""
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_it_feels_like_an_ordinary_machine(pool):
    runtime = await pool.acquire(Sandbox(workdir="/app/my repo", cpus=0.5))
    script = """set -e
        pwd; whoami; nproc; test -O . -a -O ~; mkdir /tests; echo x > /dev/stderr; yes | head -1 | awk '{print $1}'
        python3 -c 'import multiprocessing as m; print(m.Pool(2).map(abs, [-1]), end=" ")'
        python3 -c 'import socket; print(socket.gethostbyname("localhost"))'
    """
    result = await runtime.run(script)
    assert (result.stdout.splitlines(), result.stderr) == (
        ["/app/my repo", "sandbox", "1", "y", "[1] 127.0.0.1"],
        "x\n",
    )


async def test_python_is_the_workers_own_without_its_packages(pool):
    runtime = await pool.acquire(Sandbox())
    result = await runtime.run(["python3", "-c", "import ssl, sys; print(sys.version); import envserver"])
    assert result.stdout == f"{sys.version}\n"
    assert "No module named 'envserver'" in result.stderr


async def test_commands_have_no_privileges_and_no_spare_descriptors(pool):
    runtime = await pool.acquire(Sandbox())
    status = (await runtime.run("cat /proc/self/status")).stdout
    assert "CapPrm:\t0000000000000000" in status
    assert "NoNewPrivs:\t1" in status
    assert (await runtime.run(["ls", "/proc/self/fd"])).stdout.split() == ["0", "1", "2", "3"]  # 3 is ls's own


async def test_commands_ignore_no_signal_and_yield_to_the_supervisor(pool):
    runtime = await pool.acquire(Sandbox())
    ignored = int((await runtime.run(["grep", "SigIgn", "/proc/self/status"])).stdout.split()[1], 16)
    assert not any(ignored >> number - 1 & 1 for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ))
    assert (await runtime.run("nice; umask; ulimit -Hc")).stdout.split() == [str(min(19, os.nice(0) + 5)), "0022", "0"]


async def test_a_program_is_looked_up_as_a_shell_would(pool):
    runtime = await pool.acquire(Sandbox())
    await runtime.run("mkdir -p a/tool b; echo '#!/bin/sh' | tee tool > b/tool; chmod +x b/tool")
    for path, exit_code in {"a:b": 0, "a": 127, "a:": 126}.items():
        assert (await runtime.run(["tool"], env={"PATH": path})).exit_code == exit_code, path


async def test_the_limits_cannot_be_lifted_from_inside(pool):
    runtime = await pool.acquire(Sandbox(cpus=1))
    for attempt in (
        "resource.setrlimit(resource.RLIMIT_NPROC, (9999, 9999))",
        "resource.prlimit(1, resource.RLIMIT_NOFILE, (1, 1))",
        "open('/proc/1/mem', 'rb')",
        "os.memfd_create('uncounted')",
        "assert ctypes.CDLL(None).unshare(0x10000000) == 0",
        "os.sched_setaffinity(0, range(64)); assert len(os.sched_getaffinity(0)) > 1",
    ):
        result = await runtime.run(["python3", "-c", f"import ctypes, os, resource; print('tried'); {attempt}"])
        assert (result.stdout, result.exit_code) == ("tried\n", 1), attempt


async def test_locking_every_folder_stops_neither_the_sandbox_nor_its_memory_limit(pool):
    runtime = await pool.acquire(Sandbox(memory="64MiB"))
    program = """import contextlib, os, time
assert os.uname().nodename == "sandbox" and os.getppid() == 1
for folder in ("/dev/shm", "/"):
    with contextlib.suppress(PermissionError):
        os.chmod(folder, 0)
held = b"x" * (200 << 20)
time.sleep(60)
"""
    assert (await runtime.run(["python3", "-c", program])).exit_code == 137
    with pytest.raises(FileNotFoundError):
        await runtime.read("answer")


async def test_empty_files_count_as_memory(pool):
    runtime = await pool.acquire(Sandbox(memory="16MiB"))
    assert (
        await runtime.run("for ((name = 0; name < 20000; name++)); do : > $name; done; exec sleep 60")
    ).exit_code == 137


async def test_the_programs_that_grade_cannot_be_replaced(pool):
    runtime = await pool.acquire(Sandbox())
    for program in (await runtime.run("command -v python3 head; echo /bin/sh /etc/passwd")).stdout.split():
        for path in (Path(program), *Path(program).parents[:-1]):
            assert (await runtime.run(["mv", str(path), f"{path}.old"])).exit_code != 0, path


async def test_a_time_out_kills_a_child_that_hides(pool):
    runtime = await pool.acquire(Sandbox())
    script, timeout = "(env -i setsid sleep 300 & echo $!); sleep 300", 0.3
    while not (pid := (await runtime.run(script, timeout=timeout)).stdout.strip()):
        timeout *= 2
    assert (await runtime.run(f"timeout 60 tail -s 0.05 --pid {pid} -f /dev/null")).exit_code == 0


@pytest.mark.parametrize("parent", [None, "/dev/shm"])
async def test_installed_programs_and_named_folders_are_mounted_read_only(monkeypatch, parent):
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory(dir=parent) as named:
        monkeypatch.setenv("XDG_CACHE_HOME", cache)
        Path(named).chmod(0o777)
        async with open_pool(CASE, read_only=[named]) as pool:
            runtime = await pool.acquire(Sandbox())
            (installed := shared_root() / "agent").mkdir(mode=0o700)
            for folder in (installed, Path(named)):
                assert await runtime.share(folder) == str(folder)
                (folder / "late").write_text("seen")
                assert await runtime.read(f"{folder}/late") == b"seen"
                assert "Read-only" in (await runtime.run(["touch", f"{folder}/new"])).stderr


async def test_an_open_network_is_the_hosts(pool):
    runtime = await pool.acquire(Sandbox(network="open"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert (await runtime.run(f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}")).exit_code == 0


async def test_a_sandbox_killed_from_outside_is_a_fault(pool):
    runtime = await pool.acquire(Sandbox())
    process, supervisor = await sleeper_and_supervisor(runtime)
    supervisor.kill()
    with pytest.raises(SandboxError):
        await process.wait()
    with pytest.raises(SandboxError):
        await runtime.read("answer")


if os.geteuid() == 0:  # anyone else has just run the other half

    async def test_the_confinement_holds_for_an_ordinary_user():
        if problem := host.problem():
            pytest.skip(problem)
        here = Path(__file__).parent
        with tempfile.TemporaryDirectory() as home:
            Path(home).chmod(0o777)
            # A view of this machine in which the interpreter and the checkout are not behind root's private home.
            view = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", str(Path.home())]
            for needed in (sys.base_prefix, sys.prefix, str(here.parents[2])):
                view += ["--dir", needed, "--ro-bind", needed, needed]
            user = ["setpriv", "--reuid=65533", "--regid=65533", "--clear-groups"]
            files = [str(here / f"test_{name}.py") for name in ("confinement", "bubblewrap", "bubblewrap_forks")]
            chosen = "(sandbox] or sandbox- or bubblewrap) and not without_linux"
            tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, *files]
            env = {"PATH": "/usr/bin:/bin", "HOME": home, "TMPDIR": home}
            run = subprocess.run([*view, *user, *tests], env=env, cwd=home, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        assert "skipped" not in run.stdout
