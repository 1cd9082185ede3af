"""`save_rollouts` and `load_rollouts`, for a trainer that keeps its own outputs."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from envserver._evaluation.lines import from_line, to_line
from envserver._evaluation.saved_run import RESULTS, read_metadata, run_folder
from envserver._recording.growing_run import GrowingRun
from envserver.protocol.output import RolloutOutput

Outputs = RolloutOutput | Iterable["Outputs"]

log = logging.getLogger("envserver")


def save_rollouts(outputs: Outputs, folder: str | os.PathLike[str]) -> None:
    """Adds outputs, groups or a batch to the saved run in `folder`, which `envserver view` reads.

    The first call starts the run. Several processes may add to one. A call that raises has added nothing.
    """
    lines = b"".join(map(to_line, _flattened(outputs)))
    with GrowingRun(Path(folder).expanduser(), "saved") as run:
        run.append(lines)


def load_rollouts(folder: str | os.PathLike[str]) -> Iterator[RolloutOutput]:
    """Yields the outputs of a saved or recorded run, in order. A damaged line is left out, with a warning."""
    run = run_folder(Path(folder).expanduser())
    read_metadata(run)  # refuses another format now, and not at the first `next`
    return _read(run / RESULTS)


def _read(path: Path) -> Iterator[RolloutOutput]:
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            try:
                output = from_line(line)
            except ValueError as error:
                log.warning("line %d of %s is damaged, and left out: %s", number, path, error)
            else:
                yield output


def _flattened(outputs: Outputs) -> Iterator[RolloutOutput]:
    if isinstance(outputs, RolloutOutput):
        yield outputs
    elif isinstance(outputs, Iterable) and not isinstance(outputs, str | bytes):
        for inner in outputs:
            yield from _flattened(inner)
    else:
        raise TypeError(f"save_rollouts takes RolloutOutputs and then a folder, not {outputs!r:.80}")
