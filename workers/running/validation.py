"""Plays each task twice with no model, as its gold solution and as an empty one, through the real life cycle."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from envserver.protocol.catalog import Endpoint
from envserver.protocol.messages import Run
from envserver.protocol.output import Message, RolloutOutput, Usage
from envserver.protocol.request import RunSpec
from envserver.workers.authoring.config import SideModel
from envserver.workers.authoring.decorators import marked
from envserver.workers.authoring.player import Player, Script
from envserver.workers.errors import InferenceError, TasksetError
from envserver.workers.harnesses.episode import Episode
from envserver.workers.inference.calls import ContextOverflow, Earlier, Generation, ModelCall
from envserver.workers.inference.client import Inference
from envserver.workers.running.environment import Environment
from envserver.workers.running.lifecycle import Job, run_job
from envserver.workers.running.services import Services
from envserver.workers.user_code import Blame

_MOST_EMPTY_REPLIES = 100
"""A user who never gives up is cut off after these."""


@dataclass(frozen=True)
class Verdict:
    example_id: int
    answer: Literal["gold", "empty"]
    output: RolloutOutput
    problem: str | None


class ModelFreeServices(Services):
    """Only a judge or an improvised user may call a model."""

    async def connect(self) -> None:
        await self.inference.connect(None if self.config.inference_url else Endpoint("none", token_ids=False))

    async def ask(self, side: SideModel, messages: list[Message]) -> Generation:
        if not side.inference_url and not self.config.inference_url:
            raise InferenceError("its judge or its user needs a model; give --inference-url", retryable=False)
        return await super().ask(side, messages)


class Validator:
    """Takes over `environment`: from then on, its harness talks to scripts."""

    def __init__(self, environment: Environment, services: Services) -> None:
        self._environment = environment
        self._services = services
        self._weights = {scorer.name: scorer.mark.weight for scorer in marked(environment.taskset, "reward")}
        self._full_marks = sum(weight for weight in self._weights.values() if weight > 0)
        self._no_gold: set[str] = set()
        self._run_harness = environment.harness.run
        environment.harness.run = self._play  # type: ignore[method-assign]

    async def check_all(self, concurrency: int, report: Callable[[Verdict], None]) -> None:
        """A task without a gold solution gets a verdict on its empty answer alone."""
        waiting = iter(range(self._environment.size))

        async def work() -> None:
            for example_id in waiting:
                for verdict in await self._check(example_id):
                    report(verdict)

        async with asyncio.TaskGroup() as group:
            for _ in range(concurrency):
                group.create_task(work())

    async def _check(self, example_id: int) -> list[Verdict]:
        run = Run(example_id, self._environment.name, example_id, str(example_id), n=2)  # a group, for group rewards
        gold, empty = await run_job(Job(run, RunSpec(), 1, self._environment, self._services))
        verdicts = [Verdict(example_id, "empty", empty, _fault(empty) or self._too_high(empty))]
        if gold.rollout_id not in self._no_gold:
            verdicts.insert(0, Verdict(example_id, "gold", gold, _fault(gold) or self._too_low(gold, empty)))
        return verdicts

    def _too_low(self, gold: RolloutOutput, empty: RolloutOutput) -> str | None:
        if not self._has_full_marks(gold):
            return f"scored {self._own_reward(gold):g} of {self._full_marks:g}"
        if not self._full_marks and (gold.reward or 0) <= (empty.reward or 0):
            return f"scored {gold.reward:g}, no more than an empty answer"
        return None

    def _too_high(self, empty: RolloutOutput) -> str | None:
        return f"scored {self._own_reward(empty):g}" if self._full_marks and self._has_full_marks(empty) else None

    def _has_full_marks(self, output: RolloutOutput) -> bool:
        reward = self._own_reward(output)
        return reward > self._full_marks or math.isclose(reward, self._full_marks)

    def _own_reward(self, output: RolloutOutput) -> float:
        """Without the group rewards, which have no known maximum."""
        return sum(weight * output.metrics[name] for name, weight in self._weights.items())

    async def _play(self, episode: Episode) -> None:
        is_gold = episode.rollout.id.endswith("-0")  # the first of its group of two
        script = partial(self._solve, episode) if is_gold else _say_nothing
        episode.session._inference = model = _ScriptedModel(episode, script)
        try:
            await self._run_harness(episode)
        finally:
            await model.close()

    async def _solve(self, episode: Episode, player: Player) -> None:
        seconds = self._services.config.timeout.rollout
        with Blame(TasksetError, "solve"):
            try:
                async with asyncio.timeout(seconds) as limit:
                    await self._environment.taskset.solve(episode.task, player)
            except NotImplementedError:
                self._no_gold.add(episode.rollout.id)
            except TimeoutError:
                if not limit.expired():
                    raise
                raise TasksetError(f"solve did not finish in {seconds:g} s") from None


class _ScriptedModel(Inference):
    """Answers each of one rollout's model calls with its script's next move, and then with empty replies."""

    renders = False

    def __init__(self, episode: Episode, script: Script) -> None:
        self._episode = episode
        self._script = script
        self._playing: tuple[Player, asyncio.Future[None]] | None = None
        self._empty_replies = 0

    async def prepare(self, call: ModelCall, earlier: Earlier | None = None) -> None:
        """There are no tokens."""

    async def generate(self, call: ModelCall) -> Generation:
        if self._playing is None:
            player = Player(self._episode.rollout, call.messages)
            self._playing = player, asyncio.ensure_future(self._script(player))
        else:
            self._playing[0]._prompts.put_nowait(call.messages)
        message = await self._next_move(*self._playing)
        return Generation(message, "tool_calls" if "tool_calls" in message else "stop", Usage())

    async def _next_move(self, player: Player, script: asyncio.Future[None]) -> Message:
        move: asyncio.Future[Any] = asyncio.ensure_future(player._replies.get())
        try:
            await asyncio.wait([move, script], return_when=asyncio.FIRST_COMPLETED)
            if move.done():
                return dict(move.result())
        finally:
            move.cancel()
        script.result()
        self._empty_replies += 1
        if self._empty_replies > _MOST_EMPTY_REPLIES:
            raise ContextOverflow
        return {"role": "assistant", "content": ""}

    async def close(self) -> None:
        if self._playing and (script := self._playing[1]).cancel():
            await asyncio.wait([script])


async def _say_nothing(player: Player) -> None:
    pass


def _fault(output: RolloutOutput) -> str | None:
    error = output.error
    return f"{error.type} in {error.stage}: {error.message}" if error else None
