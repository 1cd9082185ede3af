"""Sums over finished rollouts, since the start and over the last seconds."""

from collections import Counter, deque

from envserver.protocol.status import STAGES, Outcome, Totals

ASKED_FOR = ("StaleRollout", "DeadlineExceeded")
"""Errors that come from a trainer's own limits, and show no fault."""
_RECENT_TICKS = 30
_WINDOW = 100
_CLUSTER_ERRORS, _CLUSTER_SHARE = 5, 0.1
_CLUSTER_LASTS = 600.0
"""Seconds after a taskset's last error for which it is still reported."""


class ErrorWindow:
    """Keeps a taskset's latest endings, to tell when errors cluster on it."""

    def __init__(self) -> None:
        self._errors: deque[str | None] = deque(maxlen=_WINDOW)
        self._messages: dict[str, str] = {}
        self._last_error_at = 0.0
        self._is_clustered = False

    def add(self, outcome: Outcome, now: float) -> None:
        error = None if outcome.error in ASKED_FOR else outcome.error or outcome.floored
        self._errors.append(error)
        if error:
            self._messages[error], self._last_error_at = outcome.message, now

    def cluster(self, now: float) -> str | None:
        """Describes the errors if there are too many. That lasts until they have halved, so it does not flicker."""
        counts, ended = Counter(filter(None, self._errors)), len(self._errors)
        least = max(_CLUSTER_ERRORS, _CLUSTER_SHARE * ended) / (2 if self._is_clustered else 1)
        self._is_clustered = counts.total() >= least and now - self._last_error_at < _CLUSTER_LASTS
        if not self._is_clustered:
            return None
        [(error, _)] = counts.most_common(1)
        return f"{counts.total()} of its last {ended} rollouts failed ({error}: {self._messages[error]})"


class Tally:
    def __init__(self) -> None:
        self.tasksets: dict[str, Totals] = {}
        self.windows: dict[str, ErrorWindow] = {}
        self.workers_lost = 0
        self.uptime = 0.0
        self._history: deque[tuple[float, Totals]] = deque([(0.0, _blank())], maxlen=_RECENT_TICKS)

    def add(self, taskset: str, outcomes: list[Outcome]) -> None:
        totals = self.tasksets.get(taskset) or self.tasksets.setdefault(taskset, _blank())
        seconds = totals.seconds
        window = self.windows.get(taskset) or self.windows.setdefault(taskset, ErrorWindow())
        for outcome in outcomes:
            window.add(outcome, self.uptime)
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
