"""Runs a taskset's rewards and metrics, and lets nothing but finite numbers through."""

import asyncio
import math
import reprlib
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import structlog

from envserver.protocol.output import POLICY
from envserver.workers.authoring.decorators import Marked, marked
from envserver.workers.authoring.rollout import Rollout, record_of
from envserver.workers.authoring.taskset import Task, Taskset, is_agent
from envserver.workers.errors import RolloutFault, ScoringError
from envserver.workers.scoring.grader_pool import Graders
from envserver.workers.timing.time_limit import TimeLimit
from envserver.workers.user_code import Blame

log = structlog.get_logger()

_TIMED_OUT = object()


@dataclass(slots=True)
class Score:
    reward: float = 0.0
    """What every agent gets."""
    metrics: dict[str, float] = field(default_factory=dict)
    by_agent: dict[str, float] | None = None
    """What each agent gets besides."""

    def add(self, other: "Score") -> None:
        self.reward = _number("the weighted sum", self.reward + other.reward)
        self.metrics |= other.metrics
        for agent, reward in (other.by_agent or {}).items():
            self.add_for(agent, reward)

    def add_for(self, agent: str, reward: float) -> None:
        self.by_agent = self.by_agent or {}
        self.by_agent[agent] = _number("the weighted sum", self.by_agent.get(agent, 0.0) + reward)

    def rewards(self, agents: Iterable[str]) -> dict[str, float]:
        own = self.by_agent or {}
        return {agent: _number("the weighted sum", self.reward + own.get(agent, 0.0)) for agent in agents}


class Rubric:
    """One taskset's scoring methods."""

    def __init__(self, taskset: Taskset[Any, Any], timeout: float, agents: tuple[str, ...] = (POLICY,)) -> None:
        self._agents = agents
        self._single = marked(taskset, "reward", "metric")
        self._group = marked(taskset, "group_reward")
        self._timeout = timeout
        self._calls: set[tuple[int, str]] = set()
        self.scores_groups = bool(self._group)
        self.has_rewards = self.scores_groups or any(scorer.mark.role == "reward" for scorer in self._single)
        self.plain_methods = [scorer.method for scorer in self._single + self._group if not scorer.is_async]

    def running(self, rollout: Rollout) -> list[str]:
        """Name the rewards and metrics that have yet to answer for this rollout."""
        return [f"{each.mark.role} {each.name}" for each in self._single if (id(rollout), each.name) in self._calls]

    async def score(self, task: Task, rollout: Rollout, graders: Graders) -> Score:
        if len(self._single) == 1:
            score = await self._part(self._single[0], task, rollout, graders)
            _number("the weighted sum", score.reward)
            return score
        total = Score()
        for part in await _concurrently([self._part(scorer, task, rollout, graders) for scorer in self._single]):
            total.add(part)
        return total

    async def score_group(self, task: Task, rollouts: list[Rollout], graders: Graders) -> list[Score]:
        if len(rollouts) < 2:
            raise ScoringError("a group reward needs two rollouts, and the others in this group failed")
        totals = [Score() for _ in rollouts]
        for parts in await _concurrently([self._group_part(scorer, task, rollouts, graders) for scorer in self._group]):
            for total, part in zip(totals, parts, strict=True):
                total.add(part)
        return totals

    async def _part(self, scorer: Marked, task: Task, rollout: Rollout, graders: Graders) -> Score:
        if scorer.mark.role == "metric":
            return Score(metrics=await self._measure(scorer, task, rollout, graders))
        value = await self._call(scorer, task, rollout, graders)
        if value is _TIMED_OUT:
            score = self._weighted(scorer, scorer.mark.on_timeout, rollout)
            score.metrics[f"{scorer.name}_timed_out"] = 1.0
            return score
        return self._weighted(scorer, value, rollout)

    async def _measure(self, scorer: Marked, task: Task, rollout: Rollout, graders: Graders) -> dict[str, float]:
        try:
            value = await self._call(scorer, task, rollout, graders)
            values = value if isinstance(value, Mapping) else {scorer.name: value}
            return {str(name): _number(scorer.name, number) for name, number in values.items()}
        except RolloutFault as fault:  # the reward does not depend on it, so the rollout is kept
            log.warning("metric failed", rollout=rollout.id, error=str(fault))
            return {f"{scorer.name}_failed": 1.0}

    async def _group_part(self, scorer: Marked, task: Task, rollouts: list[Rollout], graders: Graders) -> list[Score]:
        values = await self._call(scorer, task, list(rollouts), graders)
        if not isinstance(values, Iterable) or isinstance(values, Mapping | set):
            raise ScoringError(f"{scorer.name} gave {reprlib.repr(values)}, not a list with one score per rollout")
        values = list(values)
        if len(values) != len(rollouts):
            raise ScoringError(f"{scorer.name} gave {len(values)} scores for {len(rollouts)} rollouts")
        return [self._weighted(scorer, value, rollout) for value, rollout in zip(values, rollouts, strict=True)]

    async def _call(self, scorer: Marked, task: Task, given: Rollout | list[Rollout], graders: Graders) -> Any:
        timeout = scorer.mark.timeout or self._timeout
        self._calls.add(call := (id(given), scorer.name))
        try:
            if not scorer.is_async:
                return await graders.call(scorer.method, task, given, timeout)
            async with TimeLimit(timeout) as limit:
                with Blame(ScoringError, scorer.name):
                    value = await scorer.method(task, given)
            if limit.has_fired:  # a bare `except` took the time-out for a failure, and made a score up
                raise TimeoutError
            return value
        except TimeoutError:
            if scorer.mark.on_timeout is not None:
                return _TIMED_OUT
            raise ScoringError(f"{scorer.name} did not finish in {timeout:g} s") from None
        finally:
            self._calls.discard(call)

    def _weighted(self, scorer: Marked, value: Any, rollout: Rollout) -> Score:
        weight = scorer.mark.weight
        if type(value) is float or not isinstance(value, Mapping):
            number = _number(scorer.name, value)
            return Score(number * weight, {scorer.name: number})
        playing = {turn.agent for turn, _ in record_of(rollout).turns}
        if not (value and value.keys() >= playing and all(is_agent(name, self._agents) for name in value)):
            wanted = f"a finite number, or one for each of {', '.join(sorted(playing.union(self._agents)))}"
            raise ScoringError(f"{scorer.name} gave {reprlib.repr(value)}, not {wanted}")
        numbers = {agent: _number(scorer.name, number) for agent, number in value.items()}
        metrics = {scorer.name: sum(number / len(numbers) for number in numbers.values())}
        metrics |= {f"{scorer.name}/{agent}": number for agent, number in numbers.items()}
        return Score(0.0, metrics, {agent: number * weight for agent, number in numbers.items()})


def _number(source: str, value: Any) -> float:
    if type(value) is float and value - value == 0:  # finite
        return value
    try:
        number = float(value) if hasattr(value, "__float__") else math.nan
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ScoringError(f"{source} gave {reprlib.repr(value)}, not a finite number")
    return number


async def _concurrently(calls: list[Awaitable[Any]]) -> list[Any]:
    """Await the calls together, and return their results in order. The first failure cancels the rest."""
    if len(calls) == 1:
        return [await calls[0]]
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        raise
