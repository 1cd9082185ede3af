"""The release and today's code serve each other, and what the release stored opens today."""

import asyncio
import json
import subprocess
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from envserver import Client, RequestError
from envserver._cli.commands import load
from envserver._cli.parsing.settings import read_settings
from tests.released.install import HERE
from tests.support.engine import Fail, Say, StandIn
from tests.support.server import wait_for

CONFIG = f"""
workers = 1
taskset = {{ name = "{HERE}/plugin.py:Doubles", size = 5 }}
harness = {{ name = "{HERE}/plugin.py:Loop", advice = "Double it." }}
limits.max-turns = 5
"""


def double(body):
    """Calls the tool, and then repeats its result."""
    messages = body["messages"]
    if len(messages) == 2:
        return Say(tool_calls=[("double", {"number": int(messages[1]["content"])})])
    return messages[3]["content"]


@pytest.fixture
def engine():
    with StandIn(double) as engine:
        yield engine


@pytest.fixture
def flags(engine, tmp_path):
    (tmp_path / "config.toml").write_text(CONFIG)
    return "--config", "config.toml", "--inference-url", engine.url


def get(url):
    with urllib.request.urlopen(url) as response:
        return response.read().decode()


def metrics(server):
    families = text_string_to_metric_families(get(f"{server.metrics}/metrics"))
    return {(family.type, sample.name, *sorted(sample.labels)) for family in families for sample in family.samples}


def test_each_client_gets_from_the_other_server_what_the_release_gave(released, today, engine, flags, tmp_path):
    released.run("-m", "envserver", "keys", "keys")
    flags += ("--keys", "keys", "--metrics-bind", "127.0.0.1:0")

    def train(version, server, *position):
        return json.loads(version.run("-P", HERE / "trainer.py", server.address, "keys/client.key", *position))

    def metrics_after_a_failure(server):
        engine.script = lambda body: Fail(400)  # the count of errors has no sample until there is one
        script = "import sys, envserver; list(envserver.Client(sys.argv[1], key='keys/client.key').rollouts([0]))"
        released.run("-c", script, server.address)
        engine.script = double
        return metrics(server)

    with released.serve(*flags) as server:
        expected = train(released, server)
        assert train(today, server) == expected
        with Client(server.address, key=tmp_path / "keys/client.key") as client:
            with pytest.raises(RequestError, match="model= needs a newer server"):
                client.pause(model="lora")
            assert not client.status().policy.paused
        old_metrics = metrics_after_a_failure(server)
    assert (expected["sizes"], expected["paused"]) == ({"plugin": 5}, [True, False])
    assert (expected["groups"], expected["refusal"]) == ([[3, 3], [4, 4]], "unknown_example")
    for output in expected["rollouts"] + expected["inline"]:
        assert (output["reward"], len(output["turns"]), set(output["versions"])) == (1, 3, {0, 7})
    assert expected["rollouts"][0]["state"] == {"stages": ["setup", "finalize"]}
    assert ("counter", "envserver_errors_total", "taskset", "type") in old_metrics

    with today.serve(*flags) as server:
        assert train(released, server) == expected
        assert train(today, server, json.dumps(expected["position"]))["batches"] == expected["next"]
        assert old_metrics <= metrics_after_a_failure(server)


def test_a_run_that_the_release_left_unfinished_is_viewed_and_resumed(released, today, engine, flags, tmp_path):
    async def stall_after_two_tasks(body):
        if int(body["messages"][1]["content"]) >= 2:
            await asyncio.Event().wait()
        return double(body)

    engine.script = stall_after_two_tasks
    evaluate = "eval", *flags, "-n", 4, "-r", 2, "--output", "run"
    results = tmp_path / "run/results.jsonl"
    with released.command(*evaluate):
        wait_for(lambda: results.exists() and results.read_bytes().count(b"\n") == 4 and len(engine.calls) == 16)
    saved = results.read_text()
    first = json.loads(saved.splitlines()[0])

    argv = [today.python, "-m", "envserver", "view", "run"]
    with subprocess.Popen(argv, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            url = viewer.stdout.readline().strip()
            wait_for(lambda: not json.loads(get(f"{url}api/run"))["loading"])
            run = json.loads(get(f"{url}api/run"))
            assert (run["finished"], run["expected"], run["damaged"], run["bytes_read"]) == (None, 8, 0, len(saved))
            table = get(f"{url}api/table")
            assert all(json.loads(line)["rollout_id"] in table for line in saved.splitlines())
            assert "Sure?" in get(f"{url}api/rollout?id={first['rollout_id']}")
            assert json.loads(get(f"{url}api/tokens?id={first['rollout_id']}"))
        finally:
            viewer.kill()

    engine.script = double
    engine.calls.clear()
    today.run("-m", "envserver", *evaluate, "--resume")
    assert results.read_text().startswith(saved)
    rows = [json.loads(line) for line in results.read_text().splitlines()]
    assert sorted((row["example_id"], row["reward"]) for row in rows) == sorted([(i, 1) for i in range(4)] * 2)
    assert {call.body["messages"][1]["content"] for call in engine.calls} == {"2", "3"}
    assert json.loads((tmp_path / "run/metadata.json").read_text())["summary"]["scored"] == 8


READ_CONFIGS = """
import json, sys
from envserver._cli.commands import load
from envserver._cli.settings import read_settings
for command, path in json.loads(sys.argv[1]):
    print(read_settings(load(command), ["--config", path], {}).model_dump_json(exclude_unset=True))
"""


def test_the_config_files_of_the_release_mean_what_they_did(released, release):
    paths = [path for folder in ("examples", "deploy") for path in (release / "source" / folder).rglob("*.toml")]
    files = [("eval" if path.stem.endswith("-eval") else "serve", str(path)) for path in paths]
    assert len(files) == 6
    for (command, path), old in zip(
        files, released.run("-c", READ_CONFIGS, json.dumps(files)).splitlines(), strict=True
    ):
        settings = read_settings(load(command), ["--config", path], {})
        assert settings.model_dump(mode="json", exclude_unset=True) == json.loads(old), path
