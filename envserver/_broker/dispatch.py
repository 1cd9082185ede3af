"""Chooses what runs next, and where."""

import heapq

from envserver._broker import health
from envserver._broker.state import BrokerState, Job, Lane, Worker


def dispatch(state: BrokerState, max_undelivered_bytes: int) -> None:
    if not state.queued or state.draining:
        return
    draining = _quarantine_suspects(state) if state.suspects else set()
    open_workers = {
        worker for worker in state.with_room if worker.takes_work and not _holds_suspects(worker)
    } - draining
    lanes = [lane for lane in state.lanes.values() if lane.client.result_bytes < max_undelivered_bytes]
    choosers: dict[tuple[str, int, tuple[bytes, ...]], _Chooser] = {}
    while open_workers and lanes:
        lane = lanes[0] if len(lanes) == 1 else min(lanes, key=_turn_order)
        job, key = next(iter(lane.jobs)), (lane.taskset, lane.generation, lane.failed_on)
        chooser = choosers.get(key) or choosers.setdefault(key, _Chooser(state, lane, open_workers))
        if worker := chooser.choose(job):
            state.start(job, worker)
            lane.last_served = job.ticket
            if worker.running >= worker.capacity:
                open_workers.remove(worker)
        if not worker or not lane.jobs:
            lanes.remove(lane)


class _Chooser:
    """Finds the roomiest of the workers that a lane's jobs may run on, during one dispatch."""

    def __init__(self, state: BrokerState, lane: Lane, open_workers: set[Worker]) -> None:
        self._state = state
        self._open = open_workers
        self._ailing: set[Worker] = set()
        taskset, generation = lane.taskset, lane.generation
        if lane.failed_on or taskset in state.have_failed:  # health is relative, so full workers count too
            allowed = health.available(state, taskset, generation)
            self._ailing = health.ailing(allowed, taskset)
            allowed = health.best_for_rerun(allowed, taskset, lane.failed_on) if lane.failed_on else allowed
        else:
            allowed = [worker for worker in open_workers if worker.serves(taskset, generation)]
        self._roomiest = [(worker.running - worker.capacity, worker.number, worker) for worker in allowed]
        heapq.heapify(self._roomiest)
        self._trials = [worker for worker in allowed if worker in self._ailing] if self._ailing else []

    def choose(self, job: Job) -> Worker | None:
        """Returns the worker on which the caller must now start this job, if any."""
        while self._trials:  # first, or a sick worker would get none while the others have room
            worker = self._trials.pop()
            if worker in self._open and worker.fits(job) and health.begin_trial(self._state, worker, job.run.taskset):
                return worker
        roomiest = self._roomiest
        while roomiest:
            rank, index, worker = roomiest[0]
            if (
                worker not in self._open
                or (worker.limits and not worker.is_within_limit(job))
                or (worker in self._ailing and not health.has_share_left(worker, job.run.taskset))
            ):
                heapq.heappop(roomiest)
            elif rank != worker.running - worker.capacity:  # another lane has given it work
                heapq.heapreplace(roomiest, (worker.running - worker.capacity, index, worker))
            elif worker.peer in job.failed_on and self._state.now < job.not_before:
                return None
            elif not worker.fits(job):
                self._open.remove(worker)  # smaller jobs must not overtake, or groups starve
            else:
                heapq.heapreplace(roomiest, (rank + job.run.n, index, worker))
                return worker
        return None


def _turn_order(lane: Lane) -> tuple[int, ...]:
    """Ranks a lane, lowest first: by priority, the client with the least running, its taskset likewise, then reruns."""
    client = lane.client
    by_taskset = client.running_by_taskset[lane.taskset]
    return -lane.priority, client.running, client.last_served, by_taskset, -len(lane.failed_on), lane.last_served


def _holds_suspects(worker: Worker) -> bool:
    return bool(worker.jobs) and next(iter(worker.jobs.values())).max_peers is not None


def _quarantine_suspects(state: BrokerState) -> set[Worker]:
    """Starts the jobs that may have crashed a worker, in quarantine, on at most half of the workers that serve them.

    Returns the workers that must get no other work, so that they drain for the suspects that are left.
    """
    quarantines: dict[tuple[str, int], list[Worker]] = {}
    draining: set[Worker] = set()
    for job in list(state.suspects):
        if (route := (job.run.taskset, job.generation)) not in quarantines:
            workers = health.available(state, *route)
            ailing = health.ailing(workers, job.run.taskset)
            workers.sort(key=lambda worker: (worker in ailing, not _holds_suspects(worker), worker.running))
            quarantines[route] = [each for each in workers[: max(1, len(workers) // 2)] if each not in draining]
        if chosen := next((worker for worker in quarantines[route] if _admits(worker, job)), None):
            state.start(job, chosen)
        else:
            draining.update(quarantines[route])
            quarantines[route] = []
    return draining


def _admits(worker: Worker, suspect: Job) -> bool:
    together = [suspect, *worker.jobs.values()]
    return (
        worker.fits(suspect)
        and worker.is_within_limit(suspect)
        and all(len(together) <= (job.max_peers or 0) for job in together)
    )
