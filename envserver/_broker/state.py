"""Records whether each accepted request is queued, running or done. Each move between those is one method."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass, field

from msgspec import Struct

from envserver.protocol import messages as wire
from envserver.protocol.policy import Holder, PolicyState
from envserver.protocol.status import Problem, Vitals


class ToClient(Struct, frozen=True, gc=False):
    peer: bytes
    message: wire.ToClient
    payload: bytes = b""


class ToWorker(Struct, frozen=True, gc=False):
    peer: bytes
    message: wire.ToWorker
    payload: bytes = b""


class Evict(Struct, frozen=True, gc=False):
    """Reports a worker as lost, so that its process is killed if it is on the broker's host."""

    peer: bytes
    reason: str


class Notice(Struct, frozen=True, gc=False):
    """Reports, for the log, that a part has become sick or is well again."""

    problem: Problem
    is_over: bool = False


class Remember(Struct, frozen=True, gc=False):
    """Lists the holders of pauses and versions, for the next broker to wait for."""

    holders: list[Holder]


class Ended(Struct, frozen=True, gc=False):
    """Offers `serve --record` a request that has ended for good. A result that is sent again is not offered again."""

    run: wire.Run
    request: bytes
    result: bytes | wire.Failed
    failed: bool


Command = ToClient | ToWorker | Evict | Notice | Remember | Ended


@dataclass(eq=False, slots=True)
class ClientState:
    """A client, for as long as it has requests here."""

    peer: bytes
    jobs: dict[int, Job] = field(default_factory=dict)
    open: int = 0
    request_bytes: int = 0
    result_bytes: int = 0
    running: int = 0
    running_by_taskset: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    last_served: int = 0
    silent_for: float = 0.0


@dataclass(slots=True)
class Record:
    """How one worker has been doing on one taskset. Moments are values of `BrokerState.attempts_ended`."""

    strikes: list[str] = field(default_factory=list)
    """What it has failed lately. Each completed job strikes half of them off."""
    error: str = ""
    failing_since: int = 0
    completed_at: int = 0
    next_trial: float = 0.0
    trial_wait: float = 0.0


@dataclass(eq=False, slots=True)
class Worker:
    """A worker that has joined, and the jobs that it holds."""

    peer: bytes
    capacity: int
    number: int
    """Counts the workers that have joined."""
    generation: int
    tasksets: frozenset[str]
    limits: dict[str, int]
    """The most rollouts that it may run of each taskset that has a limit of its own."""
    running_by_taskset: Counter[str] = field(default_factory=Counter)
    """Kept only if it has such limits."""
    jobs: dict[int, Job] = field(default_factory=dict)
    """By ticket."""
    running: int = 0
    suspects: int = 0
    """Its rollouts that may have crashed other workers. It holds either those alone, or none."""
    former_capacity: int = 0
    """The most that it took before now. It keeps what it has when it lowers its capacity."""
    vitals: Vitals = field(default_factory=Vitals)
    silent_for: float = 0.0
    unreachable_for: float | None = None
    policy_seen: int = 0
    generating: list[str] = field(default_factory=list)
    """The models to which it has calls open."""
    records: defaultdict[str, Record] = field(default_factory=lambda: defaultdict(Record))
    """By taskset."""

    @property
    def name(self) -> str:
        return self.peer.decode(errors="replace")

    @property
    def takes_work(self) -> bool:
        return not (self.vitals.paused or self.vitals.leaving) and self.unreachable_for is None

    def serves(self, taskset: str, generation: int) -> bool:
        return generation == self.generation and taskset in self.tasksets

    def is_within_limit(self, job: Job) -> bool:
        """Returns whether the job's taskset has room here. A group larger than the limit runs alone."""
        limit, running = self.limits.get(job.run.taskset), self.running_by_taskset[job.run.taskset]
        return limit is None or not running or running + job.run.n <= limit

    def fits(self, job: Job) -> bool:
        """Returns whether the worker has room. A group larger than a worker gets the worker to itself."""
        return not self.running or self.running + job.run.n <= self.capacity


@dataclass(eq=False, slots=True)
class Job:
    """One accepted request, from its admission until the client acknowledges or cancels it."""

    client: ClientState
    run: wire.Run
    payload: bytes
    generation: int
    """Whose workers may run it."""
    line: OrderedDict[Job, None] | None = None
    """The queue that it waits in."""
    attempts: int = 0
    worker: Worker | None = None
    ticket: int = 0
    started_at: float = 0.0
    ending: ToClient | None = None
    """Its result or failure, kept until the client acknowledges it."""
    sent_at: int = 0
    """The value of `BrokerState.mark` when `ending` was last sent."""
    deaths: int = 0
    """Workers that died while running it."""
    lone_deaths: int = 0
    """Workers that died while running this job and no other."""
    max_peers: int | None = None
    """The most jobs that its worker may hold, itself included. Set only on a job suspected of crashing workers."""
    failed_on: tuple[bytes, ...] = ()
    """The worker of each attempt that ended in a fault, and was not delivered."""
    failed_at: int = 0
    """The value of `BrokerState.attempts_ended` at the last of those."""
    not_before: float = 0.0
    """When it may go back to one of those workers."""
    overdue: float | None = None
    """Its trainer's timeout, once that has passed. It then never runs again."""

    @property
    def lane_key(self) -> LaneKey:
        return self.client.peer, self.run.priority, self.run.taskset, self.generation, self.failed_on


