"""A running server takes new tasksets, settings and code, and serves unlike tasksets from one address."""

import signal
import site
import venv
from collections import Counter

import pytest

from envserver import Client
from tests.support.server import Command, Serve, wait_for

SCORED = """
from pathlib import Path
from envserver import Task, Taskset, TasksetConfig, reward

class Scored(Taskset[Task, TasksetConfig]):
    def load_tasks(self):
        return [Task(prompt=str(number)) for number in range(50)]

    async def setup(self, task, rollout):
        with open("began", "a") as file:
            file.write(rollout.id + "\\n")

    @reward
    async def worth(self, task, rollout):
        return VALUE
"""


def problems(client):
    return {problem.kind: problem.reason for problem in client.status().problems}


def test_reloads_under_a_live_batches_lose_nothing_and_mix_no_group(engine, tmp_path):
    taskset, config, groups = tmp_path / "scored.py", tmp_path / "serve.toml", []
    taskset.write_text(SCORED.replace("VALUE", "1.0"))
    config.write_text('[worker]\nconcurrency = 6\n[tasksets.a]\nname = "scored.py"\n')
    with (
        Serve("--config", config, "--inference-url", engine.url, cwd=tmp_path) as server,
        Client(server.address) as client,
    ):
        batches = client.batches({"a": 1}, size=2, n=4, in_flight=8)

        def train_until(condition):
            wait_for(lambda: groups.extend(next(batches)) or condition())

        def reload_until(condition):
            server.process.send_signal(signal.SIGHUP)
            train_until(condition)

        train_until(lambda: True)
        config.write_text(config.read_text() + '[tasksets.b]\nname = "reverse-text"\n')
        reload_until(lambda: "b" in client.info().tasksets)
        assert next(client.rollouts([0], taskset="b")).is_completed
        codes = {client.info().tasksets["a"].code: 1.0}

        taskset.write_text(SCORED.replace("VALUE", "2.25"))
        reload_until(lambda: groups[-1][0].reward == 2.25)
        codes[client.info().tasksets["a"].code] = 2.25

        taskset.write_text(SCORED.replace("VALUE", "3 +"))
        reload_until(lambda: "SyntaxError" in problems(client).get("reload", ""))
        train_until(lambda: len(server.workers()) == 1)
        status = client.status()
        assert (status.reloads, status.workers_lost, status.requeued, groups[-1][0].reward) == (2, 0, 0, 2.25)

        assert len(codes) == 2 and not any(status.tasksets["a"].errors.values())
        assert all(len(group) == 4 and len({output.code for output in group}) == 1 for group in groups)
        assert all(codes[output.code] == output.reward for group in groups for output in group)
        began = Counter((tmp_path / "began").read_text().split())
        assert set(began.values()) == {1}
        batches.close()

        taskset.write_text(SCORED.replace("VALUE", "4.125"))
        server.workers()[0].kill()
        wait_for(lambda: "send the server SIGHUP" in problems(client).get("pool", ""))
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: not problems(client))
        assert next(client.rollouts([0], taskset="a")).reward == 4.125


@pytest.fixture
def pythons(tmp_path):
    """Two virtual environments, which have this one's packages, and each its own version of `conflicting`."""
    for version in (1, 2):
        venv.create(folder := tmp_path / f"v{version}", symlinks=True)
        [packages] = folder.glob("lib/python*/site-packages")
        (packages / "outer.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
        (packages / "conflicting.py").write_text(f"VERSION = {version}")
    (tmp_path / "needy.py").write_text("import conflicting" + SCORED.replace("VALUE", "conflicting.VERSION"))
    return (
        *("--tasksets.old", "needy.py", "--tasksets.old.python", "v1/bin/python"),
        *("--tasksets.new", "needy.py", "--tasksets.new.python", "v2"),
    )


def test_two_versions_of_a_package_serve_from_one_address(engine, pythons, tmp_path):
    flags = (*pythons, "--inference-url", engine.url, "--worker-bind", "127.0.0.1:0")
    with Serve(*flags, cwd=tmp_path) as server, Client(server.address) as client:
        words = "worker", "--connect", server.worker_address, "--tasksets", "new"
        with Command(*words, cwd=tmp_path) as remote:
            remote.wait_until_ready()
            assert sorted(worker.tasksets for worker in client.status().workers) == [["new"], ["new"], ["old"]]
            for name, version in (("old", 1), ("new", 2)):
                assert [output.reward for output in client.rollouts(range(9), taskset=name)] == [version] * 9
