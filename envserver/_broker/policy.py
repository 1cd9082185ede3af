"""Carries a trainer's pause, resume and policy version to every worker, and tells it once they all obey."""

from dataclasses import dataclass

from envserver._broker.state import BrokerState, ToClient, ToWorker
from envserver.protocol import messages as wire
from envserver.protocol.policy import PolicyState


@dataclass
class _Trainer:
    revision: int = 0
    version: int | None = None
    silent_for: float = 0.0


class PolicyHandler:
    def __init__(self, state: BrokerState, lease: float) -> None:
        self._state = state
        self._lease = lease
        self._trainers: dict[bytes, _Trainer] = {}
        self._pauser: bytes | None = None
        self._unconfirmed: dict[bytes, wire.SetPolicy] = {}

    def receive(self, peer: bytes, message: wire.SetPolicy) -> None:
        trainer = self._trainers.setdefault(peer, _Trainer())
        trainer.silent_for = 0.0
        if message.revision > trainer.revision:
            self._publish(message.paused, None if message.version == trainer.version else message.version)
            trainer.revision, trainer.version = message.revision, message.version
            self._pauser = peer if message.paused else None
        if message.revision == trainer.revision:
            self._unconfirmed[peer] = message

    def tick(self, elapsed: float) -> None:
        for peer, trainer in list(self._trainers.items()):
            trainer.silent_for += elapsed
            if trainer.silent_for > self._lease:
                del self._trainers[peer]
                self._unconfirmed.pop(peer, None)
                if peer == self._pauser:  # a trainer that died must not hold everybody else
                    self._pauser = None
                    self._publish(paused=False)

    def confirm(self) -> None:
        state, workers = self._state, self._state.workers.values()
        if not self._unconfirmed or any(worker.policy_seen < state.policy.revision for worker in workers):
            return
        generating = state.policy.paused and any(worker.vitals.model_calls for worker in workers)
        for peer, message in list(self._unconfirmed.items()):
            if not (message.drain and generating):
                del self._unconfirmed[peer]
                state.commands.append(ToClient(peer, wire.PolicySet(message.revision)))

    def _publish(self, paused: bool, new_version: int | None = None) -> None:
        state, old = self._state, self._state.policy
        version = old.version if new_version is None else new_version
        salt = old.salt if old.salt and new_version is None else f"{version}-{state.epoch:x}-{old.revision}"
        state.policy = PolicyState(old.revision + 1, version, paused, salt)
        state.commands += [ToWorker(peer, state.beat()) for peer in state.workers]
