"""Sums over finished rollouts, since the start and over the last seconds."""

from collections import deque

from envserver.protocol.status import STAGES, Outcome, Totals

_RECENT_TICKS = 30


class Tally:
    def __init__(self) -> None:
        self.tasksets: dict[str, Totals] = {}
        self.workers_lost = 0
        self.uptime = 0.0
        self._history: deque[tuple[float, Totals]] = deque([(0.0, _blank())], maxlen=_RECENT_TICKS)

    def add(self, taskset: str, outcomes: list[Outcome]) -> None:
        totals = self.tasksets.get(taskset) or self.tasksets.setdefault(taskset, _blank())
        seconds = totals.seconds
        for outcome in outcomes:
            totals.rollouts += 1
            totals.truncated += outcome.truncated
            totals.sampled_tokens += outcome.sampled_tokens
            if outcome.reward is not None:
                totals.scored += 1
                totals.reward_sum += outcome.reward
            if outcome.error:
                totals.errors[outcome.error] = totals.errors.get(outcome.error, 0) + 1
            seconds["setup"] += outcome.setup
            seconds["model"] += outcome.model
            seconds["harness"] += outcome.harness
            seconds["finalize"] += outcome.finalize
            seconds["score"] += outcome.score

    def tick(self, elapsed: float) -> None:
        self.uptime += elapsed
        self._history.append((self.uptime, self._overall()))

    def recent(self) -> tuple[Totals, float]:
        """Returns the totals of the last half minute or so, and the seconds that they cover."""
        then, before = self._history[0]
        return _combine(self._overall(), before, -1), self.uptime - then

    def _overall(self) -> Totals:
        overall = _blank()
        for totals in self.tasksets.values():
            overall = _combine(overall, totals, 1)
        return overall


def _blank() -> Totals:
    return Totals(seconds=dict.fromkeys(STAGES, 0.0))


def _combine(left: Totals, right: Totals, sign: int) -> Totals:
    errors = {name: left.errors.get(name, 0) + sign * right.errors.get(name, 0) for name in left.errors | right.errors}
    return Totals(
        left.rollouts + sign * right.rollouts,
        left.scored + sign * right.scored,
        left.reward_sum + sign * right.reward_sum,
        left.truncated + sign * right.truncated,
        left.sampled_tokens + sign * right.sampled_tokens,
        {name: count for name, count in errors.items() if count},
        {stage: left.seconds[stage] + sign * right.seconds[stage] for stage in STAGES},
    )
