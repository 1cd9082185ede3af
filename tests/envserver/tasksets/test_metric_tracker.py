import json
import re
import statistics

import pytest

from envserver import ConfigError
from envserver.tasksets._games.metric_funnel import RATES, SOURCES
from envserver.tasksets.metric_tracker import FunnelConfig, MetricTracker
from tests.support.engine import Say, StandIn
from tests.support.rollouts import worker
from tests.support.tools import play, results

EASY = [("2025-06-23", "checkout_rate", "spike"), ("2025-06-23", "view_rate", "spike")]


def tasks(**options):
    return list(MetricTracker(FunnelConfig.parse(options)).load_tasks())


def rows(anomalies):
    return [dict(zip(("date", "metric", "direction"), anomaly, strict=True)) for anomaly in anomalies]


def analyst(choose):
    """Knows what the model is sent and nothing else. It reads the raw figures, and submits what `choose` picks."""

    def script(body):
        brief, *rest = (message["content"] for message in body["messages"])
        names = list(dict.fromkeys(re.findall(r"\w+_(?:visits|rate)", brief)))
        if not rest:
            return Say(tool_calls=[("daily_values", {"metric": name}) for name in names])
        found = [row for name, text in zip(names, rest[1:], strict=True) for row in choose(name, json.loads(text))]
        return Say(tool_calls=[("submit", {"anomalies": rows(found)})])

    return script


def by_the_rule(name, series):
    for day, value in series.items():
        peers = [other for when, other in series.items() if name.endswith("rate") or when[-3:] == day[-3:]]
        if abs(change := value / statistics.median(peers) - 1) >= 0.25:
            yield day[:10], name, "spike" if change > 0 else "drop"


def everything(name, series):
    return [(day[:10], name, direction) for day in series for direction in ("spike", "drop")]


def every_day_the_way_it_leans(name, series):
    usual = statistics.median(series.values())
    return [(day[:10], name, "spike" if value > usual else "drop") for day, value in series.items()]


async def outputs(choose, count):
    with StandIn(analyst(choose), token_ids=False) as engine:
        async with worker("metric-tracker", engine.url, {"limit": count}) as run:
            return [(await run(number))[0] for number in range(count)]


async def test_an_analyst_with_the_tools_alone_is_right_on_the_named_tasks_and_200_seeds():
    played = await outputs(by_the_rule, 203)
    assert len({output.info["task_id"] for output in played}) == 203
    assert {(out.reward, out.metrics["precision"], out.metrics["recall"]) for out in played} == {(1, 1, 1)}
    assert {output.stop_condition for output in played} == {"submitted"}


@pytest.mark.parametrize("choose", [everything, every_day_the_way_it_leans])
async def test_submitting_every_row_scores_under_a_tenth(choose):
    for output in await outputs(choose, 4):
        assert output.metrics["recall"] > 0
        assert 0 < output.reward < 0.1


def test_the_named_tasks():
    easy, medium, hard = tasks(size=0)
    assert [
        (task.info["task_id"], *vars(task.scenario).values(), len(task.answer)) for task in (easy, medium, hard)
    ] == [
        ("easy_single_spike", 11, "rate_spike", "low", 2),
        ("medium_mixed_pair", 23, "mixed", "medium", 3),
        ("hard_mixed_multi", 37, "mixed", "high", 4),
    ]
    assert all(row.metric in RATES and row.direction == "spike" for row in easy.answer)
    for task in (medium, hard):
        assert {row.metric in SOURCES for row in task.answer} == {True, False}
    assert easy.answer == EASY


def test_a_task_is_the_same_however_it_is_chosen():
    assert tasks(tasks="seed_1002, hard_mixed_multi") == [tasks(size=3)[5], tasks(size=0)[2]]


def test_an_unknown_task_is_refused_by_name():
    with pytest.raises(ConfigError, match=r"unknown task 'easy_spike'; choose from: easy_single_spike"):
        tasks(tasks="seed_4,easy_spike")


async def submit(*submissions):
    calls = [[("submit", {"anomalies": rows(anomalies)}) for anomalies in turn] for turn in submissions]
    return await play("metric-tracker", *calls, taskset_options={"tasks": "easy_single_spike"})


@pytest.mark.parametrize(
    ("anomalies", "f1", "precision", "recall"),
    [
        ([], 0, 0, 0),
        ([EASY[0]] * 3, 2 / 3, 1, 0.5),
        ([EASY[0], (*EASY[1][:2], "drop")], 0.5, 0.5, 0.5),
        ([*EASY, (EASY[0][0], "purchases", "spike")], 0.8, 2 / 3, 1),
        ([(date, metric.replace("_", " ").title(), " SPIKE") for date, metric, _ in EASY[::-1]], 1, 1, 1),
    ],
)
async def test_rows_are_matched_exactly_however_they_are_written(anomalies, f1, precision, recall):
    output = await submit([anomalies])
    assert output.metrics == pytest.approx({"f1": f1, "precision": precision, "recall": recall})


async def test_only_the_first_submission_counts_and_it_gives_nothing_away():
    wrong, right = await submit([[], EASY]), await submit([EASY])
    assert (wrong.reward, right.reward) == (0, 1)
    assert not any(date in str([right.prompt, right.oai_tools]) for date, _, _ in EASY)


async def test_a_row_that_cannot_exist_is_handed_back():
    output = await submit([[(EASY[0][0], "revenue", "drop")]], [[("1999-01-01", *EASY[0][1:])]], [EASY])
    assert "there is no metric 'revenue'" in results(output)[0]
    assert "1999-01-01 is not between" in results(output)[1]
    assert output.reward == 1


async def test_a_days_figures_add_up():
    output = await play("metric-tracker", [("day_report", {"date": EASY[0][0]})], taskset_options={"limit": 1})
    day = json.loads(results(output)[0])
    assert day["visits"] == sum(day[source] for source in SOURCES)
    assert day["cart_rate"] == round(day["carts"] / day["product_views"], 4)
