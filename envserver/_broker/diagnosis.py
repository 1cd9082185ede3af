"""A server's status, and who is keeping whom waiting."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from envserver._broker.state import BrokerState, Worker
from envserver._broker.tally import Tally
from envserver.protocol.status import STAGES, Status, Totals, WorkerStatus

_BUSY_CPU = 0.8
_BUSY_LAG = 0.5


def status(state: BrokerState, tally: Tally) -> Status:
    recent, seconds = tally.recent()
    bottleneck, diagnosis = _diagnose(state, recent, seconds)
    return Status(
        state=phase(state),
        policy=state.policy,
        uptime=tally.uptime,
        clients=len(state.clients),
        queued=state.queued,
        running=state.running,
        undelivered=state.undelivered,
        requeued=state.requeued,
        workers_lost=tally.workers_lost,
        workers=[
            WorkerStatus(
                worker.name,
                worker.running,
                worker.capacity,
                worker.vitals,
                sorted(worker.tasksets),
                _code(state, worker),
            )
            for worker in state.workers.values()
        ],
        tasksets=tally.tasksets,
        recent=recent,
        recent_seconds=seconds,
        bottleneck=bottleneck,
        diagnosis=diagnosis,
        models=state.models,
    )


def _code(state: BrokerState, worker: Worker) -> str:
    if worker.generation == state.generation:
        return "current"
    return "old" if worker.generation < state.generation else "new"


def phase(state: BrokerState) -> str:
    if state.draining:
        return "draining"
    if not state.workers or not state.info:
        return "starting"
    return "paused" if all(worker.vitals.paused for worker in state.workers.values()) else "serving"


def are_saturated(workers: Iterable[Worker]) -> bool:
    vitals = [worker.vitals for worker in workers]
    return bool(vitals) and (
        fmean(vital.cpu for vital in vitals) > _BUSY_CPU or fmean(vital.loop_lag for vital in vitals) > _BUSY_LAG
    )


def _diagnose(state: BrokerState, recent: Totals, seconds: float) -> tuple[str, str]:
    if not state.workers:
        return "environment", "no worker is ready"
    if any(worker.vitals.paused for worker in state.workers.values()):
        return "inference", "the inference server is down, so rollouts are held"
    if state.awaited:
        return (
            "trainer",
            "the broker has restarted, and holds model calls until a trainer restores its pause or version",
        )
    if state.policy.paused:
        return "trainer", "the trainer has paused the rollouts"
    paused = sorted(model for model, policy in state.models.items() if policy.paused)
    if paused and not any(worker.vitals.model_calls for worker in state.workers.values()):
        return "trainer", f"a trainer has paused {', '.join(paused)}"
    if not state.running:
        return "trainer", "results are not being collected" if state.undelivered else "no rollouts are being asked for"
    if are_saturated(state.workers.values()):
        return "environment", "the workers' event loops are saturated; add workers"
    total = sum(recent.seconds.values())
    now = sum((Counter(worker.vitals.stages) for worker in state.workers.values()), Counter[str]())
    if now and total <= state.running * seconds / 2:  # finished rollouts say little of where the time is going
        places = ", ".join(f"{now[stage]} in {stage}" for stage in STAGES if now[stage])
        return "inference" if 2 * now["model"] >= now.total() else "environment", f"running rollouts: {places}"
    if total <= 0:  # they have begun since the workers' last heartbeats
        waiting = sum(worker.vitals.model_calls for worker in state.workers.values())
        cause = "inference" if 2 * waiting >= state.running else "environment"
        return cause, f"{waiting} model calls are open for {state.running} running rollouts"
    if (share := recent.seconds["model"] / total) >= 0.5:
        hint = "; every slot is taken, so raise worker.concurrency if it has room" if state.queued else ""
        return "inference", f"rollouts spend {share:.0%} of their time waiting for the inference server{hint}"
    stage = max(recent.seconds.keys() - {"model"}, key=lambda stage: recent.seconds[stage])
    return "environment", f"rollouts spend {recent.seconds[stage] / total:.0%} of their time in {stage}"
