"""What can keep a rollout from being scored, typed by the boundary that failed.

A class's name is the `type` that a trainer sees in `RolloutOutput.error`, and what `retries.*.include` matches.
"""

from typing import TypeVar

Fault = TypeVar("Fault", bound="RolloutFault")


class ConfigError(Exception):
    """A setting, a file or a combination that cannot work. The message is one line, meant for the operator."""


class RolloutFault(Exception):
    """A fault that is not the policy's doing, so the rollout gets no reward."""

    may_be_provoked = False
    """The policy's words or acts could be the cause, so `floor_reward` applies once it has had a turn."""

    def __init__(self, message: str, *, retryable: bool = True, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after

    @property
    def type_name(self) -> str:
        """The nearest class in this file: subclasses elsewhere are private, and may change."""
        return next(cls.__name__ for cls in type(self).__mro__ if cls.__module__ == __name__)


class InferenceError(RolloutFault):
    """The inference server failed, refused, or gave no finished turn."""


class TokenError(InferenceError):
    """The inference server's ids and logprobs cannot be trained on."""


class StaleRollout(RolloutFault):
    """The policy moved on further than the request's `max_staleness` allows."""


class ReplayDiverged(RolloutFault):
    """The environment did not answer a replayed turn as it did in the earlier rollout."""


class SandboxError(RolloutFault):
    """A runtime failed to start, or to do what was asked of it."""


class HostError(RolloutFault):
    """The worker's host was told to stop, stood still, or ran out of disk, memory or file descriptors."""


class ToolServerError(RolloutFault):
    """A tool or user server in another process failed to start, died, or could not be reached."""


class HarnessError(RolloutFault):
    """The harness crashed, or its agent program did before it called the model."""

    may_be_provoked = True


class TasksetError(RolloutFault):
    """A taskset's own code failed outside scoring."""

    may_be_provoked = True


class ScoringError(RolloutFault):
    """A reward function raised, died, overran its time, or gave something other than a finite number."""

    may_be_provoked = True


class InvalidTask(RolloutFault):
    """A request's inline task, or a state column that it names, does not fit the taskset's types."""


class ResultTooLarge(RolloutFault):
    """A result is past the wire's size limit."""


class InternalError(RolloutFault):
    """A fault in envserver itself."""


def provoked(fault: Fault, may_be: bool = True) -> Fault:
    """Set whether the policy could have caused this fault, where its type does not tell."""
    fault.may_be_provoked = may_be
    return fault
