"""How a rollout ended, and who is to blame. Nothing else decides either."""

from collections.abc import Awaitable

from envserver.protocol.output import RolloutOutput
from envserver.workers.authoring.rollout import Rollout
from envserver.workers.errors import HarnessError, HostError, InferenceError, RolloutFault
from envserver.workers.runtimes import host_health
from envserver.workers.timing.time_limit import TimeLimit


class Outcome:
    """A stop is the policy's doing, and is scored. A fault is not, and leaves no reward even if a stop came first."""

    __slots__ = ("_rollout", "cut_by", "fault", "time_limit")

    def __init__(self, rollout: Rollout, seconds: float) -> None:
        self._rollout = rollout
        self.time_limit = TimeLimit(seconds)
        """The policy's time."""
        self.fault: RolloutFault | None = None
        self.cut_by: str | None = None
        """The limit that cut the latest reply short."""

    @property
    def stop_condition(self) -> str | None:
        return self._rollout.stop_condition

    @property
    def is_over(self) -> bool:
        return self.fault is not None or self._rollout.stop_condition is not None

    def stop(self, reason: str, *, truncated: bool = True) -> None:
        """End the rollout so that it is scored, and cancel its harness. The first reason stands."""
        self.record_stop(reason, truncated=truncated)
        self.time_limit.fire()

    def record_stop(self, reason: str, *, truncated: bool) -> None:
        """Refuse further model calls, and leave the harness to end by itself. The first reason stands."""
        if not self._rollout.stop_condition:
            self._rollout.stop_condition = reason
            self._rollout.is_truncated |= truncated

    def fail(self, fault: RolloutFault) -> None:
        """End the rollout unscored, even if its harness never hears of the fault, or carries on."""
        self.fault = self.fault or fault
        self.time_limit.fire()

    def abandon(self) -> None:
        """Refuse further model calls, since a crashed or cancelled harness may have left tasks running."""
        if not self.is_over:
            self.fault = HarnessError("the rollout is over")

    def record_reply(self, cut_by: str | None, *, is_main: bool) -> None:
        """Note whether a limit cut a reply short. That does not end the rollout, since an agent may go on."""
        self._rollout.is_truncated |= cut_by is not None
        if is_main:
            self.cut_by = cut_by

    async def run(self, harness: Awaitable[None]) -> None:
        """Run the harness under the policy's time limit, until it ends or is cancelled by a stop or a fault."""
        try:
            async with self.time_limit:
                await harness
        except Exception as error:
            # An agent that was refused a call may crash over it, and a harness may replace its cancellation.
            if not self.is_over and not (self.time_limit.has_fired and isinstance(error, TimeoutError)):
                raise

    def conclude(self) -> None:
        """Give the rollout its stop condition once the harness and its tools have ended, or raise its fault."""
        if self.fault:
            raise self.fault
        if self.is_over:
            return
        is_late = self.time_limit.has_fired
        if not self._rollout.turns:
            raise HarnessError(f"the harness {'ran out of time' if is_late else 'ended'} without calling the model")
        self.record_stop("timeout" if is_late else self.cut_by or "completed", truncated=is_late)

    def end_as(self, earlier: RolloutOutput) -> None:
        """End a replay as the rollout that it repeats ended, since limits and time do not apply to recorded turns."""
        if not self.fault:
            self._rollout.stop_condition, self._rollout.is_truncated = earlier.stop_condition, earlier.is_truncated

    def judge(self, fault: RolloutFault, floor_reward: float | None) -> RolloutFault | float:
        """Decide what a fault that ended the rollout comes to: itself, the host's fault behind it, or the floor."""
        if shortage := host_health.shortage_behind(fault):
            return HostError(f"{shortage}: {fault}")
        # A fault that no retry can cure is the author's or the operator's, unless an engine refused the policy's text.
        may_be_policys = fault.may_be_provoked and (fault.retryable or isinstance(fault, InferenceError))
        return floor_reward if floor_reward is not None and may_be_policys and self._rollout.turns else fault
