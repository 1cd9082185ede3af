"""Carries trainers' pauses and policy versions to every worker, and tells each trainer once they all obey.

A pause belongs to the client that asked for it, and to one model or, under the name None, to the whole server.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

from envserver._broker.state import BrokerState, Remember, ToClient, ToWorker
from envserver.protocol import messages as wire
from envserver.protocol.policy import Holder, PolicyState

_MOST_UNHELD_MODELS = 1024
"""How many models keep their version after their trainers have gone."""
_REJOIN_WAIT = 2 * wire.HEARTBEAT


@dataclass
class _Hold:
    """One client's latest word on one model."""

    peer: bytes
    message: wire.SetPolicy
    lapse: int
    applied_at: int = 0
    """The revision of the broker's policy that took it in."""
    silent_for: float = 0.0


@dataclass
class _Weights:
    version: int
    salt: str
    is_restored: bool = False


class PolicyHandler:
    def __init__(self, state: BrokerState, lease: float, has_remote_workers: bool) -> None:
        self._state = state
        self._lease = lease
        # Until they have rejoined, remote workers go on with an earlier broker's rollouts.
        self._first_pause_at = _REJOIN_WAIT if has_remote_workers else 0.0
        self._holds: dict[Holder, _Hold] = {}
        self._unconfirmed: dict[Holder, None] = {}
        self._weights: dict[str | None, _Weights] = {}
        self._awaited: dict[Holder, bool] = {}
        """An earlier broker's holders that have not spoken yet, and whether each was known before any work began."""

    def receive(self, peer: bytes, message: wire.SetPolicy) -> None:
        holder = Holder(_alias(peer), message.model)
        hold = self._holds.get(holder)
        if hold is None:
            hold = self._holds[holder] = _Hold(peer, wire.SetPolicy(-1), self._lapse(holder, message))
            self._awaited.pop(holder, None)
        hold.silent_for = 0.0
        if message.revision > hold.message.revision:
            if (message.version, message.updates) != (hold.message.version, hold.message.updates):
                self._set_version(message)
            hold.message = message
            self._publish()
            hold.applied_at = self._state.policy.revision
        if message.revision == hold.message.revision:
            self._unconfirmed[holder] = None

    def await_holders(self, holders: Iterable[Holder]) -> None:
        """Pauses the models that had holders under an earlier broker, until those return or their lease is over."""
        unknown = [holder for holder in holders if holder not in self._holds and holder not in self._awaited]
        if unknown and self._state.now <= self._lease:
            self._awaited |= dict.fromkeys(unknown, not self._state.last_ticket)
            self._publish()

    def tick(self, elapsed: float) -> None:
        for hold in self._holds.values():
            hold.silent_for += elapsed
        gone = [holder for holder, hold in self._holds.items() if hold.silent_for > self._lease]
        for holder in gone:  # a trainer that died must not hold everybody else
            del self._holds[holder]
            self._unconfirmed.pop(holder, None)
        if waited_enough := bool(self._awaited) and self._state.now > self._lease:
            self._awaited.clear()
        if gone or waited_enough:
            self._publish()

    def confirm(self) -> None:
        state = self._state
        for holder in list(self._unconfirmed):
            hold = self._holds[holder]
            if self._is_obeyed(hold):
                del self._unconfirmed[holder]
                confirmation = wire.PolicySet(hold.message.revision, holder.model, state.epoch, hold.lapse)
                state.commands.append(ToClient(hold.peer, confirmation))

    def _is_obeyed(self, hold: _Hold) -> bool:
        message, workers = hold.message, self._state.workers.values()
        if any(worker.policy_seen < hold.applied_at for worker in workers):
            return False
        if not message.paused:
            return True
        generating = (w.vitals.model_calls if message.model is None else message.model in w.generating for w in workers)
        return self._state.now >= self._first_pause_at and not (message.drain and any(generating))

    def _lapse(self, holder: Holder, first: wire.SetPolicy) -> int:
        """Returns a number that names the lapse if an unknown holder believes in a pause that has not held, or 0."""
        state = self._state
        if not first.paused_in:
            return 0
        nothing_ran = self._awaited.get(holder, not state.last_ticket and state.now <= self._lease)
        return 0 if nothing_ran and first.paused_in != state.epoch else state.epoch + state.policy.revision

    def _set_version(self, message: wire.SetPolicy) -> None:
        old = self._weights.get(message.model)
        if message.version is None:
            return
        # The order in which restored versions were first set is lost, so the highest wins.
        if message.restores and old and not (old.is_restored and message.version > old.version):
            return
        self._weights.pop(message.model, None)  # the newest goes last
        self._weights[message.model] = _Weights(message.version, self._salt(message.version), message.restores)
        held = {holder.model for holder in self._holds}
        unheld = [model for model in self._weights if model is not None and model not in held]
        for model in unheld[:-_MOST_UNHELD_MODELS]:
            del self._weights[model]

    def _salt(self, version: int) -> str:
        return f"{version}-{self._state.epoch:x}-{self._state.policy.revision}"

    def _publish(self) -> None:
        state = self._state
        paused = {holder.model for holder, hold in self._holds.items() if hold.message.paused}
        paused |= {holder.model for holder in self._awaited}
        shared = self._weights.get(None) or _Weights(0, f"0-{state.epoch:x}")
        revision = state.policy.revision + 1
        state.policy, state.models = PolicyState(revision, shared.version, None in paused, shared.salt), {}
        for model in paused | self._weights.keys():
            if model is not None:
                own = self._weights.get(model)
                # An adapter's cache is stale when the weights under it change, too.
                version, salt = (own.version, f"{own.salt}/{shared.salt}") if own else (shared.version, shared.salt)
                state.models[model] = PolicyState(revision, version, bool(paused & {None, model}), salt)
        state.versions = {model: own.version for model, own in self._weights.items() if model is not None}
        state.awaited = list(self._awaited)
        holders = [*(holder for holder, hold in self._holds.items() if not hold.message.leaving), *self._awaited]
        if holders != state.holders:
            state.holders = holders
            state.commands.append(Remember(holders))
        state.commands += [ToWorker(peer, state.beat()) for peer in state.workers]


def _alias(peer: bytes) -> str:
    """Returns a name for a client that other clients may see. With its routing id, they could pass for it."""
    return hashlib.blake2b(peer, digest_size=8).hexdigest()
