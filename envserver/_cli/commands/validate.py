"""`envserver validate`."""

from __future__ import annotations

import asyncio
import contextlib
import multiprocessing
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Self

import structlog
import uvloop
from pydantic import Field, PositiveInt, model_validator

from envserver._broker.config import ServeConfig
from envserver._cli.commands import Command
from envserver._cli.commands.one_taskset import one_taskset
from envserver._cli.terminal import clipped, one_line
from envserver.workers import logs
from envserver.workers.config import RolloutConfig, TasksetChoice
from envserver.workers.errors import ConfigError

if TYPE_CHECKING:
    from envserver.protocol.catalog import TasksetInfo
    from envserver.workers.running.environment import Environment
    from envserver.workers.running.validation import Verdict
    from envserver.workers.scoring.grader_pool import Graders

log = structlog.get_logger()

_FAILURES_SHOWN = 10
_LOG_INTERVAL = 30.0
_FAILED, _NO_GOLD = 1, 2


class ValidateSettings(ServeConfig):
    taskset: TasksetChoice | None = None
    """What to check: an installed name (see `envserver list`), a module or a .py file."""
    num_tasks: int = Field(-1, ge=-1)
    """How many tasks; -1 is all of them."""
    concurrency: PositiveInt = 4
    """Tasks checked at once. Each takes two rollouts."""
    inference_url: str | None = None
    """An OpenAI-style base URL, ending in /v1, for a taskset's judge or improvised user."""

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        """Replaces the server's own check: no server is started."""
        return self


class _Report:
    def __init__(self, tasks: int) -> None:
        self._tasks = tasks
        self._checked: Counter[str] = Counter()
        self._failed: Counter[str] = Counter()
        self._first_failures: list[Verdict] = []
        self._log_due = time.monotonic() + _LOG_INTERVAL

    def add(self, verdict: Verdict) -> None:
        self._checked[verdict.answer] += 1
        if verdict.problem:
            self._failed[verdict.answer] += 1
            by_task = sorted([*self._first_failures, verdict], key=lambda failure: failure.example_id)
            self._first_failures = by_task[:_FAILURES_SHOWN]
        if time.monotonic() >= self._log_due:
            self._log_due = time.monotonic() + _LOG_INTERVAL
            log.info("validating", done=self._checked["empty"], failures=self._failed.total(), total=self._tasks)

    @property
    def status(self) -> int:
        return _FAILED if self._failed else 0 if self._checked["gold"] else _NO_GOLD

    def lines(self) -> list[str]:
        passed = self._checked - self._failed
        gold = f"{passed['gold']} of {self._checked['gold']} gold answers score full marks"
        if not self._checked["gold"]:
            gold = "it offers no gold answer, so nothing shows that a right answer is rewarded"
        elif without := self._tasks - self._checked["gold"]:
            gold += f"; {without} of the tasks offer none"
        lines = [gold, f"{passed['empty']} of {self._tasks} empty answers score less than full marks"]
        if self._failed:
            lines += ["", *map(_failure, self._first_failures)]
        if (more := self._failed.total() - _FAILURES_SHOWN) > 0:
            lines.append(f"and {more} more")
        return lines


def _failure(verdict: Verdict) -> str:
    info = f"; info: {verdict.output.info}" if verdict.output.info else ""
    return clipped(one_line(f"task {verdict.example_id}, {verdict.answer} answer: {verdict.problem}{info}"), 400)


async def _validate(environment: Environment, config: RolloutConfig, graders: Graders, concurrency: int) -> _Report:
    from envserver.workers.running.services import Services
    from envserver.workers.running.validation import Validator, connect_for_validation

    this_task = asyncio.current_task()
    assert this_task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, this_task.cancel)  # so that sandboxes are removed
    report, services = _Report(environment.size), Services(config, graders)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(services.close)
        stack.push_async_callback(environment.close)
        await connect_for_validation(services)
        await environment.start()
        await Validator(environment, services).check_all(concurrency, report.add)
    return report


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
    from envserver.workers.scoring.grader_pool import Graders  # not needed for --help

    sys.path.append(str(Path.cwd()))  # a taskset may be a module there
    environment = _load(settings)
    if not environment.size:
        raise ConfigError(f"{environment.name} has no tasks to check")
    _check_repeatable(environment, settings)
    graders = Graders(environment.rubric.plain_methods, settings.worker.graders)  # forks, so it precedes the loop
    try:
        report = uvloop.run(_validate(environment, settings, graders, settings.concurrency))
    except asyncio.CancelledError:
        return 128 + signal.SIGTERM
    print(*(one_line(environment.name), *report.lines()), sep="\n")
    return report.status


COMMAND = Command(
    ValidateSettings,
    _run,
    argument="taskset",
    short={"n": "num_tasks"},
    withheld=ServeConfig.model_fields.keys() - RolloutConfig.model_fields.keys() - {"taskset"},
)
