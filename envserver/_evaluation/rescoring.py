"""Scores a saved run again, by replaying each rollout in today's environment."""

import asyncio
import contextlib
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from envserver._evaluation.lines import from_line, to_line
from envserver._evaluation.saved_run import RESULTS
from envserver.protocol.messages import Run
from envserver.protocol.output import RolloutOutput, Turn, set_rewards, void
from envserver.protocol.request import RunSpec
from envserver.workers.running.environment import Environment
from envserver.workers.running.lifecycle import Job, run_job
from envserver.workers.running.services import Services

_SHOWN = 10
_TOKEN_METRICS = ("forks", "drifts", "diverged")
"""They describe the saved tokens, so a replay's values do not replace them."""


class _Member(msgspec.Struct, frozen=True):
    task: str
    group_id: str


@dataclass
class Changes:
    """What scoring again has changed so far."""

    rescored: int = 0
    changed: int = 0
    kept: int = 0
    """Rollouts that were copied as they are: another taskset's, or those that never got to be scored."""
    damaged: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    sums: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(lambda: [0.0, 0.0, 0]))
    """For the reward and each metric: the sum before, the sum after, and how many rollouts have both."""
    examples: list[str] = field(default_factory=list)

    def add(self, before: RolloutOutput, after: RolloutOutput) -> None:
        self.rescored += 1
        old, new = ({**output.metrics, "reward": output.reward} for output in (before, after))
        for name, value in new.items():
            if value is not None and (was := old.get(name)) is not None:
                self.sums[name] = [total + more for total, more in zip(self.sums[name], (was, value, 1), strict=True)]
        if after.error:
            self.failures[after.error.type] += 1
        elif _agree(before.rewards, after.rewards):
            return
        self.changed += not after.error
        if len(self.examples) < _SHOWN:
            self.examples.append(
                f"{before.rollout_id}, task {before.example_id}: {_result(before)} -> {_result(after)}"
            )


class Rescorer:
    def __init__(self, environment: Environment, services: Services, saved_name: str, concurrency: int) -> None:
        self.changes = Changes()
        self._environment = environment
        self._services = services
        self._saved_name = saved_name
        self._concurrency = concurrency

    async def rescore(self, folder: Path, write: Callable[[bytes], object]) -> None:
        """Pass `write` the lines of the new run, in the old one's order, but for a group that is scored together."""
        running: deque[asyncio.Task[bytes]] = deque()
        async with asyncio.TaskGroup() as tasks:
            for group in self._groups(folder / RESULTS):
                running.append(tasks.create_task(self._lines(group)))
                if len(running) >= self._concurrency:
                    write(await running.popleft())
            while running:
                write(await running.popleft())

    def _read(self, path: Path) -> Iterator[RolloutOutput]:
        with path.open("rb") as lines:
            for line in filter(bytes.strip, lines):
                try:
                    output = from_line(line)
                except ValueError:
                    self.changes.damaged += 1
                else:
                    yield output

    def _groups(self, path: Path) -> Iterator[list[RolloutOutput]]:
        """Gather a group if it is scored together. A run from before its group reward has its rollouts scattered."""
        sizes = _group_sizes(path) if self._environment.rubric.scores_groups else Counter()
        gathered: defaultdict[_Member, list[RolloutOutput]] = defaultdict(list)
        for output in self._read(path):
            gathered[key := _Member(output.task, output.group_id)].append(output)
            if len(gathered[key]) >= sizes[key]:
                yield gathered.pop(key)
        yield from gathered.values()

    async def _lines(self, group: list[RolloutOutput]) -> bytes:
        due = [output for output in group if output.task == self._saved_name and _ran_to_its_end(output)]
        replayed = dict(zip(map(id, due), await self._replay(due), strict=True)) if due else {}
        lines = []
        for output in group:
            if id(output) in replayed:
                before, output = output, _with_scores(output, replayed[id(output)], self._environment.code)
                self.changes.add(before, output)
            else:
                self.changes.kept += 1
            lines.append(to_line(output))
        return b"".join(lines)

    async def _replay(self, group: list[RolloutOutput]) -> list[RolloutOutput]:
        first, reuse_verdicts = group[0], not self._services.config.inference_url
        prefixes = [replace(output.prefix(), replay_only=True, reuse_verdicts=reuse_verdicts) for output in group]
        run = Run(0, self._environment.name, first.example_id, first.group_id, len(group))
        spec = RunSpec(state_columns=list(first.state), task=first.inline_task)
        return await run_job(Job(run, spec, 1, self._environment, self._services, prefixes=prefixes))


def _group_sizes(path: Path) -> Counter[_Member]:
    sizes: Counter[_Member] = Counter()
    with path.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):
                sizes[msgspec.json.decode(line, type=_Member)] += 1
    return sizes


def _ran_to_its_end(output: RolloutOutput) -> bool:
    fault = output.error or output.floored
    return output.stop_condition is not None and (fault is None or fault.stage in ("finalize", "score"))


def _with_scores(saved: RolloutOutput, replayed: RolloutOutput, code: str) -> RolloutOutput:
    """Return the saved rollout, with its own tokens, and the replay's scores."""
    credits = defaultdict(list)
    for turn in replayed.trajectory:
        credits[_identity(turn, replayed)].append(turn.credit)
    turns = [replace(turn, credit=(credits[_identity(turn, saved)] or [0.0]).pop(0)) for turn in saved.trajectory]
    kept = {name: value for name, value in saved.metrics.items() if name in _TOKEN_METRICS}
    scored = {name: value for name, value in replayed.metrics.items() if name not in _TOKEN_METRICS}
    output = replace(saved, trajectory=turns, metrics=kept | scored, errors=[], floored=replayed.floored, code=code)
    output.branches = [replace(branch, reward=None) for branch in saved.branches]
    if replayed.error:
        void(output, replayed.error)
    else:
        set_rewards(output, replayed.rewards)
        output.answer, output.info, output.state = replayed.answer, replayed.info, replayed.state
        output.untrained = replayed.untrained
    return output


def _identity(turn: Turn, output: RolloutOutput) -> tuple[str, bytes]:
    """Name a turn by its reply, since calls that were open together may be replayed in another order."""
    at = turn.message - len(output.prompt)
    return turn.agent, msgspec.msgpack.encode(output.completion[at] if at >= 0 else output.prompt[at])


def _agree(before: dict[str, float], after: dict[str, float]) -> bool:
    return before.keys() == after.keys() and all(math.isclose(before[name], after[name]) for name in before)


def _result(output: RolloutOutput) -> str:
    if output.error:
        return f"{output.error.type} ({output.error.message})"
    if len(output.rewards) == 1:
        return f"{output.reward:g}"
    return ", ".join(f"{agent} {reward:g}" for agent, reward in output.rewards.items())
