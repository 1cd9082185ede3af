"""Shows an evaluation's progress: a bar on a terminal, and a log line now and then anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from envserver._evaluation.summary import ResultTally

log = structlog.get_logger()

_LOG_INTERVAL = 30.0


@contextmanager
def progress(tally: ResultTally, total: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call when the tally has changed."""
    if not sys.stderr.isatty():
        yield _logger(tally, total)
        return
    columns = ("rollouts", BarColumn(), MofNCompleteColumn(), "{task.description}")
    clocks = (TimeElapsedColumn(), TimeRemainingColumn())
    with Progress(*columns, *clocks, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, completed=tally.rollouts)
        yield lambda: bar.update(task, completed=tally.rollouts, description=_unscored(tally))


def _unscored(tally: ResultTally) -> str:
    return f"{tally.rollouts - tally.scored} unscored" if tally.rollouts > tally.scored else ""


def _logger(tally: ResultTally, total: int) -> Callable[[], None]:
    due = time.monotonic() + _LOG_INTERVAL

    def report() -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _LOG_INTERVAL
            log.info("evaluating", done=tally.rollouts, scored=tally.scored, total=total)

    return report
