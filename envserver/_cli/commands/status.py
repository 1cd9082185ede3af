"""`envserver status`."""

import datetime
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import msgspec
from rich.live import Live
from rich.text import Text

from envserver._broker.config import Address
from envserver._cli.commands import Command
from envserver._cli.terminal import clipped, one_line, table
from envserver.protocol.client import Client
from envserver.protocol.errors import ServerUnavailable
from envserver.protocol.messages import DEFAULT_ADDRESS
from envserver.protocol.status import STAGES, RecordingStatus, Status, Totals, WorkerStatus
from envserver.workers.options import Options

_TIMEOUT = 5.0
_REFRESH = 1.0
_CODE_NOTES = {"old": "finishing on the old code", "new": "waiting for the reload"}

# Pydantic keeps a deprecated method of that name, and warns of a field that hides it.
warnings.filterwarnings("ignore", 'Field name "json" in "StatusSettings"')


class StatusSettings(Options):
    server: Address = DEFAULT_ADDRESS
    """The server's --bind address."""
    key: Path | None = None
    """A client key from `envserver keys`, if the server has keys."""
    json: bool = False  # type: ignore[assignment]
    """Print one line of JSON."""
    watch: bool = False
    """Refresh every second, until Ctrl-C."""


def _run(settings: StatusSettings) -> None:
    reports = _reports(settings)
    first = next(reports)
    if not settings.watch:
        print(first)
    elif sys.stdout.isatty() and not settings.json:
        with Live(Text(first), auto_refresh=False) as live:
            for report in reports:
                live.update(Text(report), refresh=True)
    else:
        end = "\n" if settings.json else "\n\n"
        print(first, end=end, flush=True)
        for report in reports:
            print(report, end=end, flush=True)


def _reports(settings: StatusSettings) -> Iterator[str]:
    """Yields a report each second. Once the server has answered, its absence is a report and not an error."""
    answered = False
    while True:
        try:
            with Client(settings.server, key=settings.key, reconnect_timeout=_TIMEOUT) as client:
                while True:
                    status, answered = client.status(), True
                    yield msgspec.json.encode(status).decode() if settings.json else render(status)
                    time.sleep(_REFRESH)
        except ServerUnavailable as error:
            if not answered:
                raise
            absence = {"state": "unreachable", "diagnosis": str(error)}
            yield msgspec.json.encode(absence).decode() if settings.json else one_line(str(error))


def render(status: Status) -> str:
    recent, span = status.recent, max(status.recent_seconds, 1e-9)
    stages = (f"{stage} {recent.seconds.get(stage, 0) / max(recent.rollouts, 1):.3f} s" for stage in STAGES)
    capacity = sum(worker.capacity for worker in status.workers)
    overview = [
        ("state", f"{status.state}, up {datetime.timedelta(seconds=int(status.uptime))}, clients {status.clients}"),
        ("queue", f"{status.queued} queued, {status.running} of {capacity} running, {status.undelivered} undelivered"),
        ("faults", f"{status.workers_lost} workers lost, {status.requeued} requeued"),
        (f"last {span:.0f} s", f"{recent.rollouts / span:.1f} rollouts/s, {recent.sampled_tokens / span:.0f} tokens/s"),
        ("  reward", _reward(recent)),
        ("  per rollout", ", ".join(stages) if recent.rollouts else "-"),
        *([("recording", _recording(status.recording))] if status.recording else []),
        *([("reloads", str(status.reloads))] if status.reloads else []),
        ("bottleneck", f"{status.bottleneck}: {status.diagnosis}"),
        *(("problem", one_line(str(problem))) for problem in status.problems),
    ]
    workers = [("worker", "running", "loop lag", "cpu", "memory", "tasksets", ""), *map(_worker_row, status.workers)]
    tasksets = [("taskset", "rollouts", "reward", "truncated", "errors")]
    for name, totals in status.tasksets.items():
        errors = ", ".join(f"{kind} {count}" for kind, count in sorted(totals.errors.items())) or "0"
        tasksets.append((name, str(totals.rollouts), _reward(totals), str(totals.truncated), errors))
    return "\n\n".join((table(overview), table(workers), table(tasksets)))


def _recording(recording: RecordingStatus) -> str:
    dropped = ", ".join(f"{count} ({cause})" for cause, count in recording.dropped.items()) or "0"
    text = f"{recording.saved} saved to {recording.folder} ({recording.size / 2**20:.0f} MB), dropped {dropped}"
    return one_line(f"{text}; {recording.problem}" if recording.problem else text)


def _worker_row(worker: WorkerStatus) -> tuple[str, ...]:
    vitals = worker.vitals
    return (
        worker.name,
        f"{worker.running}/{worker.capacity}",
        f"{vitals.loop_lag * 1000:.0f} ms",
        f"{vitals.cpu:.0%}",
        f"{vitals.memory_mb:.0f} MB",
        clipped(",".join(worker.tasksets), 40),
        "leaving" if vitals.leaving else "paused" if vitals.paused else _CODE_NOTES.get(worker.code, ""),
    )


def _reward(totals: Totals) -> str:
    return f"{totals.reward_sum / totals.scored:.3f}" if totals.scored else "-"


COMMAND = Command(StatusSettings, _run, argument="server")
