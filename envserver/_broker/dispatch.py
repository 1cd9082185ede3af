"""Chooses what runs next, and where."""

import heapq

from envserver._broker.state import BrokerState, Job, Lane, Worker


def dispatch(state: BrokerState, max_undelivered_bytes: int) -> None:
    if not state.queued or state.draining:
        return
    workers = [worker for worker in state.workers.values() if worker.takes_work]
    if state.suspects:
        workers = _quarantine_suspects(state, workers)
    roomiest = [
        (worker.running - worker.capacity, index, worker)
        for index, worker in enumerate(workers)
        if worker.running < worker.capacity and not _holds_suspects(worker)
    ]
    heapq.heapify(roomiest)
    lanes = [lane for lane in state.lanes.values() if lane.client.result_bytes < max_undelivered_bytes]
    while roomiest and lanes:
        lane = lanes[0] if len(lanes) == 1 else min(lanes, key=_turn_order)
        job = next(iter(lane.jobs))
        _, index, worker = roomiest[0]
        if not worker.fits(job):
            heapq.heappop(roomiest)  # a smaller worker may be idle; smaller jobs must not overtake, or groups starve
            continue
        state.start(job, worker)
        lane.last_served = job.ticket
        heapq.heapreplace(roomiest, (worker.running - worker.capacity, index, worker))
        if not lane.jobs:
            lanes.remove(lane)


def _turn_order(lane: Lane) -> tuple[int, ...]:
    """Ranks a lane, lowest first: by priority, then the client with the least running, then its taskset likewise."""
    client = lane.client
    return -lane.priority, client.running, client.last_served, client.running_by_taskset[lane.taskset], lane.last_served


def _holds_suspects(worker: Worker) -> bool:
    return bool(worker.jobs) and next(iter(worker.jobs.values())).max_peers is not None


def _quarantine_suspects(state: BrokerState, workers: list[Worker]) -> list[Worker]:
    """Starts the jobs that may have crashed a worker, in quarantine, on at most half of the workers.

    Returns the workers that are left for other work.
    """
    quarantine = sorted(workers, key=lambda worker: (not _holds_suspects(worker), worker.running))
    quarantine = quarantine[: max(1, len(workers) // 2)]
    while state.suspects:
        job = next(iter(state.suspects))
        chosen = next((worker for worker in quarantine if _admits(worker, job)), None)
        if chosen is None:
            return [worker for worker in workers if worker not in quarantine]  # so that those in it drain
        state.start(job, chosen)
    return workers


def _admits(worker: Worker, suspect: Job) -> bool:
    together = [suspect, *worker.jobs.values()]
    return worker.fits(suspect) and all(len(together) <= (job.max_peers or 0) for job in together)
