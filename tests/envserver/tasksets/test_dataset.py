import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from envserver import ConfigError, Rollout
from envserver.tasksets.dataset import Dataset, DatasetConfig, DatasetTask
from envserver.workers.config import RolloutConfig
from envserver.workers.errors import TasksetError
from envserver.workers.running.environment import Environment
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
        ("B", "The correct option is B.\n\nA: too small\nC: too large", True),
        ("Paris", "The answer is Paris, because it is on the Seine.", True),
        ("Paris", "Answer: New York City\nAnswer: Paris", False),
        ("51.0", "Answer: 51", True),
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


def loaded(tmp_path, *rows, suffix=".jsonl", **options):
    path = tmp_path / f"rows{suffix}"
    if suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(list(rows)), path)
    else:
        path.write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
    taskset = Dataset(DatasetConfig.parse({"data": str(path), **options}))
    return taskset, taskset.load_tasks()


async def score(taskset, task, reply):
    rollout = Rollout(reply=reply)
    return await taskset.correct(task, rollout) if taskset.correct else taskset.equivalent(task, rollout)


ASKED = [{"role": "user", "content": "Half?"}]
TYPED = [{"type": "message", "role": "user", "content": "Half?", "status": "completed"}]


@pytest.mark.parametrize(
    ("row", "suffix"),
    [
        ({"prompt": ASKED, "reward_model": {"style": "rule", "ground_truth": "1/2"}}, ".parquet"),
        ({"prompt": ASKED, "reward_model": {"ground_truth": {"target": ["1/2"]}}}, ".parquet"),
        ({"responses_create_params": {"input": TYPED}, "expected_answer": r"\(\frac12\)"}, ".jsonl"),
        ({"messages": [*ASKED, {"role": "assistant", "content": r"So \boxed{1/2}."}]}, ".jsonl"),
        ({"conversations": [{"from": "human", "value": "Half?"}, {"from": "gpt", "value": "#### 1/2"}]}, ".jsonl"),
        ('prompt,label\n"[{""role"": ""user"", ""content"": ""Half?""}]",1/2', ".csv"),
    ],
)
async def test_trainers_layouts_load_with_no_flags(tmp_path, row, suffix):
    pytest.importorskip("math_verify", reason="needs the math extra")
    taskset, [task] = loaded(tmp_path, row, suffix=suffix)
    assert task.prompt == ASKED
    assert await score(taskset, task, r"\boxed{0.5}") and not await score(taskset, task, r"\boxed{2}")


def test_a_reference_reply_and_parquets_padding_never_reach_the_prompt(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    earlier = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "Done", "tool_call_id": "1"},
    ]
    row = {"question": [*earlier, *ASKED, {"role": "assistant", "content": "4"}], "answer": ["4"]}
    _, [task] = loaded(tmp_path, row, suffix=".parquet")
    assert (task.prompt, task.answer) == ([*earlier, *ASKED], "4")


