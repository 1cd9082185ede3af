"""A request from start to end: setup, run, finalize and score for each rollout, then the group's rewards."""

import asyncio
import time
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from envserver.protocol.framing import encode
from envserver.protocol.messages import MAX_RESULT_BYTES, Run
from envserver.protocol.output import RolloutError, RolloutOutput, Timing
from envserver.protocol.request import RunSpec
from envserver.workers.authoring.taskset import Task
from envserver.workers.errors import HarnessError, InternalError, ResultTooLarge, RolloutFault, TasksetError
from envserver.workers.harnesses.episode import Episode
from envserver.workers.running.environment import Environment
from envserver.workers.running.services import Services
from envserver.workers.scoring.rubric import Score
from envserver.workers.serializable import to_serializable
from envserver.workers.session.session import Policy
from envserver.workers.user_code import Blame

_LONGEST_MESSAGE = 8000
SELF_CANCELLED = TasksetError("code in this rollout cancelled its own asyncio task")


@dataclass(slots=True)
class Job:
    run: Run
    spec: RunSpec
    attempt: int
    environment: Environment
    services: Services


async def run_job(job: Job) -> list[RolloutOutput]:
    """One output per rollout, whatever happens short of cancellation."""
    outputs = job.run.blank_outputs(job.attempt)
    try:
        job.environment.check_columns(job.spec.state_columns)
        task = job.environment.task(job.run.example_id, job.spec.task)
    except RolloutFault as fault:
        for output in outputs:
            output.errors = [as_error(fault, "request")]
        return outputs
    members = [_Member(job, task, job.run.first + index, output) for index, output in enumerate(outputs)]
    if len(members) == 1:
        await members[0].play()
    else:
        async with asyncio.TaskGroup() as group:
            for member in members:
                group.create_task(member.play())
    if job.environment.rubric.scores_groups:
        await _score_group(job, task, [member for member in members if member.score])
    return [member.finish() for member in members]


def encode_outputs(outputs: list[RolloutOutput]) -> bytes:
    """Always gives a payload that a client can read. It may change `outputs` to get one."""
    try:
        payload = encode(outputs)
    except (TypeError, ValueError, OverflowError, RecursionError):  # a harness or a tool put something odd in a message
        for output in outputs:
            for name in ("prompt", "completion", "oai_tools", "metrics", "stop_condition"):
                setattr(output, name, to_serializable(getattr(output, name)))
        payload = encode(outputs)
    if len(payload) <= MAX_RESULT_BYTES:
        return payload
    fault = ResultTooLarge(f"the result is {len(payload) >> 20} MiB, and the limit is {MAX_RESULT_BYTES >> 20} MiB")
    outputs[:] = [
        RolloutOutput(
            rollout_id=output.rollout_id,
            group_id=output.group_id,
            example_id=output.example_id,
            task=output.task,
            attempt=output.attempt,
            errors=[as_error(fault, "delivery")],
        )
        for output in outputs
    ]
    return encode(outputs)


def as_error(fault: RolloutFault, stage: str) -> RolloutError:
    return RolloutError(fault.type_name, to_serializable(str(fault)[:_LONGEST_MESSAGE]), stage)


async def _score_group(job: Job, task: Task, members: "list[_Member]") -> None:
    if not members:
        return
    began = time.perf_counter()
    try:
        with Blame(InternalError, "scoring the group"):
            rollouts = [member.episode.rollout for member in members]
            scores = await job.environment.rubric.score_group(task, rollouts, job.services.graders)
            for member, score in zip(members, scores, strict=True):
                assert member.score
                member.score.add(score)
    except RolloutFault as fault:
        for member in members:
            member.score = None
            member.errors.append(as_error(fault, "score"))
    for member in members:
        member.timing.score += time.perf_counter() - began


