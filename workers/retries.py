"""One retry policy, used at the model, runtime and rollout levels."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity
from pydantic import NonNegativeFloat, NonNegativeInt, field_validator

from envserver.workers import errors
from envserver.workers.errors import RolloutFault
from envserver.workers.options import Options, nearest

T = TypeVar("T")

_LONGEST_RETRY_AFTER = 300.0


class RetryPolicy(Options):
    max_retries: NonNegativeInt = 3
    """Tries after the first."""
    include: tuple[str, ...] = ()
    """Retry only these error types and their subtypes. Empty means every fault that another try might cure."""
    exclude: tuple[str, ...] = ()
    """Never retry these error types and their subtypes."""
    first_wait: NonNegativeFloat = 0.5
    """Longest wait, in seconds, before the first retry. It doubles each time, with jitter."""
    max_wait: NonNegativeFloat = 30.0
    """Longest wait between tries, unless the other side asks for more with Retry-After."""

    @field_validator("include", "exclude")
    @classmethod
    def _known_types(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        known = {name for name, cls in vars(errors).items() if isinstance(cls, type) and issubclass(cls, RolloutFault)}
        for name in set(names) - known:
            raise ValueError(f"unknown error type {name!r}; {nearest(name, known)}")
        return names

    async def run(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Awaits `attempt()` until it succeeds, or raises its last fault."""
        try:
            return await attempt()  # tenacity costs as much as the rest of a rollout, so it waits for a failure
        except RolloutFault as fault:
            unraised = [fault]

        async def resume() -> T:
            if unraised:
                raise unraised.pop()
            return await attempt()

        return await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(self._allows),
            stop=tenacity.stop_after_attempt(self.max_retries + 1),
            wait=self._wait,
            reraise=True,
        )(resume)

    def _allows(self, error: BaseException) -> bool:
        if not isinstance(error, RolloutFault) or not error.retryable:
            return False
        types = {cls.__name__ for cls in type(error).__mro__}
        return types.isdisjoint(self.exclude) and not (self.include and types.isdisjoint(self.include))

    def _wait(self, state: tenacity.RetryCallState) -> float:
        fault = state.outcome.exception() if state.outcome else None
        asked = (fault.retry_after or 0.0) if isinstance(fault, RolloutFault) else 0.0
        backoff = tenacity.wait_random_exponential(self.first_wait, self.max_wait)(state)
        return min(asked, _LONGEST_RETRY_AFTER) + backoff
