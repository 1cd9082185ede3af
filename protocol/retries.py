"""Decides when an example whose group failed runs again, and when it is given up."""

import logging
from collections import Counter

from envserver.protocol.mix import Mix
from envserver.protocol.stream import Pick

_TRIES = 3

log = logging.getLogger("envserver")


class Retries:
    """Keeps failed examples pending until their taskset works again.

    An example runs again once another group of its taskset has been scored, and only the failures that follow such
    a success count against it. So an outage, however long, gives up nothing.
    """

    def __init__(self, mix: Mix, given_up: dict[Pick, str]) -> None:
        self.given_up = given_up
        self._mix = mix
        self._failures = Counter(dict.fromkeys(given_up, _TRIES))
        self._waiting: dict[str, dict[Pick, None]] = {}
        """By taskset, the examples that have failed since its last success, in order."""

    def scored(self, pick: Pick) -> None:
        self._failures.pop(pick, None)
        self.given_up.pop(pick, None)
        for waiting in self._waiting.pop(pick.taskset, ()):
            self._mix.retry(waiting)

    def failed(self, pick: Pick, error: str) -> None:
        waiting = self._waiting.setdefault(pick.taskset, {})
        if pick in waiting:  # a later pass drew it in the same outage, and it is pending already
            self._mix.done(pick)
            return
        self._failures[pick] += 1
        if self._failures[pick] < _TRIES:
            waiting[pick] = None
            return
        if pick not in self.given_up:
            log.warning("gave up example %d of %s after %d tries: %s", pick.example_id, pick.taskset, _TRIES, error)
        self.given_up[pick] = error
        self._mix.done(pick)
