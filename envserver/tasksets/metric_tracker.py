"""Find the anomalies in a product funnel's daily figures, with analysis tools."""

import datetime
import json
import re
import statistics
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, field_validator

from envserver import Player, Rollout, State, Task, Taskset, TasksetConfig, Toolset, metric, reward, stop
from envserver.tasksets._games.metric_funnel import (
    RATES,
    SOURCES,
    STEPS,
    THRESHOLD,
    Anomaly,
    Density,
    Direction,
    Scenario,
)

_NAMED = {
    "easy_single_spike": Scenario(11, "rate_spike", "low"),
    "medium_mixed_pair": Scenario(23, "mixed", "medium"),
    "hard_mixed_multi": Scenario(37, "mixed", "high"),
}
_DENSITIES: tuple[Density, ...] = ("low", "medium", "high")
_BRIEF = """\
You are an analyst at an online shop. Find every anomaly in its funnel from {first} to {last}.

Each day, visits is the sum of three sources: {sources}. The funnel is {steps}. The rates of conversion from each step \
to the next are {rates}.

There are two kinds of anomaly:
- A source's count that is {threshold:.0%} or more from that source's median for the same day of the week.
- A rate that is {threshold:.0%} or more from that rate's median over all days, relative to the median.

The funnel's own counts follow from the sources and the rates, so they are never anomalies.

Study the figures with the tools, then call submit once, with a row for each anomaly. A missed row and a wrong row \
both lower your score."""


def _as_name(text: Any) -> Any:
    """Normalise a metric's name, so that `Cart rate` becomes `cart_rate`."""
    return re.sub(r"[\s-]+", "_", text.strip().lower()) if isinstance(text, str) else text


Name = Annotated[str, BeforeValidator(_as_name)]


class Finding(BaseModel):
    date: datetime.date
    metric: Name
    direction: Annotated[Direction, BeforeValidator(_as_name)]


class FunnelTask(Task):
    scenario: Scenario
    answer: list[Anomaly]


class FunnelConfig(TasksetConfig):
    tasks: tuple[str, ...] = ()
    """Only these: easy_single_spike, medium_mixed_pair, hard_mixed_multi, or seed_N for any whole number N."""
    size: NonNegativeInt = 1000
    """How many generated tasks follow the three named ones."""
    seed: NonNegativeInt = 1000
    """The first generated task's seed. The others count up from it."""

    @field_validator("tasks")
    @classmethod
    def _known(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            _scenario(name)
        return names


class FunnelState(State):
    submitted: list[Anomaly] | None = None


class Analytics(Toolset):
    async def setup_task(self, task: FunnelTask, rollout: Rollout) -> None:
        self.dates, self.figures = task.scenario.dates(), task.scenario.figures()

    async def daily_values(self, metric: Name) -> dict[str, float]:
        """One metric's value on each day.

        Args:
            metric: A source, a step of the funnel, or a rate.
        """
        return {f"{date} {date:%a}": value for date, value in zip(self.dates, self._values(metric), strict=True)}

    async def day_report(self, date: datetime.date) -> dict[str, float]:
        """Every metric's value on one day."""
        return {name: values[self._day(date)] for name, values in self.figures.items()}

    async def largest_deviations(
        self, metric: Name, baseline: Literal["median", "weekday_median"], count: Annotated[int, Field(ge=1)] = 5
    ) -> list[dict[str, Any]]:
        """The days on which a metric is furthest from a baseline. A change of 0.1 is 10% above it.

        Args:
            metric: A source, a step of the funnel, or a rate.
            baseline: The median over all days, or over those on the same day of the week.
            count: How many days to list.
        """
        values, rows = self._values(metric), list[dict[str, Any]]()
        for day, (date, value) in enumerate(zip(self.dates, values, strict=True)):
            usual = statistics.median(values if baseline == "median" else values[day % 7 :: 7])
            rows.append({"date": str(date), "value": value, "baseline": usual, "change": round(value / usual - 1, 3)})
        return sorted(rows, key=lambda row: -abs(row["change"]))[:count]

    async def submit(self, rollout: Rollout[FunnelState], anomalies: list[Finding]) -> str:
        """Hand in all of the anomalies that you found. This ends the task."""
        if rollout.state.submitted is not None:
            raise ValueError("you have already submitted")
        for finding in anomalies:
            self._day(finding.date)
            self._values(finding.metric)
        rollout.state.submitted = [Anomaly(str(row.date), row.metric, row.direction) for row in anomalies]
        return "Submitted."

    def _values(self, metric: str) -> list[float]:
        if metric not in self.figures:
            raise ValueError(f"there is no metric {metric!r}; choose from: {', '.join(self.figures)}")
        return self.figures[metric]

    def _day(self, date: datetime.date) -> int:
        if date not in self.dates:
            raise ValueError(f"{date} is not between {self.dates[0]} and {self.dates[-1]}")
        return self.dates.index(date)


class MetricTracker(Taskset[FunnelTask, FunnelConfig]):
    """Find the anomalies planted in a product funnel, with analysis tools. Needs no download."""

    state = FunnelState
    toolsets = (Analytics,)

    def load_tasks(self) -> Iterator[FunnelTask]:
        yield from map(_task, self.config.tasks or _NAMED)
        if not self.config.tasks:
            yield from (_task(f"seed_{self.config.seed + number}") for number in range(self.config.size))

    @stop
    async def submitted(self, task: FunnelTask, rollout: Rollout[FunnelState]) -> bool:
        return rollout.state.submitted is not None

    @reward
    async def f1(self, task: FunnelTask, rollout: Rollout[FunnelState]) -> float:
        """Score the submitted anomalies by the harmonic mean of precision and recall."""
        rows = set(rollout.state.submitted or ())
        return 2 * len(rows.intersection(task.answer)) / (len(rows) + len(task.answer))

    @metric
    async def accuracy(self, task: FunnelTask, rollout: Rollout[FunnelState]) -> dict[str, float]:
        rows = set(rollout.state.submitted or ())
        right = len(rows.intersection(task.answer))
        return {"precision": right / max(len(rows), 1), "recall": right / len(task.answer)}

    async def solve(self, task: FunnelTask, player: Player) -> None:
        """Solve the task with the tools alone, which also shows that the prompt and the answer agree."""
        found = []
        for name in (*SOURCES, *RATES):
            question = {"metric": name, "baseline": "median" if name in RATES else "weekday_median"}
            found += [
                {"date": row["date"], "metric": name, "direction": "spike" if row["change"] > 0 else "drop"}
                for row in json.loads(await player.call("largest_deviations", question))
                if abs(row["change"]) >= THRESHOLD
            ]
        await player.call("submit", {"anomalies": found})


def _scenario(name: str) -> Scenario:
    if generated := re.fullmatch(r"seed_([0-9]+)", name):
        seed = int(generated[1])
        return Scenario(seed, "mixed" if seed % 4 else "rate_spike", _DENSITIES[seed % 3])
    if name not in _NAMED:
        raise ValueError(f"unknown task {name!r}; choose from: {', '.join(_NAMED)}, or seed_N for any whole number N")
    return _NAMED[name]


def _task(name: str) -> FunnelTask:
    scenario = _scenario(name)
    first, *_, last = scenario.dates()
    metrics = {"sources": ", ".join(SOURCES), "steps": " > ".join(STEPS), "rates": ", ".join(RATES)}
    prompt = _BRIEF.format(first=first, last=last, threshold=THRESHOLD, **metrics)
    return FunnelTask(prompt=prompt, scenario=scenario, answer=scenario.anomalies(), info={"task_id": name})
