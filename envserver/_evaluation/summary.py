"""Sums up an evaluation's rollouts: mean reward, pass@k, metrics and errors."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection

from msgspec import Struct

from envserver.protocol.output import POLICY, RolloutError, Turn


class _Calls(Struct, gc=False):
    turns: list[Turn]


class ResultRow(Struct, gc=False):
    """The fields of a line of results that the summary and resuming need."""

    rollout_id: str
    group_id: str
    example_id: int
    reward: float | None
    metrics: dict[str, float]
    is_truncated: bool
    error: RolloutError | None
    rewards: dict[str, float] = {}
    untrained: dict[str, _Calls] = {}


class ErrorCount(Struct):
    count: int
    sample: str


class AgentSummary(Struct):
    reward: float | None
    reward_standard_error: float | None
    pass_at_k: dict[int, float]


class TokenUse(Struct):
    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Summary(Struct, kw_only=True):
    tasks: int
    rollouts: int
    scored: int
    reward: float | None
    """The mean over tasks of each task's mean over its scored rollouts."""
    reward_standard_error: float | None
    pass_at_k: dict[int, float]
    error_rate: float | None
    truncation_rate: float | None
    metrics: dict[str, float]
    errors: dict[str, ErrorCount]
    agents: dict[str, AgentSummary] = {}
    """The trained agents, if the taskset names them. `reward` is then their mean."""
    untrained: dict[str, TokenUse] = {}


class ResultTally:
    def __init__(self) -> None:
        self.rollouts = self.scored = self._truncated = 0
        self._rewards: dict[int, list[float]] = {}
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)
        self._errors: dict[str, ErrorCount] = {}
        self._agents: dict[str, dict[int, list[float]]] = {}
        self._untrained: dict[str, TokenUse] = {}

    def add(self, row: ResultRow) -> None:
        self.rollouts += 1
        self._truncated += row.is_truncated
        rewards = self._rewards.setdefault(row.example_id, [])
        if row.error:
            self._errors.setdefault(row.error.type, ErrorCount(0, row.error.message)).count += 1
        if row.reward is not None:
            self.scored += 1
            rewards.append(row.reward)
            for name, value in row.metrics.items():
                self._metrics[name].append(value)
            if row.rewards.keys() != {POLICY}:
                for agent, reward in row.rewards.items():
                    self._agents.setdefault(agent, {}).setdefault(row.example_id, []).append(reward)
        for name, calls in row.untrained.items():
            use = self._untrained.setdefault(name, TokenUse())
            use.calls += len(calls.turns)
            use.prompt_tokens += sum(turn.usage.prompt_tokens for turn in calls.turns)
            use.completion_tokens += sum(turn.usage.completion_tokens for turn in calls.turns)

    def summary(self, pass_reward: float) -> Summary:
        overall = _summed_up(self._rewards, pass_reward)
        errors = sum(error.count for error in self._errors.values())
        return Summary(
            tasks=len(self._rewards),
            rollouts=self.rollouts,
            scored=self.scored,
            reward=overall.reward,
            reward_standard_error=overall.reward_standard_error,
            pass_at_k=overall.pass_at_k,
            error_rate=errors / self.rollouts if self.rollouts else None,
            truncation_rate=self._truncated / self.rollouts if self.rollouts else None,
            metrics={name: statistics.mean(values) for name, values in sorted(self._metrics.items())},
            errors=dict(sorted(self._errors.items(), key=lambda item: -item[1].count)),
            agents={name: _summed_up(rewards, pass_reward) for name, rewards in sorted(self._agents.items())},
            untrained=dict(sorted(self._untrained.items())),
        )


def _summed_up(rewards_by_task: dict[int, list[float]], pass_reward: float) -> AgentSummary:
    by_task = [rewards for rewards in rewards_by_task.values() if rewards]
    means = [statistics.mean(rewards) for rewards in by_task]
    return AgentSummary(
        reward=statistics.mean(means) if means else None,
        # Over tasks, since the rollouts of one task are not independent.
        reward_standard_error=statistics.stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None,
        pass_at_k=_pass_at_k(by_task, pass_reward),
    )


def _pass_at_k(by_task: Collection[list[float]], pass_reward: float) -> dict[int, float]:
    """Estimates pass@k without bias, as 1 - C(failed, k) / C(scored, k), over the tasks with k scored rollouts."""
    # Weights that are meant to sum to 1 may fall short by a rounding error.
    counts = [(len(rewards), sum(reward < pass_reward - 1e-9 for reward in rewards)) for rewards in by_task]
    most = max((scored for scored, _ in counts), default=0)
    return {
        k: statistics.fmean(1 - math.comb(failed, k) / math.comb(scored, k) for scored, failed in counts if scored >= k)
        for k in range(1, most + 1)
        if k == most or k.bit_count() == 1
    }
