"""Handles workers' messages (joining, results, heartbeats), and requeues the jobs of a worker that dies."""

from itertools import count

from envserver._broker import health
from envserver._broker.config import ServeConfig
from envserver._broker.generations import Generations
from envserver._broker.state import BrokerState, Ended, Evict, Job, ToClient, ToWorker, Worker
from envserver._broker.tally import Tally
from envserver.protocol import messages as wire
from envserver.protocol.output import RolloutError
from envserver.protocol.status import Outcome, Problem

_PEER_DIVISOR = 8
"""After each further death, a suspect runs with this many times fewer others."""
_REFUSAL_LASTS = 120.0
"""Seconds for which a refused worker is reported. Its pool starts another well within them."""


class WorkerHandler:
    def __init__(self, state: BrokerState, tally: Tally, generations: Generations, config: ServeConfig) -> None:
        self._state = state
        self._tally = tally
        self._config = config
        self._generations = generations
        self._numbers = count()
        self._refused: dict[str, tuple[float, str]] = {}
        """When and why a worker was last refused, by its host."""
        self._max_reruns = config.broker.max_reruns

    def receive(self, peer: bytes, message: wire.FromWorker) -> None:
        state, worker = self._state, self._state.workers.get(peer)
        if isinstance(message, wire.Hello):
            self._send(peer, self._generations.welcome(message))
        elif worker is None or message.epoch != state.epoch:
            if isinstance(message, wire.Join) and message.epoch == state.epoch:
                self._join(peer, message)
            else:
                self._send(peer, wire.Rejoin(state.epoch))
        else:
            worker.silent_for, worker.unreachable_for = 0.0, None
            if isinstance(message, wire.Pulse):
                self._reconcile(worker, message)

    def finished(self, peer: bytes, message: wire.Finished, payload: bytes) -> None:
        state, outcomes = self._state, message.outcomes
        if (worker := state.workers.get(peer)) is None or message.epoch != state.epoch:
            return
        worker.silent_for, worker.unreachable_for = 0.0, None
        if (job := worker.jobs.get(message.ticket)) is None:  # cancelled, or an attempt that was written off
            return
        may_be_at_fault = health.note(state, worker, job, outcomes)
        if not (may_be_at_fault and health.rerun(state, worker, job, outcomes, self._max_reruns)):
            self._end(job, wire.Result(job.run.id), payload, outcomes)

    def expire(self, peer: bytes, id_: int, timeout: float) -> None:
        """Ends a request that has met its trainer's timeout. If it is running, its worker returns what it has."""
        state = self._state
        job = client.jobs.get(id_) if (client := state.clients.get(peer)) else None
        if job is None:
            error = wire.deadline_error(timeout, "it was waiting for the server to admit it")
            state.commands.append(ToClient(peer, wire.Failed(id_, 1, error)))
        elif job.ending:
            state.deliver(job)
        elif job.worker:
            job.overdue = timeout
            self._send(job.worker.peer, wire.Expire(state.epoch, job.ticket, timeout))
        else:
            self._fail(job, wire.deadline_error(timeout, "it was queued, waiting for a worker"))

    def unreachable(self, peer: bytes) -> None:
        if (worker := self._state.workers.get(peer)) and worker.unreachable_for is None:
            worker.unreachable_for = 0.0

    def tick(self, elapsed: float) -> None:
        options, oldest = self._config.worker, self._state.now - _REFUSAL_LASTS
        self._refused = {host: refusal for host, refusal in self._refused.items() if refusal[0] > oldest}
        for worker in list(self._state.workers.values()):
            worker.silent_for += elapsed
            if worker.unreachable_for is not None:
                worker.unreachable_for += elapsed
            # The transport's own heartbeat takes the first half of dead_after to cut a silent connection.
            if (worker.unreachable_for or 0) > options.dead_after / 2:
                self._evict(worker, "its connection is gone")
            elif worker.silent_for > options.wedged_after + 2 * wire.HEARTBEAT:
                self._evict(worker, f"its event loop was blocked for {options.wedged_after:g} s")
            else:
                self._send(worker.peer, self._state.beat())

    def refusals(self) -> list[Problem]:
        return [Problem("pool", host, reason) for host, (_, reason) in self._refused.items()]

    def lose(self, peer: bytes, reason: str) -> None:
        """Requeues a worker's jobs. Any of them may have killed it, so only one that dies alone is blamed."""
        state = self._state
        if (worker := state.workers.pop(peer, None)) is None:
            return
        jobs = list(worker.jobs.values())
        if jobs or not (worker.vitals.leaving or state.draining):
            self._tally.workers_lost += 1
        for job in reversed(jobs):
            job.deaths += 1
            job.lone_deaths += len(jobs) == 1
            if job.lone_deaths >= self._config.broker.poison_limit:
                message = f"{job.lone_deaths} workers died running this request alone; the last because {reason}"
                self._fail(job, RolloutError("WorkerLost", message, "delivery"))
                continue
            if job.deaths >= 2:  # once is usually chance
                job.max_peers = max(1, len(jobs) // _PEER_DIVISOR)
            self._requeue(job)
        state.with_room.discard(worker)
        state.changed.discard(worker)

    def _requeue(self, job: Job) -> None:
        if job.overdue is None:
            self._state.requeue(job)
        else:
            self._fail(job, wire.deadline_error(job.overdue, "its worker lost it"))

    def _fail(self, job: Job, error: RolloutError) -> None:
        outcomes = [Outcome(error=error.type, message=error.message)] * job.run.n
        self._end(job, wire.Failed(job.run.id, max(1, job.attempts), error), b"", outcomes)

    def _evict(self, worker: Worker, reason: str) -> None:
        self.lose(worker.peer, reason)
        self._state.commands.append(Evict(worker.peer, reason))

    def _join(self, peer: bytes, join: wire.Join) -> None:
        state, catalog, host = self._state, join.catalog, health.host(peer).decode(errors="replace")
        if refused := self._generations.admit(join):
            self._send(peer, refused)
            if refused.code == "tasks_differ" and join.generation is None:  # this host's pool reports its own
                self._refused[host] = state.now, refused.message
            return
        self._refused.pop(host, None)
        number, generation = next(self._numbers), self._generations.number(join)
        worker = Worker(peer, join.capacity, number, generation, frozenset(catalog.tasksets), catalog.concurrency)
        state.workers[peer] = worker
        state.with_room.add(worker)
        state.changed.add(worker)
        self._send(peer, state.beat())

    def _end(self, job: Job, message: wire.Result | wire.Failed, payload: bytes, outcomes: list[Outcome]) -> None:
        self._state.finish(job, message, payload)
        self._tally.add(job.run.taskset, outcomes)
        if self._config.record:
            result = message if isinstance(message, wire.Failed) else payload
            failed = any(outcome.error for outcome in outcomes)
            self._state.commands.append(Ended(job.run, job.payload, result, failed))

    def _reconcile(self, worker: Worker, pulse: wire.Pulse) -> None:
        state, holding = self._state, set(pulse.holding)
        worker.vitals, worker.policy_seen = pulse.vitals, pulse.policy_seen
        worker.generating = pulse.generating
        if pulse.capacity not in (0, worker.capacity):
            state.resize(worker, pulse.capacity)
        for ticket, job in reversed(list(worker.jobs.items())):
            if ticket <= pulse.seen and ticket not in holding:
                self._requeue(job)
        if unwanted := sorted(holding - worker.jobs.keys()):
            self._send(worker.peer, wire.Abort(state.epoch, unwanted))
        worker.vitals.leaving |= self._generations.is_done_with(worker)
        if worker.vitals.leaving and not worker.jobs:
            self._send(worker.peer, wire.Stop())

    def _send(self, peer: bytes, message: wire.ToWorker) -> None:
        self._state.commands.append(ToWorker(peer, message))
