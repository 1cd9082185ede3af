"""Names the parts that are sick: workers, inference replicas, and tasksets whose rollouts keep failing."""

from collections import defaultdict
from collections.abc import Iterator

from envserver._broker import health
from envserver._broker.state import BrokerState
from envserver._broker.tally import Tally
from envserver.protocol.status import Problem


def find(state: BrokerState, tally: Tally) -> list[Problem]:
    return [*_workers(state), *_replicas(state), *_tasksets(tally), *_unserved(state)]


def _workers(state: BrokerState) -> Iterator[Problem]:
    reasons = defaultdict(list)
    for taskset in sorted(state.have_failed):
        for worker in health.sick(health.available(state, taskset, state.generation), taskset):
            error = worker.records[taskset].error
            reasons[worker.name].append(f"it fails rollouts of {taskset} that other workers complete ({error})")
    for name in sorted(reasons):
        yield Problem("worker", name, "; ".join(reasons[name]))


def _replicas(state: BrokerState) -> Iterator[Problem]:
    reports = defaultdict(list)
    for worker in state.workers.values():
        for url, sickness in worker.vitals.sick_replicas.items():
            reports[url].append(sickness)
    for url, seen in sorted(reports.items()):
        yield Problem(
            "replica", url, f"{' or '.join(sorted(set(seen)))}, for {len(seen)} of {len(state.workers)} workers"
        )


def _unserved(state: BrokerState) -> Iterator[Problem]:
    waiting = {lane.taskset for lane in state.lanes.values() if lane.generation == state.generation}
    for name in sorted(waiting.union(state.unloaded)) if state.workers else ():
        if not any(worker.serves(name, state.generation) for worker in state.workers.values()):
            yield Problem("taskset", name, "no worker serves it")


def _tasksets(tally: Tally) -> Iterator[Problem]:
    for name, window in tally.windows.items():
        if reason := window.cluster(tally.uptime):
            yield Problem("taskset", name, reason)
