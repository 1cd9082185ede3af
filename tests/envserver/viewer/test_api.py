import json
import select
import signal
import socket
import tomllib
from pathlib import Path
from urllib.error import HTTPError

import psutil
import pytest

from envserver._evaluation.saved_run import METADATA, RESULTS
from tests.envserver.viewer.errands import MARKUP
from tests.envserver.viewer.runs import append, branch, line, start, viewing, write_run
from tests.support.embedded import write_tiny_model

ROOT = Path(__file__).parents[3]


def refusal(call, *arguments, **keywords):
    with pytest.raises(HTTPError) as caught:
        call(*arguments, **keywords)
    with caught.value as response:
        return response.code, response.read().decode()


def saved(folder):
    return [json.loads(text) for text in (folder / RESULTS).read_bytes().splitlines()]


def test_the_figures_are_those_of_the_evaluation(viewer, evaluated):
    assert viewer.get("run")["figures"] == {
        "rollouts": 15,
        "tasks": 5,
        "unscored": 3,
        "truncated": 3,
        "reward": json.loads((evaluated / METADATA).read_text())["summary"]["reward"],
        "stops": {"completed": 9, "max_tokens": 3},
        "errors": {"InferenceError": 3},
    }


@pytest.mark.parametrize(
    ("query", "tasks"),
    [
        ({"min": 0.5, "max": 0.75}, [0, 0]),
        ({"max": 0}, [1, 1, 1, 4, 4, 4]),
        ({"error": "InferenceError"}, [3, 3, 3]),
        ({"error": "NoSuchError"}, []),
        ({"stop": "max_tokens"}, [4, 4, 4]),
        ({"only": "unscored"}, [3, 3, 3]),
        ({"only": "failed"}, [3, 3, 3]),
        ({"only": "truncated"}, [4, 4, 4]),
        ({"only": "clean", "min": 1}, [2, 2, 2]),
        ({"task": 1, "stop": "completed"}, [1, 1, 1]),
    ],
)
def test_filters(viewer, query, tasks):
    assert [row["task"] for row in viewer.get("table", sort="task", **query)["rows"]] == tasks


@pytest.mark.parametrize("order", ["asc", "desc"])
@pytest.mark.parametrize("key", ["line", "task", "reward", "advantage", "turns", "tokens", "seconds", "stop", "error"])
def test_sorting_puts_missing_values_last(viewer, key, order):
    values = [row[key] for row in viewer.get("table", sort=key, order=order)["rows"]]
    present = sorted((value for value in values if value is not None), reverse=order == "desc")
    assert values == present + [None] * (15 - len(present))


def test_a_bar_filters_to_its_own_rollouts(viewer):
    bars = [bar for bar in viewer.get("table", task=0)["histogram"]["bars"] if bar["count"]]
    assert [(bar["count"], bar["matching"]) for bar in bars] == [(6, 0), (1, 1), (1, 1), (1, 1), (3, 0)]
    assert [len(viewer.ids(min=bar["least"], max=bar["most"])) for bar in bars] == [6, 1, 1, 1, 3]


def test_a_group_is_ranked(viewer):
    members = viewer.get("group", id=viewer.ids(task=0)[0])["rollouts"]
    assert [(member["reward"], member["advantage"]) for member in members] == [(0.75, 0.25), (0.5, 0), (0.25, -0.25)]


def test_a_compacted_rollout_has_two_threads_and_its_exact_tokens(viewer, evaluated):
    row = next(row for row in saved(evaluated) if row["example_id"] == 2)
    rollout = viewer.get("rollout", id=row["rollout_id"])
    assert rollout["threads"] == [[0, 1, 2, 3, 4], [5, 6]]
    assert rollout["messages"][1]["parts"] == [
        {"kind": "reasoning", "text": "I need a picture."},
        {"kind": "call", "name": "photograph", "arguments": {"subject": MARKUP}},
    ]
    assert rollout["branches"] == 2
    for number, expected in enumerate(row["branches"]):
        page = viewer.get("tokens", id=row["rollout_id"], branch=number)
        assert page["texts"] is None
        assert all(page[name] == expected[name] for name in ("token_ids", "loss_mask", "logprobs"))


def test_bad_requests_say_why(viewer):
    assert refusal(viewer.get, "rollout", id="gone") == (404, "The rollout gone is not in this run.")
    assert refusal(viewer.get, "tokens", id=viewer.ids(task=0)[0], branch=1) == (404, "This rollout has no branch 1.")
    for name, value in {"sort": "colour", "page": -1, "min": "much", "task": 2**70}.items():
        status, text = refusal(viewer.get, "table", **{name: value})
        assert (status, name in text) == (400, True)
    assert refusal(viewer.open, "../server.py")[0] == 404


