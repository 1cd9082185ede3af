"""The one loop for environments that are reset once, and then stepped with each of the model's replies."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from envserver import (
    Episode,
    Harness,
    HarnessConfig,
    Rollout,
    Task,
    Taskset,
    TasksetConfig,
    TasksetError,
    ToolServerError,
    metric,
    reward,
)

Message = dict[str, Any]

_MOST_STEPS = 300
_LONGEST_ERROR = 2000
_SLICES = 20


class StepsConfig(TasksetConfig):
    max_steps: PositiveInt | None = None
    """The most replies in one episode. By default the environment's own setting, or 300."""
    step_timeout: PositiveFloat = 300
    """Seconds that the environment has for a reset or a step. They are not taken from the policy's time."""
    unfinished_reward: float = 0
    """Added when the policy quits, meets a limit or crashes the environment. Set it below the reward for losing."""


class SeededConfig(StepsConfig):
    size: NonNegativeInt = 1000
    """How many tasks there are. Each has a seed of its own."""
    seed: NonNegativeInt = 0
    """The first task's seed."""
    system_prompt: str | None = None
    """Sent before the first observation."""


class SeededTask(Task):
    seed: int = 0
    reset: dict[str, Any] = {}  # noqa: RUF012  (pydantic copies it)
    """More arguments for `reset`."""


class Reply(NamedTuple):
    """One of the model's turns."""

    message: Message
    is_cut: bool
    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Step:
    """The environment's answer to a reply."""

    messages: Sequence[Message] = ()
    """What the model reads next. With none, the episode is over."""
    is_finished: bool = False
    is_truncated: bool = False


class Crash(Exception):
    """An action broke an environment that was working. The episode ends, and is scored."""


class World(ABC):
    """One episode of an environment. A method raises a typed fault when the environment's host is to blame."""

    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] | None = None
    """For each model call."""
    max_steps: int | None = None

    def __init__(self, config: StepsConfig) -> None:
        self.config = config
        self.earned = 0.0
        """Rewards that the loop has yet to credit. A step adds each as it comes, so a crash loses none."""
        self.final_reward = 0.0
        self.metrics: dict[str, float] = {}
        self.has_begun = self.is_finished = self.has_crashed = False

    async def open(self) -> None:
        """Start the environment, or wait for a free place in it. No step time-out applies."""
        return

    @abstractmethod
    async def reset(self) -> list[Message]:
        """Begin the episode, and return the messages that follow the task's prompt."""

    @abstractmethod
    async def step(self, reply: Reply) -> Step: ...

    async def check_health(self) -> None:
        """Raise a fault unless the environment's host still answers. Called when a step has timed out."""
        return

    async def finish(self) -> None:
        """Set `final_reward` and `metrics`, once the last step has been taken."""
        return

    @abstractmethod
    async def close(self) -> None:
        """Release whatever is held, however far `open` got."""


class StepHarness(Harness[HarnessConfig]):
    """The loop of the gym, openenv and nemo-gym tasksets, which choose it by themselves."""

    async def run(self, episode: Episode) -> None:
        rollout, world = episode.rollout, episode.rollout.state
        if not isinstance(world, World):
            raise TasksetError("the steps harness runs only gym, openenv and nemo-gym", retryable=False)
        world.has_begun = True
        with episode.clock_stopped():
            await world.open()
            messages = episode.messages + await _reset(world)
        for _ in range(world.config.max_steps or world.max_steps or _MOST_STEPS):
            turn = await episode.session.complete(messages, world.tools, world.options)
            is_cut, usage = turn.finish_reason == "length", turn.usage
            try:
                with episode.clock_stopped():
                    step = await _step(world, Reply(turn.message, is_cut, usage.prompt_tokens, usage.completion_tokens))
            except Crash as crash:  # left unscored, it would be the policy's way out of a lost game
                world.has_crashed, rollout.info["crash"] = True, str(crash)[:_LONGEST_ERROR]
                episode.stop("environment_crash")
                return
            finally:
                earned, world.earned = world.earned, 0.0
                if earned:
                    rollout.credit(earned)
            world.is_finished = step.is_finished
            rollout.is_truncated |= step.is_truncated
            if step.is_finished or not step.messages:
                return
            messages = [*messages, turn.message, *step.messages]
        rollout.is_truncated = True
        episode.stop("max_steps")


async def _reset(world: World) -> list[Message]:
    try:
        async with asyncio.timeout(world.config.step_timeout):
            return await world.reset()
    except TimeoutError:
        raise ToolServerError(f"the environment was not reset in {world.config.step_timeout:g} s") from None


async def _step(world: World, reply: Reply) -> Step:
    timeout, stepping = world.config.step_timeout, asyncio.create_task(world.step(reply))
    try:
        for _ in range(_SLICES):  # so a worker that was frozen loses one slice, and does not blame the action
            await asyncio.wait([stepping], timeout=timeout / _SLICES)
            if stepping.done():
                return stepping.result()
    finally:
        stepping.cancel()
    await world.check_health()
    raise Crash(f"the step did not finish in {timeout:g} s")


TaskT = TypeVar("TaskT", bound=Task)
ConfigT = TypeVar("ConfigT", bound=StepsConfig)


class Stepped(Taskset[TaskT, ConfigT]):
    """A taskset whose rollouts each play one `World`. A step's reward is credit for the turn that earned it."""

    harness: ClassVar[str] = "steps"

    @abstractmethod
    def world(self, task: TaskT, rollout: Rollout) -> World: ...

    async def setup(self, task: TaskT, rollout: Rollout) -> None:
        rollout.state = self.world(task, rollout)

    async def teardown(self, task: TaskT, rollout: Rollout[World]) -> None:
        await rollout.state.close()

    async def finalize(self, task: TaskT, rollout: Rollout[World]) -> None:
        if not rollout.state.has_begun:
            raise TasksetError("this taskset has a loop of its own, so leave --harness unset", retryable=False)
        await rollout.state.finish()

    @reward
    async def final(self, task: TaskT, rollout: Rollout[World]) -> float:
        world = rollout.state
        return world.final_reward + (0 if world.is_finished else self.config.unfinished_reward)

    @metric
    async def episode(self, task: TaskT, rollout: Rollout[World]) -> dict[str, float]:
        world = rollout.state
        return world.metrics | {"finished": world.is_finished, "crashed": world.has_crashed}


def said(text: str) -> Message:
    return {"role": "user", "content": text}


def tool_result(call: dict[str, Any], text: str) -> Message:
    return {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": text}


def arguments_of(call: dict[str, Any]) -> dict[str, Any]:
    """Return a tool call's arguments, or raise a ValueError whose text is for the model."""
    try:
        arguments = json.loads(call["function"]["arguments"] or "{}")
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()  # a server may choke on what JSON lacks
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the arguments are not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not a JSON object")
    return arguments