@pytest.mark.parametrize(
    "columns",
    [
        {"options": ["A)Rome", "B)Paris", "C)Oslo"], "correct": "B"},
        {"choices": ["Rome", "Paris", "Oslo"], "answer": 1},
        {"choices": ["Rome", "Paris", "Oslo"], "answer": 1.0},
        {"choices": '["Rome", "Paris", "Oslo"]', "answer": "Paris"},
        {"choices": {"text": ["Rome", "Paris", "Oslo"], "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"options": [{"A": "Rome", "B": None}, {"B": "Paris"}, {"C": "Oslo"}], "expected_answer": "B"},
        {"options": "A) Rome B) Paris C) Oslo", "answer": "(b)"},
        {"A": "Rome", "B": "Paris", "C": "Oslo", "answer": "B"},
    ],
)
async def test_options_reach_the_prompt_and_are_graded_as_a_choice(tmp_path, columns):
    taskset, [task] = loaded(tmp_path, {"question": "Which?"} | columns)
    assert task.prompt.startswith("Which?\n\nA. Rome\nB. Paris\nC. Oslo\n\n") and task.answer == "B"
    right = ["B", "(b)", "Answer: B. Paris", "Answer: B) Paris", "Answer: Paris", r"\boxed{\textbf{(B) }\text{Paris}}"]
    right += ["Answer: A\nOn reflection that is in Italy.\nAnswer: B", "The answer is B, since A is in Italy."]
    wrong = ["Answer: A", "Answer: B or C", r"\boxed{B} or C", "Answer: B, C", "Answer: B/C", "Answer: B) Rome", "BC"]
    wrong += ["Answer: B\nAnswer: C", "\\boxed{B}\nAnswer: C", "Answer: not B", "Answer: B) Paris C) Oslo", task.prompt]
    assert [reply for reply in right + wrong if await score(taskset, task, reply)] == right


def test_a_number_that_is_one_options_text_and_anothers_index_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="line 1: the answer '2' does not name one option"):
        loaded(tmp_path, {"question": "Which?", "choices": ["1", "2", "3"], "answer": "2"})


def answers_of(path, text, **options):
    path.write_text(text)
    return [task.answer for task in Dataset(DatasetConfig(data=str(path), **options)).load_tasks()]


def test_a_number_among_options_that_are_numbers_is_no_index(tmp_path):
    row = '{"question": "?", "options": [2, 4, 6, 8], "answer": %d}'
    assert answers_of(tmp_path / "a.jsonl", row % 6) == ["C"]
    assert answers_of(tmp_path / "a.jsonl", '{"question": "?", "options": [1.0, 1.5], "answer": 1.0}') == ["A"]
    with pytest.raises(ConfigError, match="does not name one option"):
        answers_of(tmp_path / "a.jsonl", row % 2)


def test_options_that_are_counted_from_1_are_refused(tmp_path):
    rows = [json.dumps({"question": "?", "options": list("qrstuvwxyz"), "answer": answer}) for answer in range(11)]
    assert answers_of(tmp_path / "a.jsonl", "\n".join(rows[:10])) == list("ABCDEFGHIJ")
    with pytest.raises(ConfigError, match="count the options from 1"):
        answers_of(tmp_path / "a.jsonl", "\n".join(rows[1:]))


@pytest.mark.parametrize("doubtful", ["1.250", "1,250", "12.500 €"])
def test_thousands_are_not_guessed_in_a_file_with_decimal_commas(tmp_path, doubtful):
    table = f"question;answer\na;2,5\nb;{doubtful}\nc;7\n"
    with pytest.raises(ConfigError, match="'2,5' has a decimal comma"):
        answers_of(tmp_path / "a.csv", table, grader="number")
    assert doubtful in answers_of(tmp_path / "a.csv", f"{table}d;0.5\n", grader="number")


def test_a_template_builds_the_question_from_columns(tmp_path):
    row = {"meta": {"facts": "Ann has {two}."}, "Ask": "How many?", "gold": {"value": 2}}
    options = {"prompt_template": r"{meta.facts} {ask} \boxed{} {{x}}", "answer_column": "gold.value"}
    _, [task] = loaded(tmp_path, row, **options, instruction="")
    assert (task.prompt, task.answer) == (r"Ann has {two}. How many? \boxed{} {x}", "2")
    _, [task] = loaded(tmp_path, {"Body": "Ann has two.", "Question": "How many?", "Answer": 2}, instruction="")
    assert task.prompt == "Ann has two. How many?"


@pytest.mark.parametrize("grader", ["exact", "NUMBER"])
def test_a_spreadsheets_errors_and_totals_keep_their_ids_and_are_never_played(tmp_path, grader):
    (tmp_path / "a.csv").write_text("question,answer\na,1\nb,#DIV/0!\nc,3\nd,Err:502\nTotal,4\n")
    config = RolloutConfig.parse(
        {"tasksets": {"t": {"name": "dataset", "data": f"{tmp_path}/a.csv", "grader": grader}}}
    )
    environment = Environment("t", config.tasksets["t"], config)
    assert (environment.info.left_out, environment.task(2, None).answer) == ((1, 3, 4), "3")
    with pytest.raises(TasksetError, match="line 3: the answer '#DIV/0!' is a spreadsheet's error"):
        environment.task(1, None)


async def test_a_gold_answer_may_be_a_solution_that_boxes_it(tmp_path):
    pytest.importorskip("math_verify", reason="needs the math extra")
    taskset, [task] = loaded(tmp_path, {"question": "?", "answer": r"Add. We get $\boxed{4}$."}, grader="math")
    assert await score(taskset, task, r"\boxed{4}") and await score(taskset, task, taskset.gold_reply(task))


def test_a_conversation_that_asks_nothing_is_a_bad_row(tmp_path):
    with pytest.raises(ConfigError, match="line 1: the question's messages are empty"):
        loaded(tmp_path, {"question": [{"role": "user", "content": None}], "answer": "4"})
