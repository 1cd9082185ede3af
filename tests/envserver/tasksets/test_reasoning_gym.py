import importlib
import inspect
import random
import re

import pytest

from envserver import ConfigError, Rollout
from envserver.tasksets.reasoning_gym import ReasoningGym, ReasoningGymConfig
from tests.support.tools import play

pytest.importorskip("reasoning_gym", reason="needs the reasoning-gym extra")


def load(**options):
    taskset = ReasoningGym(ReasoningGymConfig.parse({"size": 6} | options))
    return taskset, list(taskset.load_tasks())


def marks(generator, reply):
    """Each of six puzzles' verdict on `reply(task)`."""
    taskset, tasks = load(generators=generator)
    return {taskset.correct(task, Rollout(reply=reply(task))) for task in tasks}


def tagged(text):
    return f"<answer>{text}</answer>"


async def test_a_rollout_is_scored_in_a_grader():
    _, [task, *_] = load()
    right = await play("reasoning-gym", tagged(task.answer), taskset_options={"limit": 1})
    wrong = await play("reasoning-gym", tagged(f"1{task.answer}"), taskset_options={"limit": 1})
    assert (right.reward, wrong.reward, right.info) == (1, 0, {"generator": "basic_arithmetic"})


@pytest.mark.parametrize(
    "form",
    [
        "Use <answer> tags. <answer>\n{}\n</answer> Done.",
        "<answer>7777</answer> No, wait. <answer>**{}**</answer>",
        "<think><answer>7777</answer></think>So it is \\boxed{{{}}}",
        "Final answer: {}.",
        "{}",
    ],
)
def test_a_right_answer_may_be_written_freely(form):
    assert marks("leg_counting", lambda task: form.format(task.answer)) == {True}


def test_a_grid_may_be_fenced_and_spaced():
    assert marks("mini_sudoku", lambda task: tagged(f"```\n{task.answer.replace(' ', '  ')}\n```")) == {True}


@pytest.mark.parametrize(
    ("generator", "answer"),
    [
        ("countdown", lambda task: f"({task.answer}) = {task.entry['metadata']['target']}".replace("*", "\u00d7")),
        ("puzzle24", lambda task: f"({task.answer})"),
        ("simple_integration", lambda task: task.answer.replace("**", "^") + " + 7"),
        ("number_sorting", lambda task: task.answer.replace("'", "")),
        ("coin_flip", lambda task: f"{float(task.answer):.4g}"),
        ("complex_arithmetic", lambda task: task.answer.replace(" ", "").replace(".0", "")),
        ("n_queens", lambda task: task.entry["metadata"]["valid_answers"][-1]),
        ("game_of_life_halting", lambda task: task.answer.lower()),
    ],
)
def test_a_right_answer_need_not_be_the_reference(generator, answer):
    assert marks(generator, lambda task: tagged(answer(task))) == {True}


def integral(task):
    return "integrate({integrand}, {variable})".format(**task.entry["metadata"])


@pytest.mark.parametrize(
    ("generator", "answer"),
    [
        ("game_of_life_halting", lambda task: "maybe"),
        ("complex_arithmetic", lambda task: "nan"),
        ("coin_flip", lambda task: "0"),
        ("puzzle24", lambda task: "(1 + 1 + 1) * 8"),
        ("number_sorting", lambda task: re.sub(r"'[^']+'", "NaN", task.answer)),
        ("simple_integration", integral),
    ],
)
def test_what_the_package_pays_in_full_for_nothing_scores_0(generator, answer):
    taskset, tasks = load(generators=generator)
    theirs = taskset._generators[generator]._dataset
    assert any(theirs.score_answer(answer(task), task.entry) == 1 for task in tasks)
    assert marks(generator, lambda task: tagged(answer(task))) == {False}


@pytest.mark.parametrize("answer", ["", "x", "1 2 3"])
@pytest.mark.parametrize("generator", ["countdown", "prime_factorization", "sentence_reordering"])
def test_nonsense_is_0_and_not_an_error(generator, answer):
    assert marks(generator, lambda task: tagged(answer)) == {False}


EVALUATING = [
    name
    for name, (dataset, _) in importlib.import_module("envserver.tasksets._games.reasoning_gym").DATASETS.items()
    if re.search(r"\b(eval|exec|parse_expr|sympify)\(", inspect.getsource(dataset.score_answer))
]


def test_no_answer_is_run_as_python(tmp_path):
    assert len(EVALUATING) == 10
    for generator in EVALUATING:
        assert marks(generator, lambda task: tagged(f"open({str(tmp_path / 'ran')!r}, 'w').close()")) == {False}
    assert not list(tmp_path.iterdir())


def test_tasks_depend_on_the_seed_alone():
    def prompts(**options):
        random.seed()
        return [task.prompt for task in load(generators="list-functions,countdown", **options)[1]]

    assert prompts() == prompts(size=8)[:6]
    assert not set(prompts()) & set(prompts(seed=1))


def test_a_generators_options_are_read_from_text():
    _, tasks = load(generators="countdown", options={"countdown": {"min-numbers": "3", "max-numbers": "3"}})
    assert {len(task.entry["metadata"]["numbers"]) for task in tasks} == {3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generators": "count_down"}, "did you mean 'countdown'"),
        ({"generators": "propositional_logic"}, "repeating a premise"),
        ({"options": {"sudoku": {}}}, "not among the generators"),
        ({"options": {"countdown": {"numbers": 3}}}, "unknown option 'numbers'; choose from: min_numbers"),
        ({"options": {"countdown": {"max_numbers": 1}}}, "countdown: max_numbers must be"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        load(**options)


def test_a_generator_that_writes_to_the_terminal_is_kept_quiet(capsys):
    assert marks("bf", lambda task: tagged(task.answer)) == {True}
    assert not capsys.readouterr().out