LaneKey = tuple[bytes, int, str, int, tuple[bytes, ...]]


@dataclass(eq=False, slots=True)
class Lane:
    """The queue of one client, priority and taskset. Jobs that have failed on the same workers have their own."""

    client: ClientState
    priority: int
    taskset: str
    generation: int
    failed_on: tuple[bytes, ...]
    jobs: OrderedDict[Job, None] = field(default_factory=OrderedDict)
    last_served: int = 0


class BrokerState:
    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.info: wire.ServerInfo | None = None
        self.generation = 0
        """Names the configuration and the code that new groups run on. A reload makes a new one."""
        self.pinned: dict[tuple[bytes, str], int] = {}
        """The groups that stay on an earlier generation, by client and name."""
        self.unloaded: list[str] = []
        """The tasksets that no worker has loaded yet, when only other hosts have workers."""
        self.draining = False
        self.policy = PolicyState()
        self.models: dict[str, PolicyState] = {}
        """The models whose state is not `policy`."""
        self.versions: dict[str, int] = {}
        """The models that have a version of their own."""
        self.holders: list[Holder] = []
        self.awaited: list[Holder] = []
        """Those of `holders` that only an earlier broker has heard from."""
        self.commands: list[Command] = []
        self.clients: dict[bytes, ClientState] = {}
        self.workers: dict[bytes, Worker] = {}
        self.with_room: set[Worker] = set()
        """Those below their capacity, so that dispatch need not look at the rest."""
        self.changed: set[Worker] = set()
        """Those that may take more than the last dispatch knew."""
        self.lanes: dict[LaneKey, Lane] = {}
        self.suspects: OrderedDict[Job, None] = OrderedDict()
        """Queued jobs that were on two or more workers as they died. They run apart from other work."""
        self.last_ticket = 0
        self.attempts_ended = 0
        self.have_failed: set[str] = set()
        """The tasksets for which some worker has a strike. For the rest, health need not be looked at."""
        self.now = 0.0
        """Seconds of ticks so far."""
        self.mark = 0
        """Counts pongs. A client that has seen a later one than a result's, and still waits, has lost the result."""
        # In rollouts:
        self.queued = 0
        self.running = 0
        self.undelivered = 0
        self.requeued = 0
        self.request_bytes = 0

    @property
    def capacity(self) -> int:
        return sum(worker.capacity for worker in self.workers.values() if worker.generation == self.generation)

    @property
    def open(self) -> int:
        return self.queued + self.running + self.undelivered

    def beat(self) -> wire.Beat:
        return wire.Beat(self.epoch, self.last_ticket, self.policy, self.models, self.holders)

    def accept(self, peer: bytes, run: wire.Run, payload: bytes) -> None:
        client = self.clients.get(peer) or self.clients.setdefault(peer, ClientState(peer))
        generation = self.pinned.get((peer, run.group), self.generation) if self.pinned else self.generation
        job = client.jobs[run.id] = Job(client, run, payload, generation)
        client.open += run.n
        client.request_bytes += len(payload)
        self.request_bytes += len(payload)
        self._enqueue(job)

    def start(self, job: Job, worker: Worker) -> None:
        self._dequeue(job)
        self.last_ticket += 1
        job.attempts += 1
        job.worker, job.ticket, job.started_at = worker, self.last_ticket, self.now
        worker.jobs[job.ticket] = job
        self._count_running(job, worker, job.run.n)
        job.client.last_served = job.ticket
        assign = wire.Assign(self.epoch, job.ticket, job.attempts, job.run, self.policy)
        if worker.policy_seen < self.policy.revision:
            assign.models = self.models
        self.commands.append(ToWorker(worker.peer, assign, job.payload))

    def renew(self, job: Job) -> None:
        """Moves a queued job to the current generation."""
        self._dequeue(job)
        job.generation = self.generation
        self._enqueue(job)

    def requeue(self, job: Job) -> None:
        self._stop(job)
        self.requeued += job.run.n
        self._enqueue(job).move_to_end(job, last=False)

    def rerun(self, job: Job, failed_on: tuple[bytes, ...], wait: float) -> None:
        self._stop(job)
        self.requeued += job.run.n
        job.failed_on, job.failed_at, job.not_before = failed_on, self.attempts_ended, self.now + wait
        self._enqueue(job)

    def finish(self, job: Job, message: wire.Result | wire.Failed, payload: bytes = b"") -> None:
        self._stop(job) if job.worker else self._dequeue(job)
        job.ending = ToClient(job.client.peer, message, payload)
        job.client.result_bytes += len(payload)
        self.undelivered += job.run.n
        self.deliver(job)

    def deliver(self, job: Job) -> None:
        assert job.ending
        job.sent_at = self.mark
        self.commands.append(job.ending)

    def forget(self, job: Job) -> None:
        client = job.client
        if job.ending:
            client.result_bytes -= len(job.ending.payload)
            self.undelivered -= job.run.n
        elif job.worker:
            self.commands.append(ToWorker(job.worker.peer, wire.Abort(self.epoch, [job.ticket])))
            self._stop(job)
        else:
            self._dequeue(job)
        del client.jobs[job.run.id]
        client.open -= job.run.n
        client.request_bytes -= len(job.payload)
        self.request_bytes -= len(job.payload)
        if not client.jobs:
            del self.clients[client.peer]

    def resize(self, worker: Worker, capacity: int) -> None:
        worker.former_capacity, worker.capacity = max(worker.former_capacity, worker.capacity), capacity
        if worker.running < capacity:
            self.with_room.add(worker)
            self.changed.add(worker)
        else:
            self.with_room.discard(worker)

    def _enqueue(self, job: Job) -> OrderedDict[Job, None]:
        self.queued += job.run.n
        if job.max_peers:
            line = self.suspects
        else:
            key = job.lane_key
            line = (self.lanes.get(key) or self.lanes.setdefault(key, Lane(job.client, *key[1:]))).jobs
        line[job], job.line = None, line
        return line

    def _dequeue(self, job: Job) -> None:
        self.queued -= job.run.n
        line, job.line = job.line, None
        assert line is not None
        del line[job]
        if not line and line is not self.suspects:
            del self.lanes[job.lane_key]

    def _stop(self, job: Job) -> None:
        assert job.worker
        del job.worker.jobs[job.ticket]
        self._count_running(job, job.worker, -job.run.n)
        job.worker = None

    def _count_running(self, job: Job, worker: Worker, change: int) -> None:
        self.running += change
        worker.running += change
        if job.max_peers:
            worker.suspects += change
        if worker.running < worker.capacity:
            self.with_room.add(worker)
            if change < 0:
                self.changed.add(worker)
        else:
            self.with_room.discard(worker)
        if worker.limits:
            worker.running_by_taskset[job.run.taskset] += change
        job.client.running += change
        job.client.running_by_taskset[job.run.taskset] += change

    def check(self) -> None:
        """Asserts that each job is in exactly one place, and that every count is true."""
        jobs = [job for client in self.clients.values() for job in client.jobs.values()]
        queued = [*self.suspects, *(job for lane in self.lanes.values() for job in lane.jobs)]
        running = [job for worker in self.workers.values() for job in worker.jobs.values()]
        done = [job for job in jobs if job.ending]
        assert Counter(jobs) == Counter(queued + running + done)
        assert (self.queued, self.running, self.undelivered) == (_size(queued), _size(running), _size(done))
        assert self.request_bytes == sum(len(job.payload) for job in jobs)
        assert all({job.lane_key for job in lane.jobs} == {key} for key, lane in self.lanes.items())
        assert not any(job.worker for job in queued + done)
        for client in self.clients.values():
            own = list(client.jobs.values())
            assert client.open == _size(own) > 0
            assert (
                client.running == sum(client.running_by_taskset.values()) == _size([job for job in own if job.worker])
            )
            assert client.request_bytes == sum(len(job.payload) for job in own)
            assert client.result_bytes == sum(len(job.ending.payload) for job in own if job.ending)
        assert self.with_room == {worker for worker in self.workers.values() if worker.running < worker.capacity}
        for worker in self.workers.values():
            for taskset, limit in worker.limits.items():
                own = [job for job in worker.jobs.values() if job.run.taskset == taskset]
                assert worker.running_by_taskset[taskset] == _size(own) and (_size(own) <= limit or len(own) == 1)
            assert worker.running == _size(list(worker.jobs.values()))
            assert worker.suspects == _size([job for job in worker.jobs.values() if job.max_peers])
            assert worker.suspects in (0, worker.running)
            assert worker.running <= max(worker.capacity, worker.former_capacity) or len(worker.jobs) == 1
            for ticket, job in worker.jobs.items():
                assert job.worker is worker and job.ticket == ticket and worker.serves(job.run.taskset, job.generation)
                assert len(worker.jobs) <= (job.max_peers or len(worker.jobs))


def _size(jobs: list[Job]) -> int:
    return sum(job.run.n for job in jobs)
