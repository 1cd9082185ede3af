"""A fork's connection to its worker. A fork plays one episode at a time, so there is one of these."""

import asyncio
import itertools
import json
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from envserver.tasksets._published.hosting import LONGEST_LINE, encode


@dataclass
class Playing:
    """What the parts of one episode share."""

    model: str = ""
    traces: dict[str, Any] = field(default_factory=dict)
    """Each run of a seat, by its agent's name in envserver: `solver`, `solver#2` and so on."""
    stopped: asyncio.Event = field(default_factory=asyncio.Event)
    stop_reason: str = ""
    fault: tuple[str, str] | None = None
    """A type and a message. It stands even if the environment catches the exception."""

    def add(self, trace: Any) -> None:
        runs = sum(other.agent.name == trace.agent.name for other in self.traces.values())
        self.traces[f"{trace.agent.name}#{runs + 1}" if runs else trace.agent.name] = trace

    def stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason
        self.stopped.set()

    def fail(self, kind: str, message: str) -> Exception:
        self.fault = self.fault or (kind, message)
        return RuntimeError(message)


class Link:
    def __init__(self) -> None:
        self.playing = Playing()
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}

    async def requests(self, connection: socket.socket) -> AsyncIterator[dict[str, Any]]:
        """Yield each episode that the worker asks for, and deliver its other messages, until it hangs up."""
        reader, self._writer = await asyncio.open_connection(sock=connection, limit=LONGEST_LINE)
        while (line := await reader.readline()).endswith(b"\n"):
            message = json.loads(line)
            if "play" in message:
                self.playing = Playing(message["play"]["model"])
                yield message["play"]
            elif "stop" in message:
                self.playing.stop(message["stop"])
            elif (answer := self._waiting.get(message["id"])) and not answer.done():
                answer.set_result(message["value"])

    def tell(self, **message: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode(message))

    async def ask(self, what: str, **arguments: Any) -> Any:
        number = next(self._ids)
        self._waiting[number] = answer = asyncio.get_running_loop().create_future()
        self.tell(id=number, ask=what, arguments=arguments)
        try:
            return await answer
        except asyncio.CancelledError:
            self.tell(cancel=number)
            raise
        finally:
            del self._waiting[number]

    @contextmanager
    def policy_time(self) -> Iterator[None]:
        """Count a block against the policy's time limit. The environment's own work does not count."""
        self.tell(clock=1)
        try:
            yield
        finally:
            self.tell(clock=-1)


link = Link()
