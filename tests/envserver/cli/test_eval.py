import asyncio
import contextlib
import json
import os
import pty
import signal
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from envserver._evaluation.plan import choose_examples
from tests.envserver.cli.sums import ODD_VALUES
from tests.support.engine import Fail, StandIn

TASKSETS = Path(__file__).with_name("sums.py")


def asked(body):
    return body["messages"][-1]["content"]


@pytest.fixture
def engine():
    with StandIn(asked) as running:
        yield running


def command(engine, taskset="Sums"):
    return "eval", f"{TASKSETS}:{taskset}", "--inference-url", engine.url, "--workers", 1, "--output", "run"


def rows(cli):
    return [json.loads(line) for line in (cli.folder / "run/results.jsonl").read_bytes().splitlines()]


def metadata(cli):
    return json.loads((cli.folder / "run/metadata.json").read_text())


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_results_and_summary(cli, engine):
    engine.script = lambda body: {"0": "0", "1": "wrong", "2": "2"}.get(asked(body), Fail(400, "no [red]luck"))
    text = cli.output(*command(engine), "-n", 4, "-r", 2, "--sampling.temperature", 0.5)

    saved = rows(cli)
    assert Counter((row["example_id"], row["reward"]) for row in saved) == {
        (0, 1): 2,
        (1, 0): 2,
        (2, 1): 2,
        (3, None): 2,
    }
    (kind,) = {row["error"]["type"] for row in saved if row["reward"] is None}
    branches = [row["branches"][0] for row in saved if not row["error"]]
    assert sorted((branch["token_ids"], branch["loss_mask"], branch["logprobs"]) for branch in branches) == sorted(
        (
            call.prompt_ids + call.token_ids,
            [0] * len(call.prompt_ids) + [1] * len(call.token_ids),
            [0] * len(call.prompt_ids) + call.logprobs,
        )
        for call in engine.calls
        if call.token_ids
    )
    assert {call.body["temperature"] for call in engine.calls} == {0.5}
    about = metadata(cli)
    assert (about["format_version"], about["server"]["tasksets"]["sums"]["size"]) == (1, 4)
    assert (about["summary"]["reward"], about["summary"]["error_rate"]) == (2 / 3, 0.25)
    for part in ("0.667 +/- 0.333", "pass@2 0.667", "errors 25.0%", f"error {kind} 2 x", "no [red]luck"):
        assert part in " ".join(text.split())
    assert {path.name for path in (cli.folder / "run").iterdir()} == {"metadata.json", "results.jsonl"}

    assert "not empty" in cli.error(*command(engine))
    assert "--rollouts was 2, and is now 3" in cli.error(*command(engine), "-n", 4, "-r", 3, "--resume")
    assert rows(cli) == saved


def test_an_option_newer_than_a_saved_run_counts_as_its_default(cli, engine):
    cli.output(*command(engine), "-n", 1)
    older = metadata(cli)
    del older["settings"]["sampling"]["top_p"]
    (cli.folder / "run/metadata.json").write_text(json.dumps(older))
    resume = *command(engine), "-n", 1, "--resume"
    assert "--sampling.top-p was 1.0, and is now 0.5" in cli.error(*resume, "--sampling.top-p", 0.5)
    cli.output(*resume)


def test_a_shuffle_draws_from_all_tasks(cli, engine):
    cli.output(*command(engine), "--taskset.size", 500, "-n", 3, "-s", "--seed", 4)
    assert {row["example_id"] for row in rows(cli)} == set(choose_examples(500, 3, 4))
    assert all(row["answer"] == str(row["example_id"]) for row in rows(cli))


def test_a_reply_that_the_locale_cannot_show(cli, engine):
    engine.script = lambda body: "café"
    assert r"caf\xe9" in cli.output(*command(engine), "-n", 1, env={"PYTHONIOENCODING": "ascii"})
    assert rows(cli)[0]["completion"][0]["content"] == "café"


