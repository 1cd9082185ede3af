"""`envserver ps`."""

import contextlib
import datetime
import queue
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import msgspec
from pydantic import model_validator

from envserver._broker.config import Address
from envserver._cli.commands import Command
from envserver._cli.terminal import one_line, table
from envserver.protocol import features
from envserver.protocol import messages as wire
from envserver.protocol.connection import Connection
from envserver.protocol.errors import RequestError
from envserver.protocol.keys import KeyFile
from envserver.protocol.ledger import Query
from envserver.protocol.output import Message, RolloutOutput
from envserver.protocol.status import RunningRollout
from envserver.workers.options import Options

_TIMEOUT = 10.0
_REFRESH = 0.5

# Pydantic keeps a deprecated method of that name, and warns of a field that hides it.
warnings.filterwarnings("ignore", 'Field name "json" in "PsSettings"')


class PsSettings(Options):
    rollout: str | None = None
    """The id of a running rollout, to show its conversation so far."""
    server: Address = wire.DEFAULT_ADDRESS
    """The server's --bind address."""
    key: Path | None = None
    """A client key from `envserver keys`, if the server has keys."""
    json: bool = False  # type: ignore[assignment]
    """Print one line of JSON for each rollout."""
    follow: bool = False
    """Keep printing that rollout's new messages, until it ends."""

    @model_validator(mode="after")
    def _follows_one(self) -> Self:
        if self.follow and not self.rollout:
            raise ValueError("--follow needs a rollout's id")
        return self


def _run(settings: PsSettings) -> None:
    key = KeyFile.read(settings.key) if settings.key else None
    with contextlib.closing(Connection(settings.server, key, _TIMEOUT, _TIMEOUT)) as connection:
        features.require(_ask(connection, wire.GetInfo()).features, "running", "envserver ps")
        if settings.rollout:
            lines = _conversation(connection, settings)
        else:
            rollouts = _ask(connection, wire.GetRunning())
            lines = map(_as_json, rollouts) if settings.json else iter([_table(rollouts)])
        for line in lines:
            print(line, flush=True)


def _ask(connection: Connection, query: Query) -> Any:
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
    connection.post(lambda ledger: ledger.ask(query, answers.put))
    if isinstance(answer := answers.get(), Exception):
        raise answer
    return answer


def _conversation(connection: Connection, settings: PsSettings) -> Iterator[str]:
    shown: list[Message] = []
    last_place = None
    while found := _ask(connection, wire.GetRunning(settings.rollout)):
        rollout = found[0]
        messages = _messages(rollout) if rollout.so_far else shown
        new = messages[len(shown) :] if messages[: len(shown)] == shown else messages  # or it has begun again
        place = rollout.stage, rollout.turns, rollout.waits_for
        if settings.json and (new or place != last_place):
            yield _as_json(rollout, messages=messages)
        elif not settings.json:
            yield from map(_message_text, new)
            if place != last_place:
                yield one_line("-- in {}, with {} turns, waiting for {}".format(*place))
        if not settings.follow:
            return
        shown, last_place = messages, place
        time.sleep(_REFRESH)
    if last_place is None:
        raise RequestError(
            "invalid", f"no rollout {settings.rollout!r} is running; `envserver ps` lists those that are"
        )
    if not settings.json:
        yield "-- it is no longer running"


def _messages(rollout: RunningRollout) -> list[Message]:
    [output] = msgspec.msgpack.decode(rollout.so_far, type=list[RolloutOutput])
    return output.prompt + output.completion


def _message_text(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        parts = (part.get("text", f"[{part.get('type')}]") if isinstance(part, dict) else part for part in content)
        content = "\n".join(map(str, parts))
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    lines = [*str(reasoning).splitlines(), *str(content).splitlines()]
    lines += [f"calls {msgspec.json.encode(call['function']).decode()}" for call in message.get("tool_calls") or ()]
    indented = ("  " + " " * (len(line) - len(line.lstrip())) + one_line(line) for line in lines)
    return "\n".join([one_line(f"{message.get('role')}:"), *indented])


def _as_json(rollout: RunningRollout, **more: Any) -> str:
    fields = msgspec.structs.asdict(rollout)
    del fields["so_far"]
    return msgspec.json.encode(fields | more).decode()


def _table(rollouts: list[RunningRollout]) -> str:
    rows: list[tuple[str, ...]] = [("id", "taskset", "example", "worker", "age", "stage", "turns", "waits for")]
    for each in rollouts:
        age = datetime.timedelta(seconds=int(each.age))
        cells = each.id, each.taskset, each.example_id, each.worker, age, each.stage, each.turns, each.waits_for
        rows.append(tuple(map(str, cells)))
    return table(rows)


COMMAND = Command(PsSettings, _run, argument="rollout")
