"""Runs an evaluation on a server: asks for the rollouts that are missing, records them and counts them."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

import msgspec

from envserver._evaluation.output_folder import OutputFolder
from envserver._evaluation.plan import Missing, Plan, remaining
from envserver._evaluation.saved_run import Metadata, now
from envserver._evaluation.summary import ResultRow, ResultTally, Summary
from envserver.protocol.client import AsyncClient
from envserver.protocol.messages import ServerInfo
from envserver.protocol.output import RolloutOutput


class Evaluation:
    """Carries out a `Plan`. Call `begin`, `collect` and `finish`, in that order."""

    def __init__(self, plan: Plan, client: AsyncClient, info: ServerInfo, output_folder: OutputFolder | None) -> None:
        self._plan, self._client, self._info, self._output_folder = plan, client, info, output_folder
        self._done: list[ResultRow] = []
        self.model = plan.model or info.endpoint.model
        self.tally = ResultTally()
        self.sample: RolloutOutput | None = None
        """The first rollout that this run scored."""

    async def begin(self, settings: dict[str, Any]) -> None:
        """Saves the run's metadata, with `settings`, and counts the rollouts that an earlier run left."""
        if self._output_folder is None:
            return
        plan = self._plan
        metadata = Metadata(
            started=now(),
            taskset=plan.taskset,
            model=self.model,
            expected_rollouts=plan.total,
            settings=settings,
            server=self._info,
        )
        group_size = plan.n if self._info.tasksets[plan.taskset].scores_groups else 1
        # A long file takes a while to read, and the broker shares this loop.
        self._done = await asyncio.to_thread(self._output_folder.begin, metadata, group_size)
        for row in self._done:
            self.tally.add(row)

    async def collect(self, report: Callable[[], None]) -> None:
        """Runs the missing rollouts, and calls `report` after each."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for missing in remaining(self._plan.examples, self._plan.n, self._done):
                    tasks.create_task(self._collect(missing, report))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def finish(self, pass_reward: float) -> Summary:
        """Sums up the run, and marks the saved run as finished."""
        summary = self.tally.summary(pass_reward)
        if self._output_folder:
            self._output_folder.finish(summary)
        return summary

    async def _collect(self, missing: Missing, report: Callable[[], None]) -> None:
        plan = self._plan
        outputs = self._client.rollouts(
            missing.examples,
            n=missing.n,
            taskset=plan.taskset,
            model=plan.model if plan.sends_model else None,
            sampling=missing.sampling(plan.sampling),
            state_columns=plan.state_columns,
            priority=plan.priority,
        )
        async with aclosing(outputs):
            async for output in outputs:
                if self._output_folder:
                    self._output_folder.write(missing.adopt(output))
                self.tally.add(msgspec.convert(output, ResultRow, from_attributes=True))
                if self.sample is None and output.reward is not None:
                    self.sample = output
                report()
