import itertools
import math
import statistics

import pytest

from envserver._cli.eval_tables import summary_table
from envserver._evaluation.plan import choose_examples
from envserver._evaluation.summary import ResultRow, ResultTally
from envserver.protocol.output import RolloutError


def summarise(*tasks, pass_reward=1.0):
    tally = ResultTally()
    for example, rewards in enumerate(tasks):
        for reward in rewards:
            error = RolloutError("SandboxError", "[red]\x1b[2J\nno", "setup") if reward is None else None
            tally.add(ResultRow("g-0", "g", example, reward, {"m": reward or 0.0}, reward == 0, error))
    return tally.summary(pass_reward)


def test_unscored_rollouts_are_left_out_of_the_means():
    summary = summarise([1.0, None], [0.0, 1.0], [None, None])
    assert (summary.tasks, summary.rollouts, summary.scored) == (3, 6, 3)
    assert (summary.reward, summary.reward_standard_error) == (0.75, pytest.approx(0.25))
    assert (summary.error_rate, summary.truncation_rate) == (3 / 6, 1 / 6)
    assert summary.metrics == {"m": pytest.approx(2 / 3)}
    assert summary.pass_at_k == {1: 0.75, 2: 1.0}


def test_more_rollouts_of_the_same_tasks_do_not_shrink_the_standard_error():
    assert summarise([0.0] * 50, [1.0] * 50).reward_standard_error == pytest.approx(math.sqrt(0.5) / math.sqrt(2))


def test_pass_at_k_is_the_mean_over_every_draw_of_k():
    tasks = [[1, 0, 0, 0.5, 0], [0, 0, 0, 0, 0], [1, 1, 0, 0, 1]]
    draws = {k: [max(draw) == 1 for task in tasks for draw in itertools.combinations(task, k)] for k in (1, 2, 4, 5)}
    assert summarise(*tasks).pass_at_k == pytest.approx({k: statistics.mean(passed) for k, passed in draws.items()})


def test_what_counts_as_a_pass():
    assert summarise([0.7 + 0.2 + 0.1]).pass_at_k == {1: 1}
    assert summarise([0.5], [0.4], pass_reward=0.5).pass_at_k == {1: 0.5}


@pytest.mark.parametrize("tasks", [[], [[None]]])
def test_nothing_scored_is_no_reward(tasks):
    summary = summarise(*tasks)
    assert (summary.reward, summary.reward_standard_error, summary.pass_at_k) == (None, None, {})


def test_an_errors_text_stays_text():
    assert r"1 x [red]\x1b[2J no" in summary_table(summarise([None]), "t", "m")


def test_a_shuffle_is_seeded_exact_and_then_sliced():
    everything = choose_examples(100, -1, seed=1)
    assert sorted(everything) == list(range(100)) != everything != choose_examples(100, -1, seed=2)
    assert choose_examples(100, 7, seed=1) == everything[:7]
    assert choose_examples(100, 7, seed=1, left_out=everything[:2]) == everything[2:7]
    assert list(choose_examples(3, 7, seed=None)) == [0, 1, 2]
