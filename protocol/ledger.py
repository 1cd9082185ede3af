"""Tracks a client's open requests, so that each ends exactly once. It has no I/O and no clock."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from envserver.protocol import features
from envserver.protocol import messages as wire
from envserver.protocol.errors import EnvServerError, RequestError
from envserver.protocol.framing import Letter
from envserver.protocol.holds import Holds, OnAnswer

Ending = bytes | wire.Failed | EnvServerError
"""A result's payload, a failure that had no worker, or an error to raise."""
Recipient = Callable[[wire.Run, Ending], None]
Query = wire.GetInfo | wire.GetStatus | wire.GetRunning

_RESENT_BYTES = 32 << 20
"""Most bytes sent again per heartbeat. The server counts its room in rollouts, and may refuse these for size."""
_OVERDUE_WAIT = 3.0
"""Seconds that the server gets to return the turns of a request that has met its timeout."""


@dataclass(slots=True)
class _Open:
    run: wire.Run
    payload: bytes
    recipient: Recipient
    awaits_turns: bool = False
    """Whether, at its deadline, the server is asked for what it has."""
    is_overdue: bool = False


class Ledger:
    def __init__(self) -> None:
        self.has_heard = False
        self.stalled_for = 0.0
        """Seconds for which something has been waiting on a server that is silent, or has no worker."""
        self.silent_for = 0.0
        self.capacity = 0
        self._open: dict[int, _Open] = {}
        self._waiters: dict[Query, list[OnAnswer]] = {}
        self._holds = Holds()
        self._deadlines: list[tuple[float, int, float]] = []
        self._outbox: list[Letter[Any]] = []
        self._acks: list[int] = []
        self._next_id = 0
        self._latest_pong = wire.Pong(0, 0, 0)
        self._now = 0.0
        self._next_ping = 0.0

    def take_outbox(self) -> list[Letter[Any]]:
        letters, self._outbox = self._outbox, []
        if self._acks:
            letters.insert(0, (wire.Ack(self._acks), b""))  # first, to make room for the requests behind it
            self._acks = []
        if letters:
            letters[:0] = [(message, b"") for message in self._holds.messages]
        return letters

    def policy_version(self, model: str) -> int:
        """Returns a model's current version, as far as this client knows. Safe from any thread."""
        pong = self._latest_pong
        known = self._holds.version(model), pong.versions.get(model), self._holds.version(None), pong.policy_version
        return next(version for version in known if version is not None)

    def submit(
        self,
        run: wire.Run,
        payload: bytes,
        recipient: Recipient,
        timeout: float | None = None,
        awaits_turns: bool = False,
    ) -> None:
        run.id, run.reads = self._next_id, features.READ
        self._next_id += 1
        self._open[run.id] = _Open(run, payload, recipient, awaits_turns)
        self._outbox.append((run, payload))
        if timeout is not None:
            heapq.heappush(self._deadlines, (self._now + timeout, run.id, timeout))

    def ask(self, query: Query, on_answer: OnAnswer) -> None:
        self._waiters.setdefault(query, []).append(on_answer)
        self._outbox.append((query, b""))

    def set_policy(
        self, on_answer: OnAnswer, version: int | None, paused: bool | None, drain: bool, model: str | None = None
    ) -> None:
        self._holds.change(on_answer, model, version, paused, drain)
        self.ping()

    def cancel(self, recipient: Recipient) -> None:
        self._withdraw([id_ for id_, entry in self._open.items() if entry.recipient == recipient])

    def abandon(self, error: EnvServerError) -> None:
        """Ends everything that is waiting with `error`."""
        for entry in self._withdraw(list(self._open)):
            entry.recipient(entry.run, error)
        for query in list(self._waiters):
            self._answer(query, error)
        self._holds.abandon(error)

    def leave(self, error: EnvServerError) -> None:
        self.abandon(error)
        self._holds.leave()
        if self._holds.messages:
            self.ping()

    def ping(self) -> None:
        self._next_ping = self._now + wire.HEARTBEAT
        pong = self._latest_pong
        self._outbox.append((wire.Ping(list(self._open), self._next_id, pong.epoch, pong.mark, pong.holders), b""))
        self._outbox += [(query, b"") for query in self._waiters]

    def tick(self, elapsed: float) -> None:
        self._now += elapsed
        waited = min(elapsed, wire.HEARTBEAT)  # a longer gap was this process standing still, not the server
        waiting = self._open or self._holds.waiting or self._waiters
        self.stalled_for = self.stalled_for + waited if waiting else 0.0
        self.silent_for += waited
        self._expire()
        if self._now >= self._next_ping or wire.GetInfo() in self._waiters:
            self.ping()

    def receive(self, message: wire.ToClient, payload: bytes) -> None:
        if not self.has_heard:
            self.has_heard, self.stalled_for = True, 0.0
        self.silent_for = 0.0
        match message:
            case wire.Result() | wire.Failed():
                self._acks.append(message.id)
                self._end(message.id, payload if isinstance(message, wire.Result) else message)
            case wire.Pong():
                self._resend(message)
            case wire.Refused(code="busy"):
                pass  # it stays open, and a Pong asks for it when there is room
            case wire.Refused(id=int(id_)):
                self._end(id_, RequestError(message.code, message.message))
            case wire.Refused():
                self.abandon(RequestError(message.code, message.message))
            case wire.PolicySet():
                self._holds.confirm(message)
            case wire.InfoReply(info=info) if info:
                self._answer(wire.GetInfo(), info)
            case wire.StatusReply():
                self._answer(wire.GetStatus(), message.status)
            case wire.RunningReply():
                self._answer(wire.GetRunning(message.rollout), message.rollouts)

    def _end(self, id_: int, ending: Ending) -> None:
        if entry := self._open.pop(id_, None):  # otherwise a duplicate, or cancelled
            entry.recipient(entry.run, ending)

    def _resend(self, pong: wire.Pong) -> None:
        self._latest_pong = pong
        self.capacity = pong.capacity
        if pong.capacity:
            self.stalled_for = 0.0
        room = _RESENT_BYTES
        for entry in filter(None, map(self._open.get, pong.missing)):
            if entry.is_overdue:
                continue
            self._outbox.append((entry.run, entry.payload))
            if (room := room - len(entry.payload)) <= 0:
                break

    def _answer(self, query: Query, answer: Any) -> None:
        for on_answer in self._waiters.pop(query, ()):
            on_answer(answer)

    def _withdraw(self, ids: list[int]) -> list[_Open]:
        if ids:
            self._outbox.append((wire.Cancel(ids), b""))
        return [self._open.pop(id_) for id_ in ids]

    def _expire(self) -> None:
        overdue, answers = [], self.has_heard and self.silent_for < 2 * wire.HEARTBEAT
        while self._deadlines and self._deadlines[0][0] <= self._now:
            _, id_, timeout = heapq.heappop(self._deadlines)
            if (entry := self._open.get(id_)) is None:
                continue
            if answers and entry.awaits_turns and not entry.is_overdue:
                entry.is_overdue = True
                overdue.append((id_, float(timeout)))
                heapq.heappush(self._deadlines, (self._now + _OVERDUE_WAIT, id_, timeout))
                continue
            silent = "its worker" if answers else "the server"
            where = f"{silent} did not answer" if entry.is_overdue or not answers else "the server cannot say why"
            self._withdraw([id_])
            entry.recipient(entry.run, wire.Failed(id_, 1, wire.deadline_error(timeout, where)))
        if overdue:
            self._outbox.append((wire.Cancel([], overdue), b""))
        if len(self._deadlines) > 2 * len(self._open) + 1024:  # long deadlines of finished requests would pile up
            self._deadlines = sorted(deadline for deadline in self._deadlines if deadline[1] in self._open)
