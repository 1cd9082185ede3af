"""Answers `envserver ps`: asks the workers where their rollouts are, and gathers what they say."""

from dataclasses import dataclass, field
from itertools import count

from envserver._broker.state import BrokerState, ToClient, ToWorker, Worker
from envserver.protocol import messages as wire
from envserver.protocol.status import RunningRollout

_WORKER_WAIT = 3.0
_MOST_OPEN = 16
"""A further question is dropped, and its client repeats it with each heartbeat."""


@dataclass(slots=True)
class _Inquiry:
    client: bytes
    rollout: str | None
    awaited: dict[bytes, Worker]
    ends_at: float
    found: list[RunningRollout] = field(default_factory=list)


class Inquiries:
    def __init__(self, state: BrokerState) -> None:
        self._state = state
        self._open: dict[int, _Inquiry] = {}
        self._numbers = count()

    def ask(self, client: bytes, rollout: str | None) -> None:
        state = self._state
        is_repeat = any((each.client, each.rollout) == (client, rollout) for each in self._open.values())
        if is_repeat or len(self._open) >= _MOST_OPEN:
            return
        number, group = next(self._numbers), rollout and rollout.rpartition("-")[0]
        workers = {
            peer: worker
            for peer, worker in state.workers.items()
            if any(group in (None, job.run.group) for job in worker.jobs.values())
        }
        self._open[number] = _Inquiry(client, rollout, workers, state.now + _WORKER_WAIT)
        state.commands += [ToWorker(peer, wire.Inspect(state.epoch, number, rollout)) for peer in workers]
        if not workers:
            self._answer(number)

    def receive(self, peer: bytes, answer: wire.Inspected) -> None:
        inquiry = self._open.get(answer.inquiry) if answer.epoch == self._state.epoch else None
        if inquiry and (worker := inquiry.awaited.pop(peer, None)):
            for rollout in answer.rollouts:
                rollout.worker = worker.name
            inquiry.found += answer.rollouts
            if not inquiry.awaited:
                self._answer(answer.inquiry)

    def tick(self) -> None:
        for number in [number for number, inquiry in self._open.items() if inquiry.ends_at <= self._state.now]:
            self._answer(number)

    def _answer(self, number: int) -> None:
        inquiry = self._open.pop(number)
        inquiry.found += [
            RunningRollout(
                output.rollout_id,
                output.task,
                output.example_id,
                worker.name,
                self._state.now - job.started_at,
                waits_for="its worker, which does not answer",
            )
            for worker in inquiry.awaited.values()
            for job in worker.jobs.values()
            if job.worker is worker
            for output in job.run.blank_outputs(job.attempts)
            if inquiry.rollout in (None, output.rollout_id)
        ]
        inquiry.found.sort(key=lambda rollout: -rollout.age)
        self._state.commands.append(ToClient(inquiry.client, wire.RunningReply(inquiry.found, inquiry.rollout)))
