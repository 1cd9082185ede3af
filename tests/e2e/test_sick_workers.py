"""Workers whose host is at fault."""

import os
import shutil
import urllib.request

import psutil

from envserver import Client
from envserver._cli.commands.status import render
from tests.e2e.echo import assert_each_once, serve
from tests.support.server import Command, wait_for


def test_with_one_of_two_workers_unable_to_write_no_trainer_sees_an_error_and_status_names_it(engine, tmp_path):
    (temp := tmp_path / "temp").mkdir()
    flags = ("--worker-bind", "127.0.0.1:0", "--metrics-bind", "127.0.0.1:0", "--worker.concurrency", "8")
    with (
        serve(engine, *flags, "--harness", "bash", "--runtime", "subprocess", taskset="Writes") as server,
        Command("worker", "--connect", server.worker_address, env=os.environ | {"TMPDIR": str(temp)}) as host,
        Client(server.address) as client,
    ):
        host.wait_until_ready()
        [process] = host.workers()
        [name] = [worker.name for worker in client.status().workers if worker.name in process.cmdline()]
        shutil.rmtree(temp)
        temp.touch()  # not even root can write under a file

        outputs = list(client.rollouts(range(25), n=4))
        assert_each_once(outputs, range(25), n=4)
        assert 0 < sum(output.attempt > 1 for output in outputs) < 50
        status = client.status()
        assert [(problem.kind, problem.name) for problem in status.problems] == [("worker", name)]
        assert f"worker {name}: it fails rollouts" in render(status)
        with urllib.request.urlopen(f"{server.metrics}/readyz") as ready:
            assert ready.read().decode().startswith(f"serving\nworker {name}: ")
        with urllib.request.urlopen(f"{server.metrics}/metrics") as metrics:
            assert f'envserver_sick{{kind="worker",name="{name}"}} 1.0' in metrics.read().decode()
        assert wait_for(lambda: server.events("found a problem"))[0]["name"] == name

        temp.unlink()
        temp.mkdir()
        wait_for(lambda: process.pid in {output.info["pid"] for output in client.rollouts(range(4))})
        assert not client.status().problems


def test_a_worker_warns_of_a_low_limit_on_open_files_and_outlives_running_out(engine):
    with (
        serve(engine, "--worker.wedged-after", "4", prefix=("prlimit", "--nofile=100:200")) as server,
        Client(server.address) as client,
    ):
        [warning] = [line for line in server.lines if "open files is too low" in line]
        assert '"limit": 200' in warning
        [worker] = server.workers()
        worker.rlimit(psutil.RLIMIT_NOFILE, (3, 200))
        until = client.status().uptime + 7
        wait_for(lambda: client.status().uptime > until)
        worker.rlimit(psutil.RLIMIT_NOFILE, (200, 200))
        outputs = list(client.rollouts(range(10)))
        assert_each_once(outputs, range(10))
        assert {output.info["pid"] for output in outputs} == {worker.pid}
