"""Tracks the pauses and policy versions that one client holds, for each model. It has no I/O and no clock."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from envserver.protocol import messages as wire
from envserver.protocol.errors import EnvServerError, PauseLapsed, RequestError

OnAnswer = Callable[[Any], None]

_MOST_MODELS = 256


@dataclass(slots=True)
class _Hold:
    message: wire.SetPolicy
    waiters: list[OnAnswer] = field(default_factory=list)
    lapse_seen: int = 0
    must_raise: bool = False


class Holds:
    def __init__(self) -> None:
        self._holds: dict[str | None, _Hold] = {}
        self._revision = 0
        self._server_knows_holders = False

    @property
    def messages(self) -> list[wire.SetPolicy]:
        return [hold.message for hold in self._holds.values()]

    @property
    def waiting(self) -> bool:
        return any(hold.waiters for hold in self._holds.values())

    def version(self, model: str | None) -> int | None:
        """Returns the version that this client has set for a model, if any."""
        return hold.message.version if (hold := self._holds.get(model)) else None

    def change(
        self, on_answer: OnAnswer, model: str | None, version: int | None, paused: bool | None, drain: bool
    ) -> None:
        """Changes a hold, and calls `on_answer` once every worker obeys. None leaves a value as it is."""
        if model not in self._holds and not self._make_room():
            on_answer(RequestError("invalid", f"one client may hold pauses or versions of {_MOST_MODELS} models"))
            return
        hold = self._holds.setdefault(model, _Hold(wire.SetPolicy(0, model=model)))
        old = hold.message
        self._revision += 1
        hold.message = replace(
            old,
            revision=self._revision,
            paused=old.paused if paused is None else paused,
            drain=drain or (old.drain and bool(hold.waiters)),
        )
        if version is not None:
            hold.message = replace(hold.message, version=version, updates=old.updates + 1, restores=False)
        hold.waiters.append(on_answer)

    def confirm(self, confirmation: wire.PolicySet) -> None:
        hold = self._holds.get(confirmation.model)
        if hold is None or confirmation.revision != hold.message.revision:
            return
        self._server_knows_holders = bool(confirmation.epoch)
        paused_in = confirmation.epoch if hold.message.paused else 0
        hold.message = replace(hold.message, restores=True, paused_in=paused_in)
        if confirmation.lapse and confirmation.lapse != hold.lapse_seen:
            hold.lapse_seen, hold.must_raise = confirmation.lapse, True
        if hold.must_raise and hold.waiters:
            hold.must_raise = False
            _answer(hold, _lapse_error(confirmation.model))
        else:
            _answer(hold, None)

    def abandon(self, error: EnvServerError) -> None:
        for hold in self._holds.values():
            _answer(hold, error)

    def leave(self) -> None:
        """Ends every pause, and tells the server that a restarted one need not wait for this client."""
        self._revision += 1
        for hold in self._holds.values():
            if hold.message.paused or self._server_knows_holders:  # to an older server, this would end any pause
                hold.message = replace(hold.message, revision=self._revision, paused=False, drain=False, leaving=True)

    def _make_room(self) -> bool:
        if len(self._holds) < _MOST_MODELS:
            return True
        for model, hold in self._holds.items():
            if not (hold.waiters or hold.message.paused) and hold.message.version is None:
                del self._holds[model]
                return True
        return False


def _answer(hold: _Hold, error: EnvServerError | None) -> None:
    waiters, hold.waiters = hold.waiters, []
    for on_answer in waiters:
        on_answer(error)


def _lapse_error(model: str | None) -> PauseLapsed:
    return PauseLapsed(
        f"the pause{f' of {model}' if model else ''} lapsed: the server heard nothing from this client for longer than "
        "broker.client-lease, so model calls may have run during the update. This call has taken effect"
    )
