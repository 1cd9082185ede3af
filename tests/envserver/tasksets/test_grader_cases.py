"""Replies after public bug reports of other graders. Their right rewards are model-labelled."""

import json
from pathlib import Path

import pytest

from envserver.workers.runtimes.bubblewrap import host as bubblewrap_host
from tests.support.engine import StandIn
from tests.support.rollouts import worker

CASES = [json.loads(line) for line in Path(__file__).with_name("grader_cases.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("taskset", ["gsm8k", "math", "dataset", "code"])
async def test_each_reply_gets_its_right_reward(taskset, tmp_path):
    if taskset == "math":
        pytest.importorskip("math_verify", reason="needs the math extra")
    if taskset == "code" and (problem := bubblewrap_host.problem()):
        pytest.skip(problem)
    cases = [case for case in CASES if case["taskset"] == taskset]
    rows = [{"question": "?", "tests" if taskset == "code" else "answer": case["gold"]} for case in cases]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    replies = iter(case["reply"] for case in cases)
    with StandIn(lambda body: next(replies)) as engine:
        async with worker(taskset, engine.url, {"data": str(tmp_path / "rows.jsonl")}) as run:
            rewards = [(await run(example))[0].reward for example in range(len(cases))]
    assert cases and [case for case, reward in zip(cases, rewards, strict=True) if reward != case["right"]] == []
