"""Defines the base of the container tasksets: an agent works in an image, and hidden tests then judge its work."""

import asyncio
import contextlib
import hashlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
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


@dataclass
class _GoldRun:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    doubts: frozenset[str] | None = None


TaskT = TypeVar("TaskT", bound=Task)
ConfigT = TypeVar("ConfigT", bound=ContainerConfig)


class ContainerTaskset(Taskset[TaskT, ConfigT]):
    harness = "bash"
    runtime = "docker"
    sandbox = Sandbox(isolated=True)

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
        rollout.info |= verdict.info
        if verdict.reward > 0 and verdict.doubts:
            excused = await self._gold_doubts(task, rollout)
            if doubt := next((doubt for doubt in verdict.doubts if doubt not in excused), None):
                rollout.info["failure"] = f"unlike in the gold run, {doubt[:300]}"
                return 0.0
        return verdict.reward

    async def carry_over(self, used: Runtime, fresh: Runtime, paths: list[str], exclude: list[str]) -> dict[str, Any]:
        """Copy the work to the fresh sandbox, and return what the rollout's `info` should say of it."""
        left_out = await fresh.copy_from(used, paths + self.config.work, exclude=exclude, limit=self.config.work_limit)
        return {"left_out": [path.encode(errors="replace").decode() for path in left_out[:20]]} if left_out else {}

    @cached_property
    def _gold_runs(self) -> defaultdict[bytes, _GoldRun]:
        return defaultdict(_GoldRun)

    async def _gold_doubts(self, task: TaskT, rollout: Rollout) -> frozenset[str]:
        """Grade the gold answer, or the untouched task if it has none, once for all of this worker's rollouts."""
        if len(self._gold_runs) > _GOLD_RUNS_KEPT:
            del self._gold_runs[next(iter(self._gold_runs))]
        run = self._gold_runs[hashlib.sha256(repr(task).encode()).digest()]
        async with run.lock:
            if run.doubts is None:
                state: dict[str, Any] = {}
                try:
                    async with rollout.fresh_sandbox() as runtime:
                        await self.prepare(task, runtime, state)
                        with contextlib.suppress(NotImplementedError):
                            await self.apply_gold(task, runtime)
                        run.doubts = frozenset((await self.grade(task, rollout, runtime, state)).doubts)
                    if run.doubts:
                        log.info("the gold run excuses signs of tampering", task=task.info, such_as=min(run.doubts))
                except (CommandFailed, WriteError) as error:  # raising would let a skipped test escape its 0
                    log.warning("the gold run failed, so it excuses nothing", task=task.info, error=str(error))
        return run.doubts or frozenset()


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
