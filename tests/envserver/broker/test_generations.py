"""Routing by taskset, and the hand-over at a reload."""

from collections import Counter, defaultdict

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from envserver._broker.scheduler import Scheduler
from envserver.protocol import messages as wire
from envserver.protocol.catalog import Catalog
from tests.support.scheduling import CATALOG, Broker, catalog, serve_config


def reload(broker, *catalogs, capacity=3):
    number = broker.scheduler.generations.begin(serve_config())
    for index, each in enumerate(catalogs):
        broker.join(capacity, each, name=b"%d.%d" % (number, index), generation=number)
    broker.scheduler.generations.commit(number)


def test_a_taskset_at_its_limit_or_without_workers_holds_no_other_back():
    broker = Broker()
    broker.join(8, catalog(["a", "grouped"], a=2))
    assert broker.state.info is None
    broker.join(8, catalog("b"))
    broker.scheduler.worker_exited(b"w1", "it was killed")
    for taskset in ("a", "b"):
        broker.ask(9, taskset=taskset, priority=1)
    broker.ask(9, taskset="grouped", n=2)
    assert Counter(each.message.run.taskset for each in broker.sent(wire.Assign)) == {"a": 2, "grouped": 3}
    assert [str(problem) for problem in broker.scheduler.status().problems] == ["taskset b: no worker serves it"]


def test_a_restarted_broker_keeps_requests_for_a_taskset_whose_host_has_not_rejoined():
    broker = Broker()
    broker.scheduler = Scheduler(serve_config().model_copy(update={"workers": 0}), 1)
    broker.state = broker.scheduler.state
    broker.join(1, catalog("a"))
    broker.ask(taskset="b")
    assert [each.message.code for each in broker.sent(wire.Refused)] == ["busy"]


def test_accepted_requests_for_tasks_that_a_reload_changes_run_on_the_old_ones():
    broker = Broker(1)
    broker.ask(fingerprint="a", group="g")
    changed = CATALOG.tasksets | {"a": replace(CATALOG.tasksets["a"], fingerprint="other")}
    reload(broker, Catalog(changed, CATALOG.endpoint))
    assert [each.peer for each in broker.sent(wire.Assign)] == [b"w0"]
    broker.scheduler.worker_exited(b"w0", "it was killed")
    broker.seconds(1)
    assert [each.message.error.type for each in broker.sent(wire.Failed | wire.Assign)] == ["InvalidRequest"]


def act(broker, running, what):
    if what == "reload":
        code = str(broker.scheduler.generations.reloads)
        reload(broker, catalog(["a", "grouped"], code), catalog("ab", code, b=1))
    elif what == "pulse":
        for peer in broker.state.workers:
            broker.pulse(peer)
        broker.seconds(1)
    elif isinstance(what, str):
        group = f"group {broker.ids[b'c']}"
        for first in range(4):
            broker.ask(taskset=what, group=group, first=first)
    elif running:
        broker.finish(running.pop(what % len(running)))


@given(st.lists(st.sampled_from(["a", "b", "reload", "pulse"]) | st.integers(0, 9), min_size=20, max_size=60))
def test_no_group_mixes_two_generations_and_nothing_runs_twice(steps):
    broker, running, ran_on = Broker(3, client_lease=100), [], defaultdict(list)

    def step(what):
        act(broker, running, what)
        for command in broker.sent(wire.Assign | wire.Result | wire.Stop):
            if isinstance(command.message, wire.Assign):
                running.append(command)
                ran_on[command.message.run.group].append(broker.state.workers[command.peer].generation)
            elif isinstance(command.message, wire.Result):
                broker.scheduler.from_client(b"c", wire.Ack([command.message.id]))
            else:
                broker.scheduler.worker_exited(command.peer, "it has stopped")

    for what in steps:
        step(what)
    while running:
        step(0)
    step("pulse")
    assert len(ran_on) == steps.count("a") + steps.count("b")
    assert all(len(generations) == 4 and len(set(generations)) == 1 for generations in ran_on.values())
    assert {worker.generation for worker in broker.state.workers.values()} == {broker.state.generation}
    assert broker.scheduler.status().workers_lost == 0
