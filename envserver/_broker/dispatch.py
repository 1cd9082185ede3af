"""Chooses what runs next, and where."""

import heapq

from envserver._broker import health
from envserver._broker.state import BrokerState, Job, Lane, Worker

_MOST_SLACK = 7
_SLACK_SHARE = 8
"""A worker may get ahead of the roomiest by an eighth of the mean load, so that its assignments share an envelope."""

_Heap = list[tuple[int, int, Worker]]
"""Workers, the roomiest first. An entry may be out of date, and is put right when it comes to the top."""


class Dispatcher:
    """Keeps a heap of workers for each taskset, so that a dispatch looks only at those that have changed."""

    def __init__(self, state: BrokerState, max_undelivered_bytes: int) -> None:
        self._state = state
        self._max_undelivered_bytes = max_undelivered_bytes
        self._heaps: dict[tuple[str, int], _Heap] = {}

    def dispatch(self) -> None:
        state = self._state
        if not state.queued or state.draining:
            return
        closed = _quarantine_suspects(state) & state.with_room if state.suspects else set()
        self._update_heaps()
        lanes = [lane for lane in state.lanes.values() if lane.client.result_bytes < self._max_undelivered_bytes]
        choosers: dict[tuple[str, int, tuple[bytes, ...]], _Chooser] = {}
        while lanes and len(closed) < len(state.with_room):
            lane = lanes[0] if len(lanes) == 1 else min(lanes, key=_turn_order)
            job, key = next(iter(lane.jobs)), (lane.taskset, lane.generation, lane.failed_on)
            chooser = choosers.get(key) or choosers.setdefault(key, self._chooser(lane, closed))
            while worker := chooser.choose(job):
                state.start(job, worker)
                lane.last_served = job.ticket
                if len(lanes) > 1 or not lane.jobs:  # a lane with no rival keeps its turn
                    break
                job = next(iter(lane.jobs))
            if not worker and not chooser.roomiest:
                lanes = [each for each in lanes if (each.taskset, each.generation, each.failed_on) != key]
                continue
            if not worker or not lane.jobs:
                lanes.remove(lane)

    def _update_heaps(self) -> None:
        state = self._state
        for route, heap in list(self._heaps.items()):
            if len(heap) > 4 * len(state.workers):  # mostly repeats, so it is built anew when it is next needed
                del self._heaps[route]
                continue
            for worker in state.changed:
                if worker.serves(*route):
                    heapq.heappush(heap, _entry(worker))
        state.changed.clear()

    def _chooser(self, lane: Lane, closed: set[Worker]) -> "_Chooser":
        state, route = self._state, (lane.taskset, lane.generation)
        if lane.failed_on or lane.taskset in state.have_failed:  # health is relative, so every worker counts
            allowed = health.available(state, *route)
            ailing = health.ailing(allowed, lane.taskset)
            allowed = health.best_for_rerun(allowed, lane.taskset, lane.failed_on) if lane.failed_on else allowed
            return _Chooser(state, sorted(map(_entry, allowed)), closed, [each for each in allowed if each in ailing])
        if route not in self._heaps:
            self._heaps = {other: heap for other, heap in self._heaps.items() if other[1] >= state.generation}
            self._heaps[route] = sorted(_entry(worker) for worker in state.with_room if worker.serves(*route))
        return _Chooser(state, self._heaps[route], closed, [])


def _entry(worker: Worker) -> tuple[int, int, Worker]:
    return worker.running - worker.capacity, worker.number, worker


class _Chooser:
    """Finds the roomiest of the workers that a lane's jobs may run on, during one dispatch."""

    def __init__(self, state: BrokerState, roomiest: _Heap, closed: set[Worker], ailing: list[Worker]) -> None:
        """`closed` gathers the workers that have room, and yet take nothing more in this dispatch."""
        self.roomiest = roomiest
        self._state = state
        self._closed = closed
        self._ailing = set(ailing)
        self._trials = ailing
        self._slack = min(_MOST_SLACK, (state.running + state.queued) // (_SLACK_SHARE * len(state.workers)))

    def choose(self, job: Job) -> Worker | None:
        """Returns the worker on which the caller must now start this job, if any."""
        state, roomiest, taskset = self._state, self.roomiest, job.run.taskset
        while self._trials:  # first, or a sick worker would get none while the others have room
            worker = self._trials.pop()
            is_free = worker in state.with_room and worker not in self._closed and not worker.suspects
            if is_free and worker.fits(job) and health.begin_trial(state, worker, taskset):
                return worker
        while roomiest:
            rank, _, worker = roomiest[0]
            if worker not in state.with_room:
                heapq.heappop(roomiest)
            elif worker.running - worker.capacity > rank + self._slack:
                heapq.heapreplace(roomiest, _entry(worker))
            elif worker in self._closed or not worker.takes_work or worker.suspects:
                self._closed.add(self._set_aside())
            elif (worker.limits and not worker.is_within_limit(job)) or (
                worker in self._ailing and not health.has_share_left(worker, taskset)
            ):
                self._set_aside()
            elif worker.peer in job.failed_on and state.now < job.not_before:
                return None
            elif not worker.fits(job):
                self._closed.add(self._set_aside())  # smaller jobs must not overtake, or groups starve
            else:
                return worker
        return None

    def _set_aside(self) -> Worker:
        """Takes the top worker off the heap, until the next dispatch."""
        worker = heapq.heappop(self.roomiest)[2]
        self._state.changed.add(worker)
        return worker


def _turn_order(lane: Lane) -> tuple[int, ...]:
    """Ranks a lane, lowest first: by priority, the client with the least running, its taskset likewise, then reruns."""
    client = lane.client
    by_taskset = client.running_by_taskset[lane.taskset]
    return -lane.priority, client.running, client.last_served, by_taskset, -len(lane.failed_on), lane.last_served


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
            workers.sort(key=lambda worker: (worker in ailing, not worker.suspects, worker.running))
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
