"""The manual's commands, run as they stand against a stand-in for the model."""

import json
import re
import sys
import urllib.request
from pathlib import Path

from envserver import Client
from tests.docs.manual import ENGINE, SERVER, commands, example, swap
from tests.docs.reader import evaluate, execute, run, running, save, serving
from tests.support.embedded import write_tiny_model
from tests.support.server import Command, free_address
from tests.support.token_engine import BASE, TokenEngine, write_tokenizer


def fetch(url, data=None):
    with urllib.request.urlopen(url, data) as response:
        return response.read().decode()


def test_the_readme_runs_ten_rollouts(engine):
    *_install, command = commands(example("README.md", "eval reverse-text"))
    assert evaluate(command)["rollouts"] == "10 (10 scored)"


def test_quick_start_evaluate_and_read_the_run(engine):
    command, view = commands(example("quick-start.md", "envserver view"))
    summary = evaluate(command)
    assert (summary["tasks"], summary["rollouts"]) == ("4", "8 (8 scored)")
    with running(view) as lines:
        assert "alphabet-sort" in fetch(next(lines).strip() + "api/run")


def test_quick_start_use_your_own_model(tmp_path, gsm8k_file, monkeypatch):
    monkeypatch.setenv("ENVSERVER_TASKSET__DATA", gsm8k_file)
    monkeypatch.setenv("ENVSERVER_MODEL", BASE)  # this engine lists an adapter too
    with TokenEngine(write_tokenizer(tmp_path), lambda prompt: "#### 1") as engine:
        check, command = commands(swap(example("quick-start.md", "envserver check"), {ENGINE: engine.url}))
        assert run(check).splitlines()[-1] == "fit to train on"
        summary = evaluate(command)
    assert (summary["rollouts"], summary["metric correct"]) == ("100 (100 scored)", "0.010")


def test_quick_start_serve_a_trainer(engine, gsm8k_file, monkeypatch):
    monkeypatch.setenv("ENVSERVER_TASKSET__DATA", gsm8k_file)
    serve, watch = commands(swap(example("quick-start.md", "envserver status"), {ENGINE: engine.url}))
    with serving(serve) as server, running([*watch, "--server", server.address]) as lines:
        reports = (line.split() for line in lines if line.startswith("gsm8k"))
        with Client(server.address) as client:
            assert [output.reward for output in client.rollouts(range(3))] == [1, 1, 1]
        assert ["gsm8k", "3", "1.000", "0", "0"] in reports


def test_quick_start_write_a_taskset(engine, tmp_path, monkeypatch):
    init, install, validate, command = commands(example("quick-start.md", "envserver init"))
    assert "my-tasks/src/my_tasks/taskset.py" in run(init)
    # A copy in a folder on the path, so that the tests' own environment stays as it is.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    run(["uv", "pip", "install", "-q", "--no-deps", "--target", "site", "-p", sys.executable, f"./{install[-1]}"])
    assert "100 of 100 gold answers score full marks" in run(validate)
    assert evaluate(command)["reward"].startswith("1.000")


def test_a_taskset_in_one_file(engine, sums_file):
    validate, command, serve = commands(example("writing-a-taskset.md", "validate sums.py"))
    assert "1000 of 1000 gold answers score full marks" in run(validate)
    summary = evaluate(command)
    assert summary["reward"].startswith("1.000")
    assert "metric length" in summary
    assert not any(re.search(r"\d\d", call.body["messages"][0]["content"]) for call in engine.calls)
    with serving(serve) as server, Client(server.address) as client:
        assert {name: taskset.size for name, taskset in client.info().tasksets.items()} == {"sums": 1000}


def test_a_harness_in_one_file(engine, sums_file):
    save("second_thoughts.py", example("sandboxes-and-agents.md", "class SecondThoughts"))
    [command] = commands(example("sandboxes-and-agents.md", "--harness second_thoughts.py"))
    summary = evaluate(command)
    assert (summary["metric correct"], summary["metric forks"]) == ("1.000", "0.000")
    assert [call.body["messages"][-1]["content"] for call in engine.calls].count("Check it.") == 10


def test_validate_prints_what_the_page_shows(gsm8k_file):
    transcript = example("validating.md", "$ envserver validate")
    [command] = commands(swap(transcript, {"test.jsonl": gsm8k_file}))
    assert run(command) == transcript.partition("\n")[2]


def test_a_spreadsheet_is_a_taskset(engine):
    *_from_the_hub, command = commands(example("data.md", "eval dataset"))
    save("quiz.csv", "prompt,gold,topic,level\nWhat is 2 and 3?,5,sums,easy\n")
    assert evaluate([*command, "--output", "run"])["reward"].startswith("1.000")
    assert json.loads(Path("run/results.jsonl").read_text())["info"] == {"topic": "sums", "level": "easy"}


def test_keys_admit_another_hosts_workers_and_a_trainer(engine, capsys):
    trainers, workers = free_address(), free_address()
    on_loopback = {"http://gpu:8000/v1": engine.url, "tcp://0.0.0.0:5000": trainers, "tcp://0.0.0.0:5001": workers}
    on_loopback |= {"tcp://broker:5001": workers, "worker.key": "keys/worker.key"}
    smaller = {"--workers 8": "--workers 1", "gsm8k": "reverse-text"}
    keys, serve, worker = commands(swap(example("running-a-server.md", "envserver worker"), on_loopback | smaller))
    run(keys)
    with Command(*worker[1:]), serving([*serve, "--workers", "0"]):
        execute(swap(example("deploying.md", "import Client"), {SERVER: trainers, "trainer.key": "keys/client.key"}))
    printed = re.findall(r"^(\d) [\d.]+$", capsys.readouterr().out, re.M)
    assert sorted(printed) == [*"00112233"]


def test_the_embedded_model_takes_new_weights(tmp_path):
    [model] = commands(example("embedded-model.md", "envserver model"))
    with running([*model, "--model", write_tiny_model(tmp_path), "--listen", "127.0.0.1:0"]) as lines:
        url = next(lines).strip()
        places = {"http://127.0.0.1:8000": url.removesuffix("/v1"), "/tmp/step-7": tmp_path}
        [[_curl, route, _flag, body]] = commands(swap(example("embedded-model.md", "curl"), places))
        fetch(route, body.encode())
        request = {"prompt": "t3 t4", "max_tokens": 1, "return_weight_versions": True}
        [choice] = json.loads(fetch(f"{url}/completions", json.dumps(request).encode()))["choices"]
    assert [span["version"] for span in choice["weight_versions"]] == ["7"]
