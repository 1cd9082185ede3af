"""A `verifiers` environment as a taskset: its rows are the tasks, and its rubric is the reward."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from envserver.workers.authoring.decorators import group_reward, metric, reward
from envserver.workers.authoring.rollout import Rollout
from envserver.workers.authoring.taskset import Task, Taskset, TasksetConfig
from envserver.workers.errors import ConfigError, TasksetError
from envserver.workers.plugins import missing_extra

if TYPE_CHECKING:
    from envserver._verifiers.environments.play import Play

VERSION = "0.1.14"
"""Exactly this one, because two of its private methods are replaced."""


class VerifiersTask(Task):
    row: dict[str, Any] = Field(default_factory=dict)
    """The data set's row. Its columns override the other fields."""


class VerifiersConfig(TasksetConfig):
    env: str
    """The environment's id: an installed package, or a module in the current folder, that has `load_environment`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """The arguments of `load_environment`, as a JSON object."""
    split: Literal["train", "eval"] | None = None
    """Its `dataset` or its `eval_dataset`. By default, the first of those that it has."""


class Verifiers(Taskset[VerifiersTask, VerifiersConfig]):
    """Any package written for verifiers 0.1.x, unchanged. Needs the verifiers extra."""

    harness = "verifiers"

    def __init__(self, config: VerifiersConfig) -> None:
        super().__init__(config)
        _check_version()
        from envserver._verifiers.environments.package import Package

        self._package = Package(config.env, config.args)
        # A rubric scores either whole groups or single rollouts, so the other kind's methods are switched off.
        for unused in ("reward", "reward_functions") if self._package.scores_groups else ("group_reward",):
            setattr(self, unused, None)

    def load_tasks(self) -> Sequence[VerifiersTask]:
        return _Tasks(self._package.rows(self.config.split))

    async def setup(self, task: VerifiersTask, rollout: Rollout) -> None:
        from envserver._verifiers.environments.play import Play

        rollout.state = Play(self._package, task.row)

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
        from envserver._verifiers.environments.play import score_together

        return await score_together([rollout.state for rollout in rollouts])


class _Tasks(Sequence[VerifiersTask]):
    """The rows stay in Arrow until they are asked for."""

    def __init__(self, rows: Sequence[dict[str, Any]]) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        row = self._rows[index]
        return VerifiersTask(answer=row.get("answer"), row=row)


def _check_version() -> None:
    try:
        installed = version("verifiers")
    except PackageNotFoundError:
        raise missing_extra("serving a verifiers environment", "verifiers") from None
    if installed != VERSION:
        raise ConfigError(f"verifiers is {installed}, and must be {VERSION}: pip install 'envserver[verifiers]'")
