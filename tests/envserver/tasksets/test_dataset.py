import json

import pytest

from envserver import ConfigError, Rollout
from envserver.tasksets.dataset import Dataset, DatasetConfig, DatasetTask
from tests.support.engine import StandIn
from tests.support.rollouts import worker


@pytest.mark.parametrize(
    ("answer", "reply", "right"),
    [
        ("Paris", "paris.", True),
        ("Paris", "It is on the Seine.\n**Answer:** Paris", True),
        ("Paris", "Answer: **Paris**.", True),
        ("Paris", r"\boxed{\text{Paris}}", True),
        ("Paris", "<think>Answer: Rome</think><answer> Paris </answer>", True),
        ("St. Louis", "The answer is St. Louis.", True),
        ("Paris", "## Final Answer\n\nParis", True),
        ("B", "Answer: (B)", True),
        ("5", r"\boxed{5} or 6", False),
        ("007", "Answer: 007", True),
        ("007", "Answer: 7", False),
        ("Paris", "Answer: Paris or Rome", False),
        ("Paris", "Answer: Rome\nAnswer: Paris", False),
        ("Paris", "Answer: Paris" + " " * 2000 + "or Rome", False),
        ("Paris", "Not Paris", False),
        ("Paris", "<think>Answer: Paris", False),
        (".", "", False),
    ],
)
async def test_exact_grader(answer, reply, right):
    taskset = Dataset(DatasetConfig(data="unused.csv"))
    assert await taskset.correct(DatasetTask(answer=answer), Rollout(reply=reply)) is right


@pytest.mark.parametrize(
    "unit", ["<answer>", "answer: $$", "answer:\\[", "####\n", "\\boxed{", "\\boxed{}", "\\boxed 1", '"', " "]
)
async def test_huge_replies_are_scored(unit):
    taskset = Dataset(DatasetConfig(data="unused.csv"))
    assert not await taskset.correct(DatasetTask(answer="x"), Rollout(reply=unit * (2_000_000 // len(unit))))


@pytest.mark.parametrize(
    ("grader", "rewards"), [("exact", [1, 1, 0, 0]), ("number", [1, 1, 1, 0]), ("math", [1, 1, 1, 1])]
)
async def test_columns_and_a_grader_make_a_taskset(tmp_path, grader, rewards):
    if grader == "math":
        pytest.importorskip("math_verify", reason="needs the math extra")
    path = tmp_path / "quiz.csv"
    path.write_text("Topic;My Prompt;Gold\nsums;Ten cubed?;1,000\n")
    options = {"data": str(path), "question_column": "my prompt", "answer_column": "gold", "info_columns": "topic"}
    options["grader"] = grader
    taskset = Dataset(DatasetConfig.parse(options))
    replies = iter([taskset.gold_reply(taskset.load_tasks()[0]), "Answer: 1,000", "Answer: 1000", r"\boxed{10^3}"])
    with StandIn(lambda body: next(replies)) as engine:
        async with worker("dataset", engine.url, options) as run:
            outputs = [(await run())[0] for _ in rewards]
    assert [output.reward for output in outputs] == rewards
    assert (outputs[0].answer, outputs[0].info) == ("1,000", {"topic": "sums"})
    assert engine.calls[0].body["messages"][0]["content"].startswith("Ten cubed?\n\n")


def test_a_question_may_be_a_conversation(tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}]
    path = tmp_path / "chat.jsonl"
    path.write_text(json.dumps({"question": messages, "answer": 4}))
    [task] = Dataset(DatasetConfig(data=str(path))).load_tasks()
    assert (task.prompt, task.answer) == (messages, "4")


def test_data_is_required():
    with pytest.raises(ConfigError, match=r"taskset\.data"):
        DatasetConfig.parse({}, "taskset")
