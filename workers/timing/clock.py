"""The arithmetic of a time limit, as a state machine with no I/O: every method is given the time."""

import math


class Clock:
    """Counts the seconds since `start`, less the spans that were excused.

    Whose time a model call took is known only when it ends, so an open call is a hold: nothing after the oldest hold is
    counted yet.
    """

    __slots__ = ("_excused", "_excused_total", "_holds", "_started")

    def __init__(self) -> None:
        self._started = math.inf
        self._holds: list[float] = []
        self._excused: list[tuple[float, float]] = []  # in order, and apart
        self._excused_total = 0.0

    @property
    def is_held(self) -> bool:
        return bool(self._holds)

    def start(self, now: float) -> None:
        self._started = now

    def hold(self, now: float) -> None:
        """Put off counting from `now` on, until `release` is given the same time."""
        self._holds.append(now)

    def release(self, held_at: float) -> None:
        self._holds.remove(held_at)

    def excuse(self, since: float, until: float) -> None:
        """Leave a span that has passed out of the count. Spans may overlap, and may come in any order."""
        since = max(since, self._started)
        if until <= since:
            return
        later = []
        while self._excused and self._excused[-1][1] >= since:
            first, last = self._excused.pop()
            if first > until:
                later.append((first, last))
            else:
                self._excused_total -= last - first
                since, until = min(since, first), max(until, last)
        self._excused += [(since, until), *reversed(later)]
        self._excused_total += until - since

    def charged(self, now: float) -> float:
        """Return the seconds that have been counted for certain."""
        settled = self._holds[0] if self._holds else now
        if settled <= self._started:
            return 0.0
        seconds = settled - self._started - self._excused_total
        for first, last in reversed(self._excused):
            if last <= settled:
                break
            seconds += last - max(first, settled)
        return seconds