def test_no_tasks(cli, engine):
    cli.output(*command(engine), "-n", 0)
    assert (rows(cli), engine.calls, metadata(cli)["summary"]["reward"]) == ([], [], None)


def test_it_fails_when_every_rollout_does(cli, engine):
    engine.script = lambda body: Fail(400)
    assert "none of the 2 rollouts" in cli.error(*command(engine), "-n", 2)
    assert len(rows(cli)) == 2


def test_a_failed_start_leaves_the_folder_free(cli, engine):
    assert "did you mean 'size'?" in cli.error(*command(engine), "--taskset.sise", 2)
    assert not (cli.folder / "run").exists()


def test_any_value_is_saved_and_no_text_reaches_the_terminal_raw(cli, engine):
    ours, theirs = pty.openpty()
    process = cli.start(*command(engine, "Odd"), "-C", "kept", env={"TERM": "xterm"}, stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = b""
    with contextlib.suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            screen += chunk
    assert process.wait(60) == 0, screen
    assert b"8/8" in screen
    assert rb"\x1b[2J[/bold]" in screen
    assert b"\x1b[2J" not in screen
    assert {row["example_id"]: (row["info"], row["state"]) for row in rows(cli)} == {
        index: ({f"key{index}": plain}, {"kept": plain}) for index, (_, plain) in enumerate(ODD_VALUES)
    }


def start_and_stall(cli, engine, words, finished):
    """Tasks 0 to 2 are answered, and of the others only the rollout with the first seed."""

    async def stall(body):
        if int(asked(body)) > 2 and body.get("seed") != 100:
            await asyncio.Event().wait()
        return asked(body)

    engine.script = stall
    process = cli.start(*words)
    results = cli.folder / "run/results.jsonl"
    wait_until(lambda: results.exists() and results.read_bytes().count(b"\n") == finished and len(engine.calls) == 18)
    return process, psutil.Process(process.pid).children(recursive=True)


def gone(processes):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return not any(map(alive, processes))


@pytest.mark.parametrize(("taskset", "finished", "kept", "reward"), [("Sums", 12, 11, 1), ("Grouped", 9, 6, 4)])
def test_resume_after_a_kill(cli, engine, taskset, finished, kept, reward):
    (salt := cli.folder / "salt").write_text("a")
    words = (*command(engine, taskset), "-r", 3, "--sampling.seed", 100, "--taskset.salt-file", salt, "--resume")
    process, children = start_and_stall(cli, engine, words, finished)
    process.kill()
    process.wait()
    wait_until(lambda: gone(children))
    before = rows(cli)[:kept]
    results = cli.folder / "run/results.jsonl"
    os.truncate(results, results.stat().st_size - 40)

    engine.script = asked
    engine.calls.clear()
    salt.write_text("b")
    assert "fingerprint" in cli.error(*words)
    salt.write_text("a")
    cli.output(*words)

    def slots(some):
        return [(row["example_id"], int(row["rollout_id"].rpartition("-")[2])) for row in some]

    after = rows(cli)
    assert after[:kept] == before
    assert sorted(slots(after)) == [(example, index) for example in range(6) for index in range(3)]
    assert len({row["group_id"] for row in after}) == 6
    assert sorted((int(asked(call.body)), call.body["seed"] - 100) for call in engine.calls) == sorted(
        slots(after[kept:])
    )
    assert (metadata(cli)["summary"]["rollouts"], metadata(cli)["summary"]["reward"]) == (18, reward)


@pytest.mark.parametrize(("number", "send"), [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)])
def test_an_interrupt_keeps_the_rows_and_leaves_no_process(cli, engine, number, send):
    process, children = start_and_stall(cli, engine, (*command(engine), "-r", 3), finished=9)
    send(process.pid, number)
    _, stderr = process.communicate(timeout=120)
    assert process.returncode == 128 + number
    assert "Traceback" not in stderr
    wait_until(lambda: gone(children))
    assert [row["reward"] for row in rows(cli)] == [1] * 9
