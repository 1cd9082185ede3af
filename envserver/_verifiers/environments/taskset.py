"""A `verifiers` environment as a taskset: its rows are the tasks, and its rubric is the reward."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from envserver._verifiers.v0_4 import play as v0_4
from envserver._verifiers.v0_4.host.start import SERIES
from envserver.tasksets._shared.on_demand import OnDemand
from envserver.workers.authoring.decorators import group_reward, metric, reward
from envserver.workers.authoring.rollout import Rollout
from envserver.workers.authoring.taskset import Task, Taskset, TasksetConfig
from envserver.workers.errors import ConfigError, TasksetError
from envserver.workers.plugins import missing_extra
from envserver.workers.runtimes.base import Sandbox

if TYPE_CHECKING:
    from envserver._verifiers.v0_1.play import Play

VERSION = "0.1.14"
"""Exactly this one, because two of its private methods are replaced."""


class VerifiersTask(Task):
    row: dict[str, Any] = Field(default_factory=dict)
    """The data set's row, or the fields of a `TaskData`. They override the other fields."""
    index: NonNegativeInt | None = None
    """Its position in a 0.4 taskset, whose own process holds the task."""


class VerifiersConfig(TasksetConfig):
    env: str
    """The environment's id: an installed package, or a module in the current folder."""
    args: dict[str, Any] = Field(default_factory=dict)
    """A JSON object: for 0.4, its [env] settings; for 0.1, the arguments of `load_environment`."""
    venv: Path | None = None
    """For 0.4: the virtual environment that has verifiers and the package, if not the worker's."""
    stall_timeout: PositiveFloat = 1800
    """For 0.4: seconds for one of its commands, and for its own code between calls."""
    split: Literal["train", "eval"] | None = None
    """For 0.1: its `dataset` or its `eval_dataset`. By default, the first of those that it has."""


class Verifiers(Taskset[VerifiersTask, VerifiersConfig]):
    """Any package written for verifiers 0.4 or 0.1, unchanged."""

    harness = "verifiers"

    def __init__(self, config: VerifiersConfig) -> None:
        super().__init__(config)
        self._v0_4 = self._load_v0_4() if config.venv or _has_v0_4() else None
        if not self._v0_4:
            from envserver._verifiers.v0_1.package import Package

            self._v0_1 = Package(config.env, config.args)
        # A rubric scores either whole groups or single rollouts, so the other kind's methods are switched off.
        scores_groups = not self._v0_4 and self._v0_1.scores_groups
        for unused in ("reward", "reward_functions") if scores_groups else ("group_reward",):
            setattr(self, unused, None)

    def _load_v0_4(self) -> v0_4.Package:
        config = self.config
        if config.split:
            raise ConfigError("--taskset.split is for 0.1; a 0.4 taskset takes --taskset.args '{\"taskset\": {...}}'")
        package = v0_4.Package(config.venv, config.stall_timeout, env=config.env, args=config.args, limit=config.limit)
        facts = package.child.facts
        has_images = any(image for _, image in facts["tasks"])
        # These depend on the package. The policy's commands are isolated unless the operator names another runtime.
        vars(self).update(
            agents=package.agents,
            runtime="docker" if has_images else "sandbox",
            sandbox=Sandbox() if facts["runs_commands"] and not has_images else None,
        )
        return package

    def load_tasks(self) -> Sequence[VerifiersTask]:
        if not self._v0_4:
            rows = self._v0_1.rows(self.config.split)  # they stay in Arrow until they are asked for
            return OnDemand(len(rows), lambda at: VerifiersTask(answer=(row := rows[at]).get("answer"), row=row), "")
        tasks, digest = self._v0_4.child.facts["tasks"], self._v0_4.child.facts["digest"]

        def task(index: int) -> VerifiersTask:
            answer, image = tasks[index]
            return VerifiersTask(index=index, answer=answer, sandbox=Sandbox(image=image) if image else None)

        return OnDemand(len(tasks), task, digest)

    async def setup(self, task: VerifiersTask, rollout: Rollout) -> None:
        if self._v0_4:
            given = task.model_dump(include={"prompt", "system_prompt", "answer", "info"}, exclude_defaults=True)
            rollout.state = v0_4.Play(self._v0_4, task.index, given | task.row)
            return
        from envserver._verifiers.v0_1.play import Play

        rollout.state = Play(self._v0_1, task.row)

    async def finalize(self, task: VerifiersTask, rollout: Rollout[Play]) -> None:
        if not rollout.state.has_begun:
            raise TasksetError("a verifiers environment runs its own loop, so leave --harness unset", retryable=False)
        await rollout.state.finish(rollout)

    @reward
    async def reward(self, task: VerifiersTask, rollout: Rollout[Play]) -> Any:
        return await rollout.state.score()

    @metric
    async def reward_functions(self, task: VerifiersTask, rollout: Rollout[Play]) -> Any:
        return await rollout.state.metrics()

    @group_reward
    async def group_reward(self, task: VerifiersTask, rollouts: list[Rollout[Play]]) -> list[Any]:
        from envserver._verifiers.v0_1.play import score_together

        return await score_together([rollout.state for rollout in rollouts])


def _has_v0_4() -> bool:
    """Tell whether the worker's own Python has 0.4 rather than 0.1. Raise ConfigError if it has neither."""
    try:
        installed = version("verifiers")
    except PackageNotFoundError:
        raise missing_extra("serving a verifiers environment with no --taskset.venv", "verifiers") from None
    if installed != VERSION and not installed.startswith(SERIES):
        raise ConfigError(f"verifiers is {installed}, and must be {SERIES}x or {VERSION}")
    return installed != VERSION
