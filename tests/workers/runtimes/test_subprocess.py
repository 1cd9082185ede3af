"""What is particular to the subprocess runtime."""

import asyncio
import os
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from envserver.workers.errors import ConfigError, HostError
from envserver.workers.runtimes.base import Sandbox, WriteError
from envserver.workers.runtimes.process_tree import MARK, ProcessTable
from envserver.workers.runtimes.subprocess import cleanup
from tests.support.runtimes import RuntimeCase, eventually, open_pool


@pytest.fixture
async def pool():
    async with open_pool(RuntimeCase("subprocess"), pass_env=["WANTED"]) as pool:
        yield pool


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        (Sandbox(image="debian"), "image 'debian'"),
        (Sandbox(isolated=True), "model-written code"),
        (Sandbox(memory="1GiB", processes=5), "memory, processes"),
        (Sandbox(network="proxy"), "network"),
        (Sandbox(workdir="/app"), "workdir"),
    ],
)
async def test_what_it_cannot_give_is_refused(pool, asked, reason):
    with pytest.raises(ConfigError, match=reason):
        pool.check(asked)


async def test_only_named_variables_are_passed_on(pool, monkeypatch):
    monkeypatch.setenv("WANTED", "a")
    monkeypatch.setenv("UNWANTED", "b")
    assert (await (await pool.acquire(Sandbox())).run("echo $WANTED$UNWANTED")).stdout == "a\n"


async def test_files_outside_its_folder_are_neither_read_nor_written(pool, tmp_path):
    (tmp_path / "answers").write_text("42")
    runtime = await pool.acquire(Sandbox())
    await runtime.run(f"ln -s {tmp_path}/answers file; ln -s {tmp_path} folder")
    for path in ("file", "folder/answers", f"{tmp_path}/answers", f"{'../' * 20}{tmp_path}/answers"):
        with pytest.raises(FileNotFoundError):
            await runtime.read(path)
        with pytest.raises(WriteError):
            await runtime.write(path, "0")
    with pytest.raises(WriteError):
        await runtime.upload(Path(__file__), "folder/answers")
    assert (tmp_path / "answers").read_text() == "42"


async def test_folders_are_made_at_their_first_use(pool, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    runtime = await pool.acquire(Sandbox())
    assert not list(tmp_path.iterdir())
    assert (await runtime.run('test -d "$HOME" -a -d "$TMPDIR"')).exit_code == 0
    assert len(list(tmp_path.iterdir())) == 1


async def test_several_threads_may_use_the_folders_first(pool, monkeypatch):
    monkeypatch.setattr(cleanup, "bystanders", lambda: time.sleep(0.1) or frozenset())
    runtime = await pool.acquire(Sandbox())
    assert all(await asyncio.gather(*(asyncio.to_thread(lambda: Path(runtime.workdir).is_dir()) for _ in range(3))))


async def test_folders_that_cannot_be_made_are_the_fault_of_the_host(pool, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    runtime = await pool.acquire(Sandbox())
    with pytest.raises(HostError, match="temporary folder"):
        await runtime.run("true")
    with pytest.raises(HostError, match="temporary folder"):  # even if the harness carried on
        await runtime.rule_out_host(0)


@pytest.mark.skipif(not psutil.LINUX, reason="elsewhere every process is searched")
async def test_a_stray_with_the_number_of_an_earlier_process_is_found(pool, monkeypatch):
    runtime = await pool.acquire(Sandbox())
    stray = psutil.Process(int((await runtime.run("setsid sleep 300 & echo $!")).stdout))
    monkeypatch.setattr(runtime, "_bystanders", runtime._bystanders | {(stray.pid, -1)})
    await pool.release(runtime)

    async def is_gone():
        return stray not in [p for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"]

    await eventually(is_gone)


async def test_stopping_leaves_no_process_and_no_folder(pool, tmp_path):
    (tmp_path / "kept").touch()
    runtime = await pool.acquire(Sandbox())
    script = f"""
        sleep 300 & echo $!; (setsid sleep 300 & echo $!); env -i sleep 300 & echo $!
        mkdir -p locked/in "$(printf 'd/%.0s' $(seq 1500))"; chmod 0 locked; ln -s {tmp_path} link
    """
    sleepers = [psutil.Process(int(pid)) for pid in (await runtime.run(script)).stdout.split()]
    assert len(sleepers) == 3
    await pool.release(runtime)
    assert not Path(runtime.workdir).parent.exists()
    assert (tmp_path / "kept").exists()

    async def all_gone():
        return not [p for p in psutil.process_iter(["status"]) if p in sleepers and p.info["status"] != "zombie"]

    await eventually(all_gone)


@pytest.mark.skipif(not psutil.LINUX, reason="it reads /proc")
def test_a_process_keeps_its_mark_while_it_changes_program():
    again = 'exec sh -c "$0" "$0"'
    with subprocess.Popen(["sh", "-c", again, again], env={**os.environ, MARK: "marked"}) as process:
        try:
            assert {ProcessTable().mark(process.pid) for _ in range(2000)} == {"marked"}
        finally:
            process.kill()
