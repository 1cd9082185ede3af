"""Estimates how long the engine usually takes for a call, from the calls that it has answered."""

import math

from envserver.protocol.output import Usage

_FIRST_GUESS = 0.002
"""Seconds for a token. It is quicker than real engines, so that a stall is seen as one before anything is known."""
_OVERHEAD = 4
"""What a call costs besides its tokens, in sampled tokens."""
_READ_PER_SAMPLED = 256
"""How many prompt tokens an engine reads in the time that it samples one."""
_USUAL_SPREAD = 2.0
"""A call that takes up to this many times the usual time has not stalled."""


def size_of(usage: Usage) -> float:
    """Return the work of a call, in sampled tokens."""
    return _OVERHEAD + usage.completion_tokens + usage.prompt_tokens / _READ_PER_SAMPLED


class Pace:
    """Follows the seconds that a token takes. It learns only from calls that did not overlap, so that a stall counts
    once however many calls it holds up, and one call can at most double the estimate."""

    __slots__ = ("_largest", "_learnt_at", "_per_token")

    def __init__(self) -> None:
        self._per_token = _FIRST_GUESS
        self._learnt_at = -math.inf
        self._largest = 0.0

    @property
    def longest_call(self) -> float:
        """The usual seconds for the largest of the last thousand or so calls."""
        return self.seconds(self._largest)

    def seconds(self, tokens: float) -> float:
        return tokens * self._per_token

    def charge(self, size: float, seconds: float) -> float:
        """Return how much of a call's real time its tokens account for."""
        usual = self.seconds(size)
        return seconds if seconds <= _USUAL_SPREAD * usual else usual

    def learn(self, size: float, began: float, ended: float) -> None:
        self._largest = max(size, self._largest * 0.999)
        if began >= self._learnt_at and ended > began:
            self._learnt_at = ended
            self._per_token *= math.sqrt(min(4.0, max(1 / 16, (ended - began) / self.seconds(size))))
