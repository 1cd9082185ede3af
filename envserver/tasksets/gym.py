"""A text environment with `reset` and `step`. Each episode has a process to itself."""

import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from envserver import Rollout, TasksetError, ToolServerError
from envserver.tasksets._published import gym_host
from envserver.tasksets._published.child import Child, Fork
from envserver.tasksets._published.steps import (
    Crash,
    Message,
    Reply,
    SeededConfig,
    SeededTask,
    Step,
    Stepped,
    World,
    said,
)
from envserver.tasksets._shared.on_demand import OnDemand

_CLOSE_WAIT = 30.0


class GymConfig(SeededConfig):
    env: str
    """One of GEM's ids, such as game:Sudoku-v0-easy, or a class: file.py, file.py:Class or module:Class."""
    args: dict[str, Any] = Field(default_factory=dict)
    """The class's arguments, as a JSON object."""
    venv: Path | None = None
    """The virtual environment that it is installed in, if not the worker's. It needs no envserver."""


class GymWorld(World):
    _fork: Fork | None = None
    _is_busy = False

    def __init__(self, config: GymConfig, child: Child, task: SeededTask) -> None:
        super().__init__(config)
        self._child = child
        self._task = task

    async def open(self) -> None:
        self._fork = await self._child.fork()

    async def reset(self) -> list[Message]:
        return [said((await self._ask(reset=self._task.reset, seed=self._task.seed))["text"])]

    async def step(self, reply: Reply) -> Step:
        answer = await self._ask(step=reply.message["content"])
        self.earned += answer["reward"]
        return Step([said(answer["text"])], answer["done"], answer["truncated"])

    async def close(self) -> None:
        if self._fork is None:
            return
        if not self._is_busy:
            with contextlib.suppress(ToolServerError, TimeoutError):
                await asyncio.wait_for(self._ask(close=True), _CLOSE_WAIT)
        if self._is_busy:
            self._fork.close(grace=1)
        else:
            self._child.keep(self._fork)

    async def _ask(self, **request: Any) -> Any:
        assert self._fork
        self._is_busy = True
        self._fork.send(request)
        answer = await self._fork.receive()
        self._is_busy = False
        if "fault" in answer:
            raise TasksetError(f"the environment failed: {answer['fault']}")
        if "crash" in answer:
            raise Crash(answer["crash"])
        return answer


class Gym(Stepped[SeededTask, GymConfig]):
    """A text environment with reset and step, such as GEM's, by its id or its class."""

    def load_tasks(self) -> Sequence[SeededTask]:
        config = self.config
        self._child = Child(gym_host.__name__, config.venv, {"env": config.env, "args": config.args})
        return OnDemand(
            config.size,
            lambda index: SeededTask(seed=config.seed + index, system_prompt=config.system_prompt),
            f"{config.env} {config.args} {self._child.facts['digest']}",
        )

    def world(self, task: SeededTask, rollout: Rollout) -> World:
        return GymWorld(self.config, self._child, task)
