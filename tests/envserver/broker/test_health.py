from collections import Counter

import pytest

from envserver._broker.state import Notice
from envserver.protocol import messages as wire
from envserver.protocol.status import Outcome
from tests.support.scheduling import Broker

EARLY = Outcome(error="SandboxError", early=True, message="read-only file system")
LATE = Outcome(error="ScoringError", message="no grader")
HOST = Outcome(error="HostError", message="the disk is full")


class Run:
    """Plays seconds in which a failure takes no time and a completed rollout takes one."""

    def __init__(self, broker, fault):
        self.broker, self.fault = broker, fault
        self.started, self.delivered, self.notices = Counter(), Counter(), []

    def play(self, seconds):
        broker = self.broker
        for _ in range(seconds):
            running = []
            while commands := broker.sent():
                self.notices += [command for command in commands if isinstance(command, Notice)]
                for command in commands:
                    message = getattr(command, "message", None)
                    if isinstance(message, wire.Result):
                        self.delivered[command.payload.decode()] += 1
                        broker.scheduler.from_client(command.peer, wire.Ack([message.id]))
                    elif isinstance(message, wire.Assign):
                        self.started[command.peer] += 1
                        if fault := self.fault(command.peer, message.run):
                            broker.finish(command, fault.error.encode(), fault)
                        else:
                            running.append(command)
            for command in running:
                broker.finish(command, b"scored")
            for peer in broker.state.workers:
                broker.pulse(peer)
            broker.scheduler.tick(1)
        return self


def ask_groups(broker, count, taskset="a"):
    for _ in range(count):
        broker.ask(taskset=taskset, group=f"group {broker.ids[b'c']}")


def problems(broker):
    return {(problem.kind, problem.name) for problem in broker.scheduler.status().problems}


@pytest.mark.parametrize("fault", [EARLY, HOST, LATE], ids=lambda fault: fault.error)
def test_a_sick_worker_gets_only_trials_until_it_passes_one(fault):
    broker = Broker(16, 16, client_lease=999)
    ask_groups(broker, 1000)
    run = Run(broker, lambda peer, _: fault if peer == b"w0" else None).play(3)
    assert problems(broker) >= {("worker", "w0")} and ("worker", "w1") not in problems(broker)
    assert fault.message in broker.scheduler.status().problems[0].reason
    before = run.started[b"w0"]
    assert 1 <= run.play(20).started[b"w0"] - before <= 4
    assert fault is LATE or run.delivered.keys() == {"scored"}

    run.fault = lambda *_: None
    ask_groups(broker, 2000)
    before = run.play(40).started[b"w0"]
    assert run.play(1).started[b"w0"] - before == 16
    assert not problems(broker)
    assert [notice.is_over for notice in run.notices if notice.problem.kind == "worker"] == [False, True]


def test_a_sick_worker_keeps_the_tasksets_that_it_can_run():
    broker = Broker(8, 8)
    ask_groups(broker, 100)
    run = Run(broker, lambda peer, run: EARLY if (peer, run.taskset) == (b"w0", "a") else None).play(2)
    ask_groups(broker, 100, "b")
    before = run.started[b"w0"]
    assert run.play(3).started[b"w0"] - before >= 21
    assert problems(broker) == {("worker", "w0")}


def test_a_host_of_sick_workers_does_not_use_up_the_reruns():
    broker = Broker()
    for name in (b"bad-1", b"bad-2", b"bad-3", b"bad-4", b"good-1"):
        broker.join(8, name=name)
    for first in range(32):
        broker.ask(first=first)
    run = Run(broker, lambda peer, _: EARLY if peer.startswith(b"bad") else None).play(6)
    assert run.delivered == {"scored": 32}
    assert len(problems(broker)) == 4


@pytest.mark.parametrize("fault", [EARLY, HOST, LATE], ids=lambda fault: fault.error)
@pytest.mark.parametrize("workers", [1, 2, 5])
def test_a_taskset_that_fails_everywhere_is_named_and_no_worker_is(fault, workers):
    broker = Broker(*[8] * workers)
    ask_groups(broker, 200)
    ask_groups(broker, 200, "b")
    run = Run(broker, lambda _, run: fault if run.taskset == "a" else None).play(28)
    assert run.delivered == {fault.error: 200, "scored": 200}
    tries = {"SandboxError": min(workers, 3), "HostError": 3, "ScoringError": 1}[fault.error]
    assert 200 * (tries - 1) < run.started.total() - 200 <= 200 * (3 if fault is EARLY and workers > 1 else tries)
    assert [(notice.problem.kind, notice.problem.name) for notice in run.notices] == [("taskset", "a")]


def test_a_host_error_waits_before_it_runs_on_the_same_worker_but_not_for_a_new_one():
    broker = Broker(1)
    broker.ask()
    broker.finish(*broker.sent(wire.Assign), outcome=HOST)
    assert not broker.sent()
    broker.seconds(2)
    broker.finish(*broker.sent(wire.Assign), outcome=HOST)
    broker.join(1)
    [third] = broker.sent(wire.Assign)
    assert (third.peer, third.message.attempt) == (b"w1", 3)


@pytest.mark.parametrize("error", ["InvalidTask", "InferenceError", "StaleRollout"])
def test_an_error_that_any_worker_would_give_is_delivered_at_once(error):
    broker = Broker(4, 4)
    ask_groups(broker, 50)
    run = Run(broker, lambda peer, _: Outcome(error=error, early=True) if peer == b"w0" else None).play(3)
    assert run.started.total() == run.delivered.total() == 50
    assert ("worker", "w0") not in problems(broker)


def test_a_group_that_is_scored_together_runs_again_whole():
    broker = Broker(4, 4)
    broker.ask(taskset="grouped", n=3)
    [first] = broker.sent(wire.Assign)
    broker.scheduler.from_worker(first.peer, wire.Finished(1, first.message.ticket, [Outcome(1), HOST, Outcome(0)]))
    [second] = broker.sent()
    assert second.peer != first.peer and second.message.run.n == 3
    assert not broker.scheduler.status().tasksets


def test_a_draining_broker_leaves_a_host_error_to_the_next():
    broker = Broker(1, max_reruns=0)
    broker.ask()
    [assigned] = broker.sent(wire.Assign)
    broker.scheduler.drain()
    broker.finish(assigned, outcome=HOST)
    assert not broker.sent() and broker.scheduler.drained


def test_a_floored_rollout_counts_as_a_failure_and_is_not_run_again():
    broker = Broker(8, 8)
    ask_groups(broker, 16)
    assigned = broker.sent(wire.Assign)
    for command in sorted(assigned, key=lambda command: command.peer):
        broker.finish(command, outcome=Outcome(0.0, floored="ScoringError") if command.peer == b"w0" else None)
    assert len(broker.sent(wire.Result)) == 16
    assert problems(broker) == {("worker", "w0"), ("taskset", "a")}


def test_status_names_a_sick_replica():
    broker = Broker(1, 1)
    broker.pulse(sick_replicas={"http://b/v1": "stalled"})
    assert [*map(str, broker.scheduler.status().problems)] == ["replica http://b/v1: stalled, for 1 of 2 workers"]
