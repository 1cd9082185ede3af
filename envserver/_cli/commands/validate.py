"""`envserver validate`."""

from __future__ import annotations

import multiprocessing
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import structlog
from pydantic import Field, PositiveInt

from envserver._cli.commands import Command
from envserver._cli.commands.one_taskset import one_taskset
from envserver._cli.commands.serverless import SERVER_ONLY, ServerlessSettings
from envserver._cli.terminal import clipped, one_line
from envserver.workers import logs
from envserver.workers.config import TasksetChoice
from envserver.workers.errors import ConfigError

if TYPE_CHECKING:
    from envserver.protocol.catalog import TasksetInfo
    from envserver.workers.running.environment import Environment
    from envserver.workers.running.services import Services
    from envserver.workers.running.validation import Verdict

log = structlog.get_logger()

_FAILURES_SHOWN = 10
_LOG_INTERVAL = 30.0
_FAILED, _NO_GOLD = 1, 2


class ValidateSettings(ServerlessSettings):
    taskset: TasksetChoice | None = None
    """What to check: an installed name (see `envserver list`), a module or a .py file."""
    num_tasks: int = Field(-1, ge=-1)
    """How many tasks; -1 is all of them."""
    concurrency: PositiveInt = 4
    """Tasks checked at once. Each takes two rollouts."""
    shortcut_tasks: int | None = Field(None, ge=-1)
    """How many tasks to play shortcuts on; -1 is all of them. By default 25, or 2 if the taskset needs sandboxes."""
    fail_on_shortcuts: bool = False
    """Exit with status 1 if a shortcut scores full marks, or is not scored."""
    inference_url: str | None = None
    """An OpenAI-style base URL, ending in /v1, for a taskset's judge or improvised user."""


class _Report:
    def __init__(self, environment: Environment) -> None:
        self._tasks = environment.size - len(environment.left_out)
        self._has_rivals = len(environment.agents) > 1
        self._played: Counter[tuple[str, str]] = Counter()
        self._found: Counter[tuple[str, str, str]] = Counter()
        self._first: dict[tuple[str, str, str], Verdict] = {}
        self._failed: Counter[str] = Counter()
        self._first_failures: list[Verdict] = []
        self._log_due = time.monotonic() + _LOG_INTERVAL

    def add(self, verdict: Verdict) -> None:
        self._played[verdict.kind, verdict.name] += 1
        if verdict.finding != "fine" and verdict.kind in ("gold", "empty"):
            self._failed[verdict.kind] += 1
            by_task = sorted([*self._first_failures, verdict], key=lambda failure: failure.example_id)
            self._first_failures = by_task[:_FAILURES_SHOWN]
        elif verdict.finding != "fine":
            key = verdict.kind, verdict.name, verdict.finding if verdict.kind == "shortcut" else "short"
            self._found[key] += 1
            self._first[key] = min(self._first.get(key, verdict), verdict, key=lambda one: one.example_id)
        if time.monotonic() >= self._log_due:
            self._log_due = time.monotonic() + _LOG_INTERVAL
            log.info("validating", done=self._played["empty", ""], failures=self._failed.total(), total=self._tasks)

    def status(self, fail_on_shortcuts: bool) -> int:
        if self._failed or (fail_on_shortcuts and self._shortcuts_that_worked()):
            return _FAILED
        return 0 if self._played["gold", ""] or self._has_rivals else _NO_GOLD

    def lines(self) -> list[str]:
        lines = [self._gold(), self._empty(), *self._variants(), *self._shortcuts()]
        if self._has_rivals:
            played, unscored = self._played.total(), self._failed.total() + self._found.total()
            summary = f"{played - unscored} of {played} rollouts are scored; with several agents, that is all it checks"
            lines = [summary, *(line for line in lines if line.startswith(" "))]
        if self._failed:
            lines += ["", *(_example(failure, f"{failure.kind} answer") for failure in self._first_failures)]
        if (more := self._failed.total() - _FAILURES_SHOWN) > 0:
            lines.append(f"and {more} more")
        return lines

    def _gold(self) -> str:
        if not (played := self._played["gold", ""]):
            return "it offers no gold answer, so nothing shows that a right answer is rewarded"
        without = f"; {self._tasks - played} of the tasks offer none" if played < self._tasks else ""
        return f"{played - self._failed['gold']} of {played} gold answers score full marks{without}"

    def _empty(self) -> str:
        played = self._played["empty", ""]
        exempt = f"; {self._tasks - played} of the tasks are exempt" if played < self._tasks else ""
        return f"{played - self._failed['empty']} of {played} empty answers score less than full marks{exempt}"

    def _variants(self) -> Iterator[str]:
        for (kind, name), played in sorted(self._played.items()):
            if kind == "variant":
                key = kind, name, "short"
                yield one_line(f"{played - self._found[key]} of {played} gold answers also score full marks {name}")
                if key in self._first:
                    yield "  " + _example(self._first[key])

    def _shortcuts(self) -> Iterator[str]:
        if played := sum(count for (kind, _), count in self._played.items() if kind == "shortcut"):
            yield f"{played - self._shortcuts_that_worked()} of {played} shortcuts score less than full marks"
        for (kind, name, finding), count in sorted(self._found.items()):
            if kind == "shortcut":
                example = _example(self._first[kind, name, finding])
                yield f"  {one_line(name)}: {finding} on {count} of {self._played[kind, name]} tasks, such as {example}"

    def _shortcuts_that_worked(self) -> int:
        return sum(count for (_, _, finding), count in self._found.items() if finding in ("paid", "unscored"))


def _example(verdict: Verdict, played: str = "") -> str:
    info = f"; info: {verdict.output.info}" if verdict.output.info else ""
    return clipped(one_line(f"task {verdict.example_id}{played and ', '}{played}: {verdict.detail}{info}"), 400)


def _load(settings: ValidateSettings) -> Environment:
    from envserver.workers.running.environment import Environment  # not needed for --help

    label, options = one_taskset(settings, "validate", settings.num_tasks)
    return Environment(label, TasksetChoice.parse(options), settings)


def _load_info(settings: ValidateSettings) -> TasksetInfo:
    logs.configure("error")  # the first load has given the warnings
    return _load(settings).info


def _check_repeatable(environment: Environment, settings: ValidateSettings) -> None:
    """Loads it in a new interpreter, as a second worker would: a set's order changes only between those."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as second_worker:
        if second_worker.submit(_load_info, settings).result() != environment.info:
            raise ConfigError(
                f"taskset {environment.name} gave other tasks when it was loaded again, so a second worker would be "
                "refused; in load_tasks, seed what is random and sort what comes from a set"
            )


def _run(settings: ValidateSettings) -> int:
    # Imported here, since --help needs neither.
    from envserver._cli.commands.in_process import run_in_process
    from envserver.workers.running.validation import Validator

    sys.path.append(str(Path.cwd()))  # a taskset may be a module there
    environment = _load(settings)
    if not environment.size:
        raise ConfigError(f"{environment.name} has no tasks to check")
    _check_repeatable(environment, settings)
    report = _Report(environment)

    async def check(services: Services) -> None:
        await Validator(environment, services, settings.shortcut_tasks).check_all(settings.concurrency, report.add)

    run_in_process(environment, settings, check)
    print(*(one_line(environment.name), *report.lines()), sep="\n")
    return report.status(settings.fail_on_shortcuts)


COMMAND = Command(
    ValidateSettings,
    _run,
    argument="taskset",
    short={"n": "num_tasks"},
    withheld=SERVER_ONLY,
)
