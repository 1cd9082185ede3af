"""Holds a worker's model calls while the trainer changes the weights, and knows which version they then meet."""

import asyncio
from collections.abc import Callable, Mapping
from weakref import WeakValueDictionary

from envserver.protocol.policy import PolicyState
from envserver.workers.timing.time_limit import TimeLimit


class PolicyGate:
    """Holds and counts the calls to one model."""

    def __init__(self, policy: PolicyState, on_drained: Callable[[], None]) -> None:
        self.policy = policy
        self._on_drained = on_drained
        self._resumed = asyncio.Event()
        self._open: dict[object, TimeLimit] = {}
        self._frozen_at: dict[object, float] = {}

    @property
    def calls_open(self) -> int:
        return len(self._open)

    def obey(self, policy: PolicyState) -> None:
        """Take on the trainer's latest state. An engine may freeze open calls in a pause, so their limits stop."""
        if policy.paused and not self.policy.paused:
            self._resumed.clear()
            self._frozen_at = {call: limit.stop() for call, limit in self._open.items()}
        elif not policy.paused:
            self._resumed.set()
            while self._frozen_at:
                call, since = self._frozen_at.popitem()
                self._open[call].restart(since)
        self.policy = policy

    async def resumed(self) -> None:
        while self.policy.paused:
            await self._resumed.wait()

    def enter(self, limit: TimeLimit) -> object:
        """Count a call as open, and return its key for `leave`. No await may come after finding the gate open."""
        self._open[call := object()] = limit
        return call

    def leave(self, call: object) -> None:
        limit = self._open.pop(call)
        if self.policy.paused:
            limit.restart(self._frozen_at.pop(call))
            if not self._open:
                self._on_drained()


class PolicyGates:
    """Keeps a gate for each model that has a call under way. Requests may name any model, so idle gates are dropped."""

    def __init__(self) -> None:
        self.on_drained: Callable[[], None] = lambda: None
        self._server = PolicyState()
        self._models: Mapping[str, PolicyState] = {}
        self._gates: WeakValueDictionary[str, PolicyGate] = WeakValueDictionary()

    @property
    def revision(self) -> int:
        return self._server.revision

    def of(self, model: str) -> PolicyGate:
        """Return a model's gate. A call must keep it until it ends."""
        gate = self._gates.get(model)
        if gate is None:
            gate = self._gates[model] = PolicyGate(self._models.get(model, self._server), lambda: self.on_drained())
        return gate

    def has_own_state(self, model: str) -> bool:
        """Whether a trainer has paused, or set the version of, this model by name."""
        return model in self._models

    def calls_open(self) -> dict[str, int]:
        return {model: gate.calls_open for model, gate in self._gates.items() if gate.calls_open}

    def obey(self, server: PolicyState, models: Mapping[str, PolicyState]) -> None:
        """Take on the trainers' latest state. A gate whose own model is unchanged sees nothing of it."""
        self._server, self._models = server, models
        for model, gate in list(self._gates.items()):
            old, new = gate.policy, models.get(model, server)
            if (old.version, old.paused, old.salt) != (new.version, new.paused, new.salt):
                gate.obey(new)
