"""A request from start to end: setup, run, finalize, score and teardown for each rollout, then the group's rewards."""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from envserver.protocol.messages import Run
from envserver.protocol.output import POLICY, Prefix, RolloutError, RolloutOutput, Timing, set_rewards
from envserver.protocol.request import RunSpec
from envserver.protocol.status import RunningRollout
from envserver.workers.authoring.rollout import Record, record_of
from envserver.workers.authoring.taskset import Task
from envserver.workers.errors import HarnessError, InternalError, RolloutFault
from envserver.workers.harnesses.episode import Episode
from envserver.workers.running.environment import Environment
from envserver.workers.running.outputs import SELF_CANCELLED, as_error, write_replay, write_rollout, write_traces
from envserver.workers.running.resources import RolloutResources
from envserver.workers.running.scripted import Script, ScriptedModel
from envserver.workers.running.services import Services
from envserver.workers.scoring.rubric import Score
from envserver.workers.serializable import to_serializable
from envserver.workers.session.replay import Replay, check_prefix
from envserver.workers.session.session import CallSettings
from envserver.workers.user_code import Blame

_GROUP = "its group's rollouts and rewards"


@dataclass(slots=True)
class Job:
    """One request, as a worker runs it."""

    run: Run
    spec: RunSpec
    attempt: int
    environment: Environment
    services: Services
    scripts: Sequence[Script] = ()
    """One for each rollout, to reply in the model's place."""
    prefixes: Sequence[Prefix] = ()
    """One for each rollout, in place of the request's, which is the same for all."""


async def run_job(job: Job, members: "list[RolloutRun] | None" = None) -> list[RolloutOutput]:
    """Run a request's rollouts, and return one output for each, whatever happens short of cancellation.

    The rollouts are put in `members`, for a caller that looks at them meanwhile.
    """
    outputs = job.run.blank_outputs(job.attempt)
    try:
        job.environment.check_columns(job.spec.state_columns)
        if job.spec.sampling.teacher:
            job.services.teachers.named(job.spec.sampling.teacher)
        task = job.environment.task(job.run.example_id, job.spec.task)
        for prefix in [job.spec.prefix] if job.spec.prefix else job.prefixes:
            check_prefix(prefix)
    except RolloutFault as fault:
        for output in outputs:
            output.errors = [as_error(fault, "request")]
        return outputs
    members = [] if members is None else members
    members += [RolloutRun(job, task, index, output) for index, output in enumerate(outputs)]
    if len(members) == 1:
        await members[0].play()
    else:
        async with asyncio.TaskGroup() as group:
            for member in members:
                group.create_task(member.play())
    if job.environment.rubric.scores_groups:
        await _score_group(job, task, [member for member in members if member.score and not member.floored])
    return [member.finish() for member in members]


async def _score_group(job: Job, task: Task, members: "list[RolloutRun]") -> None:
    if not members:
        return
    began = time.perf_counter()
    try:
        with Blame(InternalError, "scoring the group"):
            rollouts = [member.resources.rollout for member in members]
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


