"""Plays each task twice with no model, as its gold solution and as an empty one, through the real life cycle."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from envserver.protocol.catalog import Endpoint
from envserver.protocol.messages import Run
from envserver.protocol.output import RolloutOutput
from envserver.protocol.request import RunSpec
from envserver.workers.authoring.decorators import marked
from envserver.workers.authoring.player import Player
from envserver.workers.authoring.taskset import Task
from envserver.workers.errors import TasksetError
from envserver.workers.running.environment import Environment
from envserver.workers.running.lifecycle import Job, run_job
from envserver.workers.running.services import Services
from envserver.workers.user_code import Blame


@dataclass(frozen=True)
class Verdict:
    example_id: int
    answer: Literal["gold", "empty"]
    output: RolloutOutput
    problem: str | None


async def connect_for_validation(services: Services) -> None:
    """Connect to the inference server if there is one. Only a judge or an improvised user will call it."""
    await services.inference.connect(None if services.config.inference_url else Endpoint("none", token_ids=False))


class Validator:
    """Checks an environment's rewards, with scripts in the model's place."""

    def __init__(self, environment: Environment, services: Services) -> None:
        self._environment = environment
        self._services = services
        self._weights = {scorer.name: scorer.mark.weight for scorer in marked(environment.taskset, "reward")}
        self._full_marks = sum(weight for weight in self._weights.values() if weight > 0)
        self._no_gold: set[str] = set()

    async def check_all(self, concurrency: int, report: Callable[[Verdict], None]) -> None:
        """Report a verdict on each task's gold solution, if it has one, and on its empty answer."""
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
        job = Job(run, RunSpec(), 1, self._environment, self._services, scripts=[self._solve, _say_nothing])
        gold, empty = await run_job(job)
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
        """Sum the rewards, less the group rewards, which have no known maximum."""
        return sum(weight * output.metrics[name] for name, weight in self._weights.items())

    async def _solve(self, task: Task, player: Player) -> None:
        seconds = self._environment.timeout.rollout
        with Blame(TasksetError, "solve"):
            try:
                async with asyncio.timeout(seconds) as limit:
                    await self._environment.taskset.solve(task, player)
            except NotImplementedError:
                self._no_gold.add(player.rollout.id)
            except TimeoutError:
                if not limit.expired():
                    raise
                raise TasksetError(f"solve did not finish in {seconds:g} s") from None


async def _say_nothing(task: Task, player: Player) -> None:
    pass


def _fault(output: RolloutOutput) -> str | None:
    error = output.error
    return f"{error.type} in {error.stage}: {error.message}" if error else None