class _Member:
    """One rollout of a job, over all of its tries."""

    episode: Episode
    timing: Timing

    def __init__(self, job: Job, task: Task, index: int, output: RolloutOutput) -> None:
        self.score: Score | None = None
        self.errors: list[RolloutError] = []
        self._job = job
        self._task = task
        self._output = output
        self._began = time.perf_counter()
        self._tries = 0
        self._stage = "setup"
        sampling = job.spec.sampling
        if sampling.seed is not None:  # one seed for all would make a group of identical rollouts
            sampling = replace(sampling, seed=sampling.seed + index)
        model = job.spec.model or job.services.inference.endpoint.model
        self._policy = Policy(model, sampling, job.run.group, job.spec.max_staleness)

    async def play(self) -> None:
        try:
            self.score = await self._job.services.config.retries.rollout.run(self._try)
        except RolloutFault:
            return
        self.errors.clear()  # earlier tries show in `attempt`

    async def _try(self) -> Score:
        job = self._job
        self._tries += 1
        self.timing = Timing(time.time())
        self.episode = Episode(self._output.rollout_id, self._task, self._policy, job.environment, job.services)
        try:
            with Blame(InternalError, "envserver"):
                try:
                    return await self._stages()
                finally:
                    await self.episode._close()
        except RolloutFault as fault:
            self.errors.append(as_error(fault, self._stage))
            raise

    async def _stages(self) -> Score:
        environment, services = self._job.environment, self._job.services
        if environment.has_setup or environment.hosts or environment.harness.uses_runtime:
            await self._timed("setup", self._setup())
        await self._timed("run", self.episode._drive(self._run_harness()))
        if environment.has_finalize:
            finalize = self.episode._hook("finalize", environment.taskset.finalize, services.config.timeout.finalize)
            await self._timed("finalize", finalize)
        score: Score = await self._timed(
            "score", environment.rubric.score(self._task, self.episode.rollout, services.graders)
        )
        return score

    async def _timed(self, stage: str, work: Awaitable[Any]) -> Any:
        self._stage = stage
        began = time.perf_counter()
        try:
            return await work
        finally:
            setattr(self.timing, stage, time.perf_counter() - began)

    async def _setup(self) -> None:
        environment, hosts = self._job.environment, self._job.environment.hosts
        # A tool that had to wait for the sandbox would time out, and that would be scored as the policy's failure.
        tools_need_it = hosts and hosts.tools and (self._task.sandbox or environment.taskset.sandbox)
        if environment.harness.uses_runtime or tools_need_it:
            await self.episode.runtime()
        if environment.has_setup:
            await self.episode._hook("setup", environment.taskset.setup, self._job.services.config.timeout.setup)
        if hosts:
            await self.episode._open(hosts)

    async def _run_harness(self) -> None:
        with Blame(HarnessError, "the harness"):
            await self._job.environment.harness.run(self.episode)

    def finish(self) -> RolloutOutput:
        output, rollout = self._output, self.episode.rollout
        output.attempt += self._tries - 1
        output.timing = self.timing
        output.timing.total = time.perf_counter() - self._began
        self.episode.session._write_to(output)
        output.is_truncated = rollout.is_truncated
        output.stop_condition = rollout.stop_condition
        output.answer = to_serializable(self._task.answer)
        if rollout.info:
            info = to_serializable(rollout.info)
            output.info = info if isinstance(info, dict) else {"info": info}
        if columns := self._job.spec.state_columns:
            output.state = _columns(rollout.state, columns)
        output.errors = self.errors
        if self.score:
            output.reward, output.is_completed = self.score.reward, True
            output.metrics |= self.score.metrics
        elif not self.errors:
            output.errors = [as_error(SELF_CANCELLED, self._stage)]
        return output


def _columns(state: Any, names: list[str]) -> dict[str, Any]:
    """A column that this rollout never set is None."""
    if isinstance(state, Mapping):
        return {name: to_serializable(state.get(name)) for name in names}
    return {name: to_serializable(getattr(state, name, None)) for name in names}
