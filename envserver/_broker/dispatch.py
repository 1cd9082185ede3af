"""Chooses what runs next, and where."""

import heapq

from envserver._broker.state import BrokerState, Job, Lane, Worker


def dispatch(state: BrokerState, max_undelivered_bytes: int) -> None:
    if not state.queued or state.draining:
        return
    workers = [worker for worker in state.workers.values() if worker.takes_work]
    if state.suspects:
        workers = _place_suspects(state, workers)
    roomiest = [
        (worker.running - worker.capacity, index, worker)
        for index, worker in enumerate(workers)
        if worker.running < worker.capacity and not _holds_suspects(worker)
    ]
    heapq.heapify(roomiest)
    lanes = [lane for lane in state.lanes.values() if lane.caller.result_bytes < max_undelivered_bytes]
    while roomiest and lanes:
        lane = lanes[0] if len(lanes) == 1 else min(lanes, key=_claim)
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


def _claim(lane: Lane) -> tuple[int, ...]:
    """Lowest goes first: priority, then the client with the least running, then its taskset with the least."""
    caller = lane.caller
    return -lane.priority, caller.running, caller.last_served, caller.running_by_taskset[lane.taskset], lane.last_served


def _holds_suspects(worker: Worker) -> bool:
    return bool(worker.jobs) and next(iter(worker.jobs.values())).company is not None


def _place_suspects(state: BrokerState, workers: list[Worker]) -> list[Worker]:
    """Suspects run in wards, which are up to half of the workers. Returns the workers left for other work."""
    wards = sorted(workers, key=lambda worker: (not _holds_suspects(worker), worker.running))
    wards = wards[: max(1, len(workers) // 2)]
    while state.suspects:
        job = next(iter(state.suspects))
        ward = next((ward for ward in wards if _admits(ward, job)), None)
        if ward is None:
            return [worker for worker in workers if worker not in wards]  # so that the wards empty
        state.start(job, ward)
    return workers


def _admits(worker: Worker, suspect: Job) -> bool:
    together = [suspect, *worker.jobs.values()]
    return worker.fits(suspect) and all(len(together) <= (job.company or 0) for job in together)