def test_it_answers_on_loopback_and_by_that_name_alone(viewer):
    listening = [one for one in psutil.Process(viewer.process.pid).net_connections() if one.status == "LISTEN"]
    assert [one.laddr.ip for one in listening] == ["127.0.0.1"]
    for path in ("", "api/run"):
        for host in ("example.test", "localhost.example.test:80", "127.0.0.1.example.test"):
            assert refusal(viewer.open, path, {"Host": host})[0] == 403
        with viewer.open(path, {"Host": "localhost:9999"}) as response:
            assert response.headers["Content-Security-Policy"].startswith("default-src 'none'")


def test_it_follows_a_run_as_it_is_written_and_resumed(tmp_path):
    write_run(tmp_path)
    (tmp_path / RESULTS).unlink()
    with viewing(tmp_path) as viewer:
        assert viewer.ids() == []
        append(tmp_path, line(0) + b"{oops\n" + line(1) + line(2)[:50])
        run = viewer.wait_for_rollouts(2)
        assert (run["first_damaged"], run["half_written"]) == ([2], True)

        append(tmp_path, line(2)[50:])
        assert not viewer.wait_for_rollouts(3)["half_written"]
        assert viewer.ids() == ["r0", "r1", "r2"]

        (tmp_path / "draft").write_bytes(b"".join(map(line, range(2, 7))))
        (tmp_path / "draft").replace(tmp_path / RESULTS)
        assert viewer.wait_for_rollouts(5)["damaged"] == 0
        assert viewer.get("rollout", id="r2")["line"] == 1

        viewer.process.send_signal(signal.SIGINT)
        assert (viewer.process.wait(60), viewer.process.stderr.read()) == (0, "")


def test_pages_of_a_table_a_group_and_a_long_branch(tmp_path):
    logprobs = [0] * 60_000 + [-0.5] * 39_999 + [-8]
    long = branch([number % 32 for number in range(100_000)], [0] * 60_000 + [1] * 40_000, logprobs)
    lines = [line(number, group_id="g", reward=number) for number in range(120)]
    write_run(tmp_path, [*lines, line(120, branches=[long, branch([1, 2], [0], [0])])])
    with viewing(tmp_path / RESULTS, "--tokenizer", write_tiny_model(tmp_path)) as viewer:
        assert viewer.ids(page=1) == [f"r{number}" for number in range(50, 100)]
        assert viewer.get("table", page=99)["page"] == 2
        group = viewer.get("group", id="r100")
        assert (group["size"], group["page"], group["pages"], group["rollouts"][3]["id"]) == (120, 1, 8, "r100")

        page = viewer.get("tokens", id="r120", at=62_500)
        assert (page["length"], page["sampled"], page["least_likely"]) == (100_000, 40_000, 99_999)
        assert page["texts"] == [f" t{number % 32}" for number in range(62_000, 64_000)]
        assert page["map"][:-1] == [None] * 240 + [-0.5] * 159
        assert refusal(viewer.get, "tokens", id="r120", branch=1)[0] == 422


def test_the_tokenizer_comes_from_the_cache_and_is_never_fetched_unasked(tmp_path):
    write_run(tmp_path, [line(0, branches=[branch([3, 4], [0, 1], [0, -1])])], model="made/up")
    with socket.create_server(("127.0.0.1", 0)) as hub:
        address = f"http://127.0.0.1:{hub.getsockname()[1]}"
        env = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_ENDPOINT": address, "NO_PROXY": "127.0.0.1"}
        with viewing(tmp_path, env=env) as viewer:
            assert viewer.get("tokens", id="r0")["texts"] is None

        cached = tmp_path / "models--made--up"
        (snapshot := cached / "snapshots" / ("0" * 40)).mkdir(parents=True)
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text(write_tiny_model(snapshot).name)
        with viewing(tmp_path, env=env) as viewer:
            assert viewer.get("tokens", id="r0")["texts"] == ["t3", " t4"]
        assert select.select([hub], [], [], 0)[0] == []


def test_refusals_at_the_start(tmp_path, evaluated, viewer):
    port = viewer.url.rstrip("/").rpartition(":")[2]
    for words, reason in [
        ([tmp_path], "holds no run"),
        ([evaluated, "--tokenizer", tmp_path], "there is no tokenizer.json"),
        ([evaluated, "--port", port], "choose another --port"),
    ]:
        process = start(*words)
        stdout, stderr = process.communicate(timeout=120)
        assert (process.returncode, stdout, stderr.count("\n"), reason in stderr) == (1, "", 1, True), stderr


def test_every_static_file_is_package_data():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    folder = ROOT / "envserver/_viewer"
    shipped = {path for pattern in patterns["envserver._viewer"] for path in folder.glob(pattern)}
    assert shipped == {path for path in (folder / "static").rglob("*") if path.is_file()}
