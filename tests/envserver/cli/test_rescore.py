import itertools

import pytest

from envserver import Client, load_rollouts
from tests.support.engine import Say, StandIn
from tests.support.server import Serve

TASKSET = """
from envserver import Judge, Sandbox, Task, Taskset, TasksetConfig, group_reward, reward

class Files(Taskset[Task, TasksetConfig]):
    harness = "bash"

    def load_tasks(self):
        return [Task(prompt=f"Task {{number}}") for number in range(2)]

    @reward(weight={weight})
    async def written(self, task, rollout):
        rollout.credit(0.5, turn=0)
        return int(await (await rollout.runtime()).read("number"))

    @reward
    async def polite(self, task, rollout):
        return await Judge().score(rollout, "Polite?", {{"reply": rollout.reply}})

    @group_reward
    async def place(self, task, rollouts):
        return [sum(other.reply < each.reply for other in rollouts) for each in rollouts]
"""


@pytest.fixture
def saved(cli, tmp_path):
    numbers = itertools.count(1)

    def script(body):
        if body["messages"][0]["role"] == "system":
            return "Verdict: yes"
        is_first = len(body["messages"]) == 1
        return (
            Say(tool_calls=[("bash", {"command": f"echo {next(numbers)} | tee number"})])
            if is_first
            else str(body["messages"][-1])
        )

    (tmp_path / "files.py").write_text(TASKSET.format(weight=1))
    with StandIn(script) as engine:
        cli.output("eval", "files.py", "--inference-url", engine.url, "-r", "2", "-o", "run")
    return list(load_rollouts(tmp_path / "run"))


def test_unchanged_code_gives_the_same_run_and_changed_code_shows_what_changed(cli, tmp_path, saved):
    printed = cli.output("rescore", "run", "--taskset", "files.py", "--output", "same")
    assert "4 rollouts replayed, and 0 of their rewards changed" in printed
    same = list(load_rollouts(tmp_path / "same"))
    for name in ("rollout_id", "reward", "metrics", "branches", "trajectory", "completion", "timing"):
        assert [getattr(output, name) for output in same] == [getattr(output, name) for output in saved]

    lines = (results := tmp_path / "run/results.jsonl").read_text().splitlines(keepends=True)
    results.write_text("".join(lines[::2] + lines[1::2]))  # groups are gathered again, wherever their rollouts are
    (tmp_path / "files.py").write_text(TASKSET.format(weight=10))
    with StandIn(lambda body: "Verdict: no") as judge:
        printed = cli.output("rescore", "run", "--taskset", "files.py", "-o", "new", "--inference-url", judge.url)
    assert "4 of their rewards changed" in printed
    assert len(judge.calls) == 4
    new = list(load_rollouts(tmp_path / "new"))
    assert [output.reward for output in new] == [old.reward + 9 * old.metrics["written"] - 1 for old in saved]
    assert [output.branches[0].reward for output in new] == [output.reward for output in new]
    assert f"{saved[0].reward:g} -> {new[0].reward:g}" in printed
    assert "is not empty" in cli.error("rescore", "run", "--taskset", "files.py", "-o", "new")

    (tmp_path / "files.py").write_text(TASKSET.format(weight=1).replace("Task {", "Other {"))
    result = cli.run("rescore", "run", "--taskset", "files.py", "-o", "other")
    assert (result.returncode, "4 could not be scored" in result.stdout) == (1, True)
    assert {(output.reward, output.error.type) for output in load_rollouts(tmp_path / "other")} == {
        (None, "ReplayDiverged")
    }


def test_a_recorded_inline_task_is_scored_on_its_own_answer(cli, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"question": "How many?", "answer": "3"}')
    taskset = ("--taskset", "gsm8k", "--taskset.data", str(tmp_path / "rows.jsonl"))
    with (
        StandIn(lambda body: "#### 4") as engine,
        Serve(*taskset, "--inference-url", engine.url, "--record", tmp_path / "run") as server,
    ):
        with Client(server.address) as client:
            [loaded] = client.rollouts([0])
            list(client.rollouts([inline := {"prompt": loaded.prompt[0]["content"], "answer": "4"}]))
        server.process.terminate()
        assert server.wait() == 0
    cli.output("rescore", "run", *taskset, "-o", "again")
    assert [(one.reward, one.inline_task) for one in load_rollouts(tmp_path / "again")] == [(0, None), (1, inline)]
