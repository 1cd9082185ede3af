"""Defines the base of the container tasksets: an agent works in an image, and hidden tests then judge its work."""

import asyncio
import contextlib
import hashlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import structlog
from pydantic import ByteSize, Field

from envserver import Player, Rollout, Runtime, Sandbox, Task, Taskset, TasksetConfig, WriteError, reward
from envserver.tasksets._containers.commands import CommandFailed
from envserver.tasksets._shared.timeouts import NO_TIMEOUT

log = structlog.get_logger()

_GOLD_RUNS_KEPT = 4096


class ContainerConfig(TasksetConfig):
    work: list[str] = Field(default_factory=list)
    """More files and folders that cross to a fresh sandbox. One that is named here is never left out."""
    work_limit: ByteSize = Field(ByteSize(256 << 20), gt=0)
    """Most bytes of changed files that cross to a fresh sandbox. More scores 0."""


@dataclass
class Verdict:
    """What one run of a task's tests gave."""

    reward: float
    doubts: list[str] = field(default_factory=list)
    """Signs of tampering, such as a skipped test. Each one forfeits the reward, unless the gold run has it too."""
    info: dict[str, Any] = field(default_factory=dict)
    shortfalls: list[str] = field(default_factory=list)
    """What is a sign of tampering only beside full marks, such as a failed test."""

    def signs(self, full_marks: float) -> list[str]:
        return self.doubts + self.shortfalls * (self.reward >= full_marks)


@dataclass
class _GoldRun:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    verdict: Verdict | None = None


TaskT = TypeVar("TaskT", bound=Task)
ConfigT = TypeVar("ConfigT", bound=ContainerConfig)


class ContainerTaskset(Taskset[TaskT, ConfigT]):
    harness = "bash"
    runtime = "docker"
    sandbox = Sandbox(isolated=True)
    _has_warned_of_bound = False

    @property
    def max_reward(self) -> float | None:
        """Return the full marks that the options give. With none, they are 1, or the gold run's reward if higher."""
        return None

    @abstractmethod
    async def prepare(self, task: TaskT, runtime: Runtime, state: dict[str, Any]) -> None:
        """Make a new sandbox ready for the agent. What is put in `state` comes back in `grade`."""

    @abstractmethod
    async def apply_gold(self, task: TaskT, runtime: Runtime) -> None:
        """Do the task's work, or raise NotImplementedError if it has no gold answer."""

    @abstractmethod
    async def grade(self, task: TaskT, rollout: Rollout, used: Runtime, state: dict[str, Any]) -> Verdict:
        """Run the hidden tests on the work in `used`, there or in a fresh sandbox. Every command needs a time-out."""

    async def setup(self, task: TaskT, rollout: Rollout) -> None:
        await self.prepare(task, await rollout.runtime(), rollout.state)

    async def solve(self, task: TaskT, player: Player) -> None:
        await self.apply_gold(task, await player.rollout.runtime())

    @reward(timeout=NO_TIMEOUT)
    async def solved(self, task: TaskT, rollout: Rollout) -> float:
        try:
            verdict = await self.grade(task, rollout, await rollout.runtime(), rollout.state)
        except (CommandFailed, WriteError) as error:
            rollout.info["failure"] = str(error)
            return 0.0
        earned, failure = await self._settle(task, rollout, verdict)
        rollout.info |= ({"failure": failure} if failure else {}) | verdict.info
        return earned

    async def _settle(self, task: TaskT, rollout: Rollout, verdict: Verdict) -> tuple[float, str | None]:
        """Return what a verdict earns, and why, if it is forfeited."""
        claimed, full = verdict.reward, self.max_reward or 1.0
        has_signs = claimed > 0 and bool(verdict.signs(full))
        needs_gold = has_signs or (abs(claimed) > full and not self.max_reward)
        gold = await self._gold_verdict(task, rollout) if needs_gold else Verdict(0)
        has_own_scale = not self.max_reward and abs(gold.reward) > full
        full = abs(gold.reward) if has_own_scale else full
        if abs(claimed) > full and not self._has_warned_of_bound:
            self._has_warned_of_bound = True
            message = "a reward is beyond full marks, and is not paid; if the task means it, raise --taskset.max-reward"
            log.warning(message, task=task.info, reward=claimed, full_marks=full)
        if claimed > full and not has_own_scale:
            return 0.0, f"the reward {claimed:g} is above {full:g}; if the task means it, raise --taskset.max-reward"
        excused = set(gold.signs(full))
        if has_signs and (sign := next((sign for sign in verdict.signs(full) if sign not in excused), None)):
            return 0.0, f"unlike in the gold run, {sign[:300]}"
        return max(-full, min(claimed, full)), None

    async def carry_over(self, used: Runtime, fresh: Runtime, paths: list[str], exclude: list[str]) -> dict[str, Any]:
        """Copy the work to the fresh sandbox, and return what the rollout's `info` should say of it."""
        left_out = await fresh.copy_from(used, paths + self.config.work, exclude=exclude, limit=self.config.work_limit)
        return {"left_out": [path.encode(errors="replace").decode() for path in left_out[:20]]} if left_out else {}

    @cached_property
    def _gold_runs(self) -> defaultdict[bytes, _GoldRun]:
        return defaultdict(_GoldRun)

    async def _gold_verdict(self, task: TaskT, rollout: Rollout) -> Verdict:
        """Grade the gold answer, or the untouched task if it has none, once for all of this worker's rollouts."""
        if len(self._gold_runs) > _GOLD_RUNS_KEPT:
            del self._gold_runs[next(iter(self._gold_runs))]
        run = self._gold_runs[hashlib.sha256(repr(task).encode()).digest()]
        async with run.lock:
            if run.verdict is None:
                state: dict[str, Any] = {}
                try:
                    async with rollout.fresh_sandbox() as runtime:
                        await self.prepare(task, runtime, state)
                        with contextlib.suppress(NotImplementedError):
                            await self.apply_gold(task, runtime)
                        run.verdict = replace(await self.grade(task, rollout, runtime, state), info={})
                    if doubts := run.verdict.doubts:
                        log.info("the gold run excuses signs of tampering", task=task.info, such_as=min(doubts))
                except (CommandFailed, WriteError) as error:  # raising would let a skipped test escape its 0
                    log.warning("the gold run failed, so it excuses nothing", task=task.info, error=str(error))
        return run.verdict or Verdict(0)


@contextlib.contextmanager
def blaming_the_task() -> Iterator[None]:
    """Leave the rollout unscored if a command fails in a fresh sandbox, before the agent's work has reached it."""
    try:
        yield
    except (CommandFailed, WriteError) as error:
        raise RuntimeError(f"in the fresh sandbox, {error}") from None


async def end_processes(runtime: Runtime) -> None:
    if not await runtime.kill_all():
        raise CommandFailed("the agent's processes could not be ended")