class RolloutRun:
    """Takes one rollout of a job through its stages, as many times as its retries allow."""

    resources: RolloutResources
    timing: Timing
    floored: RolloutError | None = None
    _stage_began = 0.0

    def __init__(self, job: Job, task: Task, index: int, output: RolloutOutput) -> None:
        self.score: Score | None = None
        self.errors: list[RolloutError] = []
        self._job = job
        self._task = task
        self._output = output
        self._script = job.scripts[index] if job.scripts else None
        self._prefix = job.prefixes[index] if job.prefixes else job.spec.prefix
        self._began = time.perf_counter()
        self._tries = 0
        self._stage = "setup"
        self._between: str | None = "its start"
        """What it waits for while no try is running."""
        sampling = job.spec.sampling
        if sampling.seed is not None:  # one seed for all would make a group of identical rollouts
            sampling = replace(sampling, seed=sampling.seed + job.run.first + index)
        model = job.spec.model or job.services.inference.endpoint.model
        self._settings = CallSettings(model, sampling, job.run.group, job.environment.limits, job.spec.max_staleness)

    async def play(self) -> None:
        try:
            self.score = await self._job.environment.retries.rollout.run(self._try)
        except RolloutFault:
            self._between = _GROUP
            return
        self.errors.clear()  # earlier tries show in `attempt`
        if teacher := self._job.spec.sampling.teacher:
            self._between = f"the teacher {teacher}"
            await self._ask_teacher(teacher)
        self._between = _GROUP

    @property
    def time_goes_to(self) -> str:
        """Which of the status's `STAGES` it is in."""
        if self._stage != "run":
            return self._stage
        return "model" if any(each.is_waiting for each in self.resources.agents.sessions.values()) else "harness"

    def whereabouts(self) -> RunningRollout:
        output, age = self._output, time.perf_counter() - self._began
        found = RunningRollout(output.rollout_id, output.task, output.example_id, age=age, stage=self._stage)
        if self._between:
            found.waits_for = self._between
        else:
            resources = self.resources
            waits = [*self._job.environment.rubric.running(resources.rollout), *resources.waits_for()]
            found.stage = "teardown" if resources.is_closing else self._stage
            found.waits_for = " and ".join(waits) or ("the harness" if found.stage == "run" else "its sandbox")
        found.turns = self.resources.rollout.turns if self._tries else 0
        return found

    def so_far(self) -> RolloutOutput:
        """Return an output with the turns until now and no reward. The rollout is left as it is.

        It shares the rollout's messages and tokens, so it must be encoded before the rollout goes on.
        """
        output = replace(self._output)
        if self._tries:
            resources = self.resources
            output.attempt += self._tries - 1
            output.timing = replace(self.timing, total=time.perf_counter() - self._began)
            if self._stage_began:
                setattr(output.timing, self._stage, time.perf_counter() - self._stage_began)
            output.timing.model = min(
                output.timing.run, sum(s.model_seconds for s in resources.agents.sessions.values())
            )
            turns = [replace(turn) for turn, _ in record_of(resources.rollout).turns]
            write_traces(output, resources.agents.traces.values(), turns)
            output.logprobs_mode = self._job.services.inference.endpoint.logprobs_mode if output.branches else ""
        return output

    async def _ask_teacher(self, name: str) -> None:
        agents, began = self.resources.agents, time.perf_counter()
        turns = [(trace, turn) for trace in agents.traces.values() if trace.is_trained for turn in trace.turns]
        has_media = any(trace.graph.media(turn.message) for trace, turn in turns)
        try:
            teacher = self._job.services.teachers.named(name)
            await teacher.annotate(agents.branches, [turn for _, turn in turns], has_media=has_media)
        except RolloutFault as fault:
            self.score, self.errors = None, [as_error(fault, "score")]
        self.timing.score += time.perf_counter() - began

    def finish(self) -> RolloutOutput:
        output, resources = self._output, self.resources
        agents, record = resources.agents, record_of(resources.rollout)
        output.attempt += self._tries - 1
        output.timing = self.timing
        for session in agents.sessions.values():
            self.timing.model = min(self.timing.run, self.timing.model + session.model_seconds)
        output.timing.total = time.perf_counter() - self._began
        output.answer = to_serializable(self._task.answer)
        write_traces(output, agents.traces.values(), [turn for turn, _ in record.turns])
        if agents.replay:
            write_replay(output, agents.replay.has_diverged)
        output.logprobs_mode = self._job.services.inference.endpoint.logprobs_mode if output.branches else ""
        write_rollout(output, resources.rollout, self._job.spec.state_columns)
        resources.release_rollout()
        output.errors = self.errors
        if self.score:
            self._write_score(self.score, record)
        elif not self.errors:
            output.errors = [as_error(SELF_CANCELLED, self._stage)]
        return output

    def _write_score(self, score: Score, record: Record) -> None:
        output = self._output
        output.metrics |= score.metrics
        output.floored = self.floored
        if not (record.credits or score.by_agent) and self.resources.agents.names == (POLICY,):
            output.reward, output.is_completed = score.reward, True
            return
        try:
            for (turn, _), credit in zip(record.turns, record.credit_by_turn(), strict=True) if record.credits else ():
                turn.credit = credit
                score.add_for(turn.agent, credit)
            set_rewards(output, score.rewards(self.resources.agents.rewarded(score.by_agent)))
        except RolloutFault as fault:  # the sum is too large for a float
            output.errors = [as_error(fault, "score")]
        if record.credits and output.reward is not None:
            output.metrics["credit"] = sum(turn.credit for turn in output.trajectory)

    async def _try(self) -> Score:
        job = self._job
        self._tries += 1
        self._between = None
        self.timing = Timing(time.time())
        self.resources = resources = RolloutResources(
            self._output.rollout_id, self._task, job.environment, job.services
        )
        self._scripted = ScriptedModel(self._script, self._task, resources.rollout) if self._script else None
        model = job.services.inference.model_for(job.spec.sampling, several_turns=job.environment.needs.several_turns)
        resources.add_agents(self._scripted or model, self._settings)
        resources.agents.replay = Replay(self._prefix) if self._prefix else None
        try:
            with Blame(InternalError, "envserver"):
                try:
                    return await self._score_or_blame()
                finally:
                    await resources.close()
        except RolloutFault as fault:
            self.errors.append(as_error(fault, self._stage))
            self._between = "another try"
            raise

    async def _score_or_blame(self) -> Score:
        resources, self.floored, self._judged_since = self.resources, None, math.inf
        try:
            score = await self._stages()
        except RolloutFault as fault:
            await resources.rule_out_host(self._judged_since, fault)
            verdict = resources.outcome.judge(fault, self._job.environment.floor_reward)
            if isinstance(verdict, RolloutFault):
                raise verdict from fault.__cause__
            self.floored = as_error(fault, self._stage)
            record_of(resources.rollout).credits.clear()
            return Score(verdict, {"floored": 1.0})
        if resources.may_have_met_host_fault:
            await resources.rule_out_host(self._judged_since)
        return score

    async def _stages(self) -> Score:
        environment, resources = self._job.environment, self.resources
        try:
            if environment.needs_setup:
                self._begin("setup")
                await resources.set_up()
            self._begin("run")
            await self._run()
            self._judged_since = time.monotonic()
            if environment.has_finalize:
                self._begin("finalize")
                await resources.call_hook("finalize", environment.taskset.finalize, environment.timeout.finalize)
            self._begin("score")
            return await environment.rubric.score(self._task, resources.rollout, self._job.services.graders)
        finally:
            self._begin(self._stage)
            self._stage_began = 0.0

    def _begin(self, stage: str) -> None:
        """Note the time of the stage that has ended, and start the next."""
        now = time.perf_counter()
        if self._stage_began:
            setattr(self.timing, self._stage, now - self._stage_began)
        self._stage, self._stage_began = stage, now

    async def _run(self) -> None:
        resources = self.resources
        try:
            await resources.outcome.run(self._run_harness())
        finally:
            if resources.tools:
                await resources.tools.close()
            if self._scripted:
                await self._scripted.close()
        if (replay := resources.agents.replay) and not resources.outcome.fault:
            replay.check_all_replayed()
            if replay.prefix.replay_only:
                resources.outcome.end_as(replay.prefix.rollout)
        resources.outcome.conclude()

    async def _run_harness(self) -> None:
        with Blame(HarnessError, "the harness"):
            await self._job.environment.harness.run(Episode(self.resources))
