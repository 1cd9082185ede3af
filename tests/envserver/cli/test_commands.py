import json
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from tests.support.engine import StandIn


def test_version_and_help(cli):
    script = Path(sys.executable).with_name("envserver")
    assert subprocess.check_output([script, "--version"], text=True) == f"envserver {version('envserver')}\n"
    assert "serve" in cli.output()
    assert "--timeout.rollout" in cli.output("serve", "--help")


def test_errors_are_one_line(cli):
    assert "did you mean 'serve'?" in cli.error("sevre")
    assert "missing.toml" in cli.error("serve", "--config", "missing.toml")
    assert r"\x1b[2J" in cli.error("serve", "--\x1b[2J")


def test_list_survives_a_broken_plugin(cli):
    (metadata := cli.folder / "broken-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[envserver.tasksets]\nbroken = broken\n")
    (cli.folder / "broken.py").write_text("raise SystemExit('no luck')")
    text = " ".join(cli.output("list", env={"PYTHONPATH": str(cli.folder)}).split())
    assert "broken (unavailable: broken failed to load: SystemExit: no luck)" in text
    assert "reverse-text Write a short phrase backwards" in text
    assert "in its own container. (Never run on its real data.) textarena" in text
    assert "(Never run on its real data.) harbor" not in text
    assert "subprocess Commands run on the host" in text


def test_list_shows_a_plugins_options(cli):
    assert "--taskset.words N Words in each phrase. [default: 3]" in " ".join(
        cli.output("list", "reverse-text").split()
    )
    (cli.folder / "mine.py").write_text("from envserver.tasksets.reverse_text import *\nclass Mine(ReverseText): ...")
    assert "--taskset.words" in cli.output("list", "mine.py")
    assert "did you mean 'reverse-text'?" in cli.error("list", "reverse-txt")


def test_gc_lists_and_then_removes_a_dead_owners_sandbox(cli):
    script = (  # a started sandbox would be removed as its owner exits
        "import os, tempfile; from envserver.workers.runtimes.labels import Label\n"
        "os.mkdir(f'{tempfile.gettempdir()}/{Label.new(3600)}', 0o700)"
    )
    env = {"TMPDIR": str(cli.folder)}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)
    (orphan,) = cli.folder.rglob("envserver-*-*-*-*")
    assert "would remove subprocess" in cli.output("gc", "--dry-run", "--runtime", "subprocess", env=env)
    assert orphan.exists()
    assert "removed subprocess" in cli.output("gc", "--runtime", "subprocess", env=env)
    assert not orphan.exists()


def ready(server):
    for line in server.stderr:
        if (event := json.loads(line))["event"] == "ready":
            return event
    raise AssertionError("the server did not start")


def test_keys_serve_eval_and_status_work_together(cli):
    made = [cli.folder / path for path in cli.output("keys", "keys").splitlines()]
    (key,) = (path for path in made if path.stem == "client")
    with StandIn() as engine:
        tasksets = ("--tasksets.train", "reverse-text", "--tasksets.test", "reverse-text", "--tasksets.test.size", 3)
        server = cli.start("serve", *tasksets, "--bind", "127.0.0.1:0", "--inference-url", engine.url, "--keys", "keys")
        there = ("--server", ready(server)["address"], "--key", key)
        assert "choose from: test, train" in cli.error("eval", *there)
        assert "6 (6 scored)" in cli.output("eval", "test", *there, "-n", -1, "-r", 2)
        status = json.loads(cli.output("status", *there, "--json"))
        assert (status["state"], status["tasksets"]["test"]["scored"]) == ("serving", 6)
        text = cli.output("status", *there)
        assert all(part in text for part in ("queued", "loop lag", "per rollout", "bottleneck", "test"))

        watch = cli.start("status", *there, "--json", "--watch")
        first, second = (json.loads(watch.stdout.readline()) for _ in range(2))
        assert first["uptime"] < second["uptime"]
        watch.send_signal(signal.SIGINT)
        assert (watch.communicate(timeout=60)[1], watch.returncode) == ("", 130)

        server.terminate()
        assert (server.communicate(timeout=60)[0], server.returncode) == ("", 0)


def test_a_worker_joins_and_serves(cli):
    with StandIn() as engine:
        server = cli.start(
            *("serve", "reverse-text", "--inference-url", engine.url, "--workers", 0),
            *("--bind", "127.0.0.1:0", "--worker-bind", "127.0.0.1:0"),
        )
        addresses = ready(server)
        worker = cli.start("worker", "--connect", addresses["worker_address"])
        assert "2 (2 scored)" in cli.output("eval", "--server", addresses["address"], "-n", 2)
        for process in (worker, server):
            process.terminate()
            assert process.wait(60) == 0


def test_status_with_no_server(cli):
    assert "nobody" in cli.error("status", "--server", "ipc://nobody")
