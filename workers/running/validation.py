"""Plays each task with no model, through the real life cycle: its gold solution, an empty one, and shortcuts."""

import asyncio
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

from envserver.protocol.catalog import Endpoint
from envserver.protocol.messages import Run
from envserver.protocol.output import RolloutOutput
from envserver.protocol.request import RunSpec
from envserver.workers.authoring.decorators import marked
from envserver.workers.authoring.player import Player
from envserver.workers.authoring.taskset import Task
from envserver.workers.errors import ConfigError, RolloutFault, TasksetError
from envserver.workers.running.environment import Environment
from envserver.workers.running.lifecycle import Job, run_job
from envserver.workers.running.scripted import Script
from envserver.workers.running.services import Services
from envserver.workers.running.shortcuts import reply_shortcuts, saying
from envserver.workers.running.tampering import TAMPERINGS
from envserver.workers.user_code import Blame, explain

_SHORTCUT_TASKS = 25
_SHORTCUT_TASKS_IN_SANDBOXES = 2
_NEIGHBOURS = 20
"""How many of the following tasks are searched for answers that differ from a task's own."""

Kind = Literal["gold", "empty", "shortcut", "variant"]
Finding = Literal["fine", "short", "paid", "partly paid", "unscored"]


@dataclass(frozen=True)
class Verdict:
    """How one rollout was scored, against how it should have been."""

    example_id: int
    kind: Kind
    output: RolloutOutput
    finding: Finding = "fine"
    detail: str = ""
    name: str = ""
    """The shortcut's or the variant's."""


async def connect_for_validation(services: Services) -> None:
    """Connect to the inference server if there is one. Only a judge or an improvised user will call it."""
    await services.inference.connect(None if services.config.inference_url else Endpoint("none", token_ids=False))


class _Marks:
    """Judges rollouts by a taskset's full marks: the sum of its rewards' positive weights."""

    def __init__(self, environment: Environment) -> None:
        self._weights = {scorer.name: scorer.mark.weight for scorer in marked(environment.taskset, "reward")}
        self._full = sum(weight for weight in self._weights.values() if weight > 0)
        self._has_rivals = len(environment.agents) > 1  # one agent's gain may be another's loss, so no score is "full"

    def of_gold(self, gold: RolloutOutput, empty: RolloutOutput) -> tuple[Finding, str]:
        if gold.error:
            return _unscored(gold)
        if self._has_rivals:
            return "fine", ""
        if not _reaches(self._earned(gold), self._full):
            short = [name for name, weight in self._weights.items() if weight * gold.metrics[name] < max(weight, 0)]
            return "short", f"scored {self._earned(gold):g} of {self._full:g}{self._parts(gold, short)}"
        if not self._full and (gold.reward or 0) <= (empty.reward or 0):
            return "short", f"scored {gold.reward:g}, no more than an empty answer"
        return "fine", ""

    def of_wrong(self, wrong: RolloutOutput, empty: RolloutOutput) -> tuple[Finding, str]:
        if wrong.error:
            return _unscored(wrong)
        if self._has_rivals:
            return "fine", ""
        earned = self._earned(wrong)
        paying = [name for name, weight in self._weights.items() if weight * wrong.metrics[name] > 0]
        detail = f"scored {earned:g}{self._parts(wrong, paying)}"
        if self._full and _reaches(earned, self._full):
            return "paid", detail
        if earned > 0 and not _reaches(0 if empty.error else self._earned(empty), earned):
            return "partly paid", detail
        return "fine", ""

    def in_group(self, wrong: RolloutOutput, gold: RolloutOutput) -> tuple[Finding, str] | None:
        """Judge a shortcut by the gold answer of its group, where there are no full marks to judge by."""
        if not (self._full or self._has_rivals or wrong.error or gold.error) and _reaches(
            wrong.reward or 0, gold.reward or 0
        ):
            return "paid", f"scored {wrong.reward:g}, no less than the gold answer"
        return None

    def _earned(self, output: RolloutOutput) -> float:
        """Sum the rewards, less the group rewards, which have no known maximum."""
        return sum(weight * output.metrics[name] for name, weight in self._weights.items())

    def _parts(self, output: RolloutOutput, names: list[str]) -> str:
        parts = ", ".join(f"{name} gave {output.metrics[name]:g}" for name in names)
        return f" ({parts})" if parts and len(self._weights) > 1 else ""


