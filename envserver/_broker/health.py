"""Finds the workers that fail rollouts which others complete, and decides when a failed job runs again.

Health is kept for each taskset: a worker that cannot write fails sandboxed rollouts and completes the rest. It is
always relative, so a taskset that fails on every worker makes none of them sick.
"""

from collections.abc import Collection

from envserver._broker.state import BrokerState, Job, Worker
from envserver._broker.tally import ASKED_FOR
from envserver.protocol.status import Outcome

_AILING = 2
"""Strikes from which a worker gets less of a taskset. Each further one halves its share."""
_SICK = 6
"""Strikes at which it gets only trials."""
_FIRST_TRIAL_WAIT = 2.0
_LONGEST_TRIAL_WAIT = 60.0
_RERUN_WAIT = 2.0
"""Seconds, for each failure so far, before a job goes back to a worker on which it has failed."""
_HOST_ERROR = "HostError"
_NOT_THE_WORKERS = frozenset(
    {"InvalidRequest", "InvalidTask", "ResultTooLarge", "InferenceError", "TokenError", *ASKED_FOR}
)
"""Errors that any worker would have given."""


def note(state: BrokerState, worker: Worker, job: Job, outcomes: list[Outcome]) -> bool:
    """Updates the workers' records with one finished attempt. Returns whether the worker may be at fault."""
    state.attempts_ended += 1
    run, completed = job.run, False
    record = worker.records[run.taskset]
    for outcome in outcomes:
        if (error := outcome.error or outcome.floored) is None:
            completed = True
        elif error not in _NOT_THE_WORKERS:
            record.error = f"{error}: {outcome.message}"
            _strike(
                state, worker, run.taskset, run.group
            )  # by group, since a broken example fails once for each of its rollouts
            return True
    if completed:
        record.completed_at = state.attempts_ended
        if record.strikes:
            del record.strikes[: (len(record.strikes) + 1) // 2]
            record.trial_wait = 0.0
        # The example is sound, then, so each rollout counts. The group's own strike stands for the first.
        for peer in job.failed_on if run.first else ():
            other = state.workers.get(peer)
            if other and other.records[run.taskset].completed_at < job.failed_at:
                _strike(state, other, run.taskset, f"{run.group}-{run.first}")
    return False


def _strike(state: BrokerState, worker: Worker, taskset: str, cause: str) -> None:
    record = worker.records[taskset]
    state.have_failed.add(taskset)
    if not record.strikes:
        record.failing_since = state.attempts_ended
    if cause not in record.strikes and len(record.strikes) < _SICK:
        record.strikes.append(cause)
        record.next_trial = state.now + _FIRST_TRIAL_WAIT


def rerun(state: BrokerState, worker: Worker, job: Job, outcomes: list[Outcome], most_reruns: int) -> bool:
    """Queues a job again if another run could succeed without biasing what is kept. Returns whether it did.

    A group that is scored together runs again as a whole. Its rewards play no part in the decision.
    """
    host_failed = any(outcome.error == _HOST_ERROR for outcome in outcomes)
    failed_early = any(outcome.early and outcome.error not in _NOT_THE_WORKERS for outcome in outcomes)
    if not (host_failed or failed_early) or job.overdue is not None:
        return False
    failed_on = (*job.failed_on, worker.peer)
    # A stop signal to every process also stops the broker. Its clients take what is queued to the next one.
    if len(failed_on) > most_reruns and not (host_failed and state.draining):
        return False
    others = available(state, job.run.taskset, job.generation)
    if not host_failed and worker in best_for_rerun([*others, worker], job.run.taskset, failed_on):
        return False
    state.rerun(job, failed_on, _RERUN_WAIT * len(failed_on))
    return True


def available(state: BrokerState, taskset: str, generation: int) -> list[Worker]:
    return [worker for worker in state.workers.values() if worker.takes_work and worker.serves(taskset, generation)]


def forget_cured(state: BrokerState) -> None:
    """Lets dispatch stop looking at the health of a taskset for which no worker has a strike."""
    workers = state.workers.values()
    state.have_failed = {name for name in state.have_failed if any(worker.records[name].strikes for worker in workers)}


def best_for_rerun(workers: list[Worker], taskset: str, failed_on: Collection[bytes]) -> list[Worker]:
    """Returns the workers that a failed job should wait for: healthy, new to it, and on another host, if any are."""
    limited, hosts = ailing(workers, taskset), set(map(host, failed_on))
    ranks = {worker: (worker in limited, worker.peer in failed_on, host(worker.peer) in hosts) for worker in workers}
    best = min(ranks.values(), default=None)
    return [worker for worker, rank in ranks.items() if rank == best]


def host(peer: bytes) -> bytes:
    """A pool names each worker HOST-RANDOM."""
    return peer.rpartition(b"-")[0]


def ailing(workers: list[Worker], taskset: str) -> set[Worker]:
    """Returns those of the workers that keep failing a taskset, unless they all do."""
    failing = {worker for worker in workers if len(worker.records[taskset].strikes) >= _AILING}
    return failing if not failing or len(failing) < len(set(workers)) else set()


def sick(workers: list[Worker], taskset: str) -> set[Worker]:
    """Returns the ailing workers that are on trial, if a healthy one has completed a rollout meanwhile."""
    limited = ailing(workers, taskset)
    if not limited:
        return limited
    latest = max(worker.records[taskset].completed_at for worker in workers if worker not in limited)
    return {w for w in limited if _is_on_trial(w, taskset) and w.records[taskset].failing_since < latest}


def _is_on_trial(worker: Worker, taskset: str) -> bool:
    """Returns whether an ailing worker gets only trials. This cannot wait for `sick`, as rollouts may take an hour."""
    return len(worker.records[taskset].strikes) >= _SICK


def has_share_left(worker: Worker, taskset: str) -> bool:
    """Returns whether an ailing worker may start another job of a taskset, other than a trial."""
    share = max(1, worker.capacity >> (len(worker.records[taskset].strikes) - _AILING + 1))
    return not _is_on_trial(worker, taskset) and _running(worker, taskset) < share


def begin_trial(state: BrokerState, worker: Worker, taskset: str) -> bool:
    """Returns whether an ailing worker is due a trial, and if so puts the next one off."""
    record = worker.records[taskset]
    if not _is_on_trial(worker, taskset) or state.now < record.next_trial or _running(worker, taskset):
        return False
    record.trial_wait = min(_LONGEST_TRIAL_WAIT, 2 * (record.trial_wait or _FIRST_TRIAL_WAIT))
    record.next_trial = state.now + record.trial_wait
    return True


def _running(worker: Worker, taskset: str) -> int:
    return sum(job.run.n for job in worker.jobs.values() if job.run.taskset == taskset)
