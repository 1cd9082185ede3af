"""The plots, the search, the lists of tasks and the comparison, on a run whose figures are known."""

import itertools
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envserver._viewer import curves, search
from envserver._viewer.overview import figures
from envserver._viewer.selection import Scope, Selection, select
from envserver._viewer.tasks import TasksQuery, tasks
from tests.envserver.viewer.runs import line, training_lines
from tests.envserver.viewer.test_reading import indexed


def test_each_taskset_has_its_own_curves(training):
    sums, words = training.get("curves")["curves"]
    assert (sums["taskset"], sums["versions"], sums["rollouts"]) == ("sums", [0, 1, 2, 3], [8, 8, 8, 9])
    assert sums["values"] == {
        "reward": [0.375, 0.375, 0.625, 0.625],
        "tokens": [7] * 4,
        "truncated": [0] * 4,
        "errors": [0, 0, 0, 1 / 9],
    }
    assert sums["reward_errors"][0] == pytest.approx(statistics.stdev([1, 0, 0, 0.5]) / 2)
    assert words["reward_errors"] == [None] * 4
    assert words["values"] == {
        "reward": [0] * 4,
        "tokens": [10, 20, 30, 40],
        "truncated": [0, 0, 0, 1],
        "errors": [0] * 4,
    }
    (chosen,) = training.get("curves", taskset="sums", max_version=2, metric="effort", min_metric=2)["curves"]
    assert (chosen["values"]["metric"], chosen["values"]["matching"]) == ([0.5, 1.5, 2.5], [0, 0.5, 1])


def test_many_versions_share_points(tmp_path):
    index = indexed(tmp_path, b"".join(line(at, policy_version=10 + at, reward=at) for at in range(250)))
    found = curves.curves(index, Selection())
    assert (found.versions_per_point, found.curves[0].versions[:2]) == (3, [10, 13])
    assert found.curves[0].values["reward"][:2] == [1, 4]


def test_tasks_with_the_same_id_stay_apart(training, tmp_path):
    assert training.get("run")["figures"]["tasks"] == 5
    assert training.get("run")["figures"]["reward"] == (1 + 0 + 0.5 + 0.5 + 0) / 5
    assert training.get("run", taskset="words")["figures"]["rollouts"] == 9
    assert training.get("group", id=training.ids(taskset="words")[0])["size"] == 2
    inline = [line(at, inline_task={"prompt": text}, example_id=0) for at, text in enumerate("aab")]
    assert figures(indexed(tmp_path, b"".join([*inline, line(3)])), Scope()).tasks == 3


@pytest.mark.parametrize(
    ("query", "listed"),
    [
        ({"kind": "always"}, [("sums", 0)]),
        ({"kind": "never"}, [("sums", 1), ("words", 0)]),
        ({"kind": "never", "solved": 0}, []),
        ({"kind": "jumped"}, [("sums", 2)]),
        ({"kind": "always", "min_version": 2}, [("sums", 0), ("sums", 2)]),
        ({"kind": "jumped", "taskset": "unknown"}, []),
    ],
)
def test_lists_of_tasks(training, query, listed):
    assert [(row["taskset"], row["task"]) for row in training.get("tasks", **query)["rows"]] == listed


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 3), st.sampled_from([0.0, 1.0])), max_size=30))
def test_a_task_has_jumped_if_some_version_splits_its_rewards_by_half(tmp_path, seen):
    lines = (line(at, example_id=task, policy_version=v, reward=got) for at, (task, v, got) in enumerate(seen))
    rises = {}
    for task, split in itertools.product(range(2), range(4)):
        before, after = ([got for t, v, got in seen if t == task and (v >= split) == late] for late in (False, True))
        if min(len(before), len(after)) >= 2 and statistics.fmean(after) - statistics.fmean(before) >= 0.499999:
            rises[task, split] = pytest.approx((statistics.fmean(before), statistics.fmean(after)))
    index = indexed(tmp_path, b"".join(lines))
    index.entries["version"] = [version for _, version, _ in seen]
    rows = tasks(index, TasksQuery(kind="jumped"), 1).rows
    assert sorted(row.task for row in rows) == sorted({task for task, _ in rises})
    assert all(rises[row.task, row.jump.version] == (row.jump.before, row.jump.after) for row in rows)


@pytest.mark.parametrize(
    ("query", "count"),
    [
        ({"text": "tRiCk"}, 42),
        ({"text": "trick", "within": "replies"}, 4),
        ({"text": '"É"'}, 4),
        ({"text": "assistant"}, 0),
        ({"text": "gone", "taskset": "sums"}, 1),
        ({"metric": "effort", "min_metric": 3, "max_metric": 3}, 8),
        ({"metric": "unknown", "max_metric": 3}, 0),
        ({"min_version": 3, "only": "failed"}, 2),
    ],
)
def test_text_metrics_and_versions_filter(training, query, count):
    assert training.get("table", **query)["matching"] == count


def test_a_search_goes_in_steps_and_starts_again_on_a_new_file(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_STEP_ROWS", 30)
    monkeypatch.setattr(search, "time", type("Clock", (), {"monotonic": itertools.count().__next__}))
    index, trick = indexed(tmp_path, b"".join(training_lines())), Selection(text="a trick")
    steps = [select(index, trick, search_seconds=2) for _ in range(2)]
    assert [(int(matches.sum()), left) for matches, left in steps] == [(2, 12), (4, 0)]
    index.path.write_bytes(b"".join(map(line, range(100, 130))))
    assert not select(index.caught_up(), trick, search_seconds=2)[0].any()


def test_two_runs_are_paired_by_task(training):
    found = training.get("comparison", change="better")
    sums, words = found["tasksets"]
    assert (sums["paired"], sums["better"], sums["worse"], sums["difference"]) == (4, 1, 0, 0.125)
    assert sums["error"] == pytest.approx(statistics.stdev([0, 0, 0.5, 0]) / 2)
    assert (words["paired"], words["unpaired"], words["difference"]) == (0, 1, None)
    assert [found["rows"][0][name] for name in ("task", "ours", "theirs", "our_rollouts")] == [2, 0.5, 0, 8]
    assert training.get("comparison", other=1)["tasksets"][0]["difference"] == -0.125