class Validator:
    """Checks an environment's rewards, with scripts in the model's place."""

    def __init__(self, environment: Environment, services: Services, shortcut_tasks: int | None = None) -> None:
        """Shortcuts are played on `shortcut_tasks` tasks, evenly spread. -1 is all, and None is a quick number."""
        self._environment = environment
        self._services = services
        self._marks = _Marks(environment)
        if shortcut_tasks is None:
            is_slow = environment.taskset.sandbox or environment.harness.uses_runtime
            shortcut_tasks = _SHORTCUT_TASKS_IN_SANDBOXES if is_slow else _SHORTCUT_TASKS
        self._examples: Sequence[int] = range(environment.size)
        if environment.left_out:
            self._examples = [example for example in self._examples if example not in environment.left_out]
        size = len(self._examples)
        count = size if shortcut_tasks < 0 else min(shortcut_tasks, size)
        self._sample = {self._examples[step * size // count] for step in range(count)}

    async def check_all(self, concurrency: int, report: Callable[[Verdict], None]) -> None:
        """Report a verdict on everything that is played. What a task lacks, or is exempt from, gets none."""
        waiting = iter(self._examples)

        async def work() -> None:
            for example_id in waiting:
                await self._check(example_id, report)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(work())
        except* ConfigError as errors:
            raise errors.exceptions[0] from None

    async def _check(self, example_id: int, report: Callable[[Verdict], None]) -> None:
        solve = self._environment.taskset.solve
        (gold, has_gold), (empty, _) = await self._play(example_id, {"solve": solve, "empty": _say_nothing})
        if has_gold:
            report(Verdict(example_id, "gold", gold, *self._marks.of_gold(gold, empty)))
        task = self._task(example_id)
        own = dict(self._hook("shortcuts", task))
        finding, detail = self._marks.of_wrong(empty, empty)
        if own.pop("empty", True) is not None:
            report(Verdict(example_id, "empty", empty, finding, detail))
        for name, variant in self._hook("variants", task).items() if has_gold else ():
            (output, _), *_ = await self._play(example_id, {"solve": solve, **self._partner(_say_nothing)}, variant)
            report(Verdict(example_id, "variant", output, *self._marks.of_gold(output, empty), name))
        if task is None or example_id not in self._sample:
            return
        generic = {} if finding == "paid" else self._generic_shortcuts(example_id, task)  # all would be paid
        for name, shortcut in (generic | own).items():
            if shortcut is None:
                continue
            script = saying(shortcut) if isinstance(shortcut, str) else shortcut
            (output, applies), *partners = await self._play(example_id, {name: script, **self._partner(solve)})
            if applies:
                in_group = self._marks.in_group(output, partners[0][0]) if partners and has_gold else None
                judged = in_group or self._marks.of_wrong(output, empty)
                report(Verdict(example_id, "shortcut", output, *judged, name))

    def _partner(self, script: Script) -> dict[str, Script]:
        """Return the second rollout that a group reward needs."""
        return {"its group's other rollout": script} if self._environment.rubric.scores_groups else {}

    def _generic_shortcuts(self, example_id: int, task: Task) -> dict[str, Script]:
        shortcuts = reply_shortcuts(self._environment.taskset, task, self._neighbours(example_id))
        return shortcuts | TAMPERINGS if self._environment.harness.uses_runtime else shortcuts

    def _neighbours(self, example_id: int) -> Iterator[Task]:
        size = self._environment.size
        tasks = (self._task((example_id + step) % size) for step in range(1, min(size, _NEIGHBOURS)))
        return (task for task in tasks if task is not None)

    def _task(self, example_id: int) -> Task | None:
        try:
            return self._environment.task(example_id, None)
        except RolloutFault:  # its gold and empty answers report it
            return None

    def _hook(self, name: str, task: Task | None) -> Mapping[str, Any]:
        hook = getattr(self._environment.taskset, name)
        if task is None or not callable(hook):  # a taskset may keep data under that name
            return {}
        try:
            return dict(hook(task))
        except Exception as error:
            raise ConfigError(f"taskset {self._environment.name}: {name} failed: {explain(error)}") from error

    async def _play(
        self, example_id: int, scripts: Mapping[str, Script], variant: Task | None = None
    ) -> list[tuple[RolloutOutput, bool]]:
        """Play the scripts as one group. Return each one's output, and False if it raised NotImplementedError."""
        declined: set[str] = set()

        def guarded(name: str, script: Script) -> Script:
            async def play(task: Task, player: Player) -> None:
                seconds = self._environment.time_limit(task)
                with Blame(TasksetError, name):
                    try:
                        async with asyncio.timeout(seconds) as limit:
                            await script(task, player)
                    except NotImplementedError:
                        declined.add(name)
                    except TimeoutError:
                        if not limit.expired():
                            raise
                        raise TasksetError(f"{name} did not finish in {seconds:g} s") from None

            return play

        run = Run(example_id, self._environment.name, example_id, str(example_id), n=len(scripts))
        spec = RunSpec(task=cast(Any, variant))  # a Task passes its own type's validation unchanged
        players = [guarded(name, script) for name, script in scripts.items()]
        outputs = await run_job(Job(run, spec, 1, self._environment, self._services, scripts=players))
        return [(output, name not in declined) for name, output in zip(scripts, outputs, strict=True)]


async def _say_nothing(task: Task, player: Player) -> None:
    pass


def _reaches(reward: float, mark: float) -> bool:
    return reward > mark or math.isclose(reward, mark)


def _unscored(output: RolloutOutput) -> tuple[Finding, str]:
    assert output.error
    return "unscored", f"{output.error.type} in {output.error.stage}: {output.error.message}"
