from collections import Counter

import pytest
from msgspec.structs import replace

from envserver._broker.state import Evict, ToClient, ToWorker
from envserver._server.autoscale import Autoscaler
from envserver.protocol import messages as wire
from envserver.protocol.status import Outcome, Vitals
from tests.support.scheduling import CATALOG, Broker


def test_work_is_spread_and_stays_within_credits():
    broker = Broker(4, 4)
    broker.ask(6)
    assert Counter(command.peer for command in broker.sent(wire.Assign)) == {b"w0": 3, b"w1": 3}
    broker.ask(6)
    assert len(broker.sent(wire.Assign)) == 2
    assert broker.state.queued == 4


def test_a_worker_that_changes_its_capacity_keeps_its_work_and_is_filled_to_the_new_one():
    broker = Broker(2, 2)
    broker.ask(20)
    broker.sent()
    broker.pulse(capacity=5)
    added = broker.sent(wire.Assign)
    assert [command.peer for command in added] == [b"w0"] * 3
    assert broker.state.capacity == 7
    broker.pulse(capacity=3)
    broker.pulse()
    assert not broker.sent(wire.Abort)
    started = []
    for command in added:
        broker.finish(command)
        started.append(len(broker.sent(wire.Assign)))
    assert started == [0, 0, 1]


def test_a_large_group_is_not_overtaken_for_ever_and_runs_whole():
    broker = Broker(4)
    broker.ask(2)
    broker.ask(taskset="grouped", n=6, client=b"other")
    broker.ask(50)
    started = []
    while not any(command.message.run.n == 6 for command in started):
        for command in started:
            broker.finish(command)
        started = broker.sent(wire.Assign)
    assert len(started) == 1
    assert broker.state.queued >= 45


def test_clients_share_evenly_however_many_tasksets_and_requests_they_have():
    broker = Broker(12)
    broker.ask(100, b"greedy", "a")
    broker.ask(100, b"greedy", "b")
    broker.ask(6, b"modest")
    shares = Counter((command.message.run.group, command.message.run.taskset) for command in broker.sent(wire.Assign))
    assert shares == {("greedy", "a"): 3, ("greedy", "b"): 3, ("modest", "a"): 6}


def test_a_single_slot_is_taken_in_turns():
    broker = Broker(1)
    broker.ask(5, b"x")
    broker.ask(5, b"y")
    order = ""
    for _ in range(4):
        [command] = broker.sent(wire.Assign)
        order += command.message.run.group
        broker.finish(command)
    assert order == "xyxy"


def test_priority_goes_first():
    broker = Broker(2)
    broker.ask(100, b"training")
    running = broker.sent(wire.Assign)
    broker.ask(2, b"evaluation", priority=1)
    for command in running:
        broker.finish(command)
    assert [command.message.run.group for command in broker.sent(wire.Assign)] == ["evaluation"] * 2


@pytest.mark.parametrize(
    ("request_", "code", "named"),
    [
        ({"taskset": "nope"}, "unknown_taskset", "'nope'"),
        ({"example_id": 100}, "unknown_example", "100"),
        ({"example_id": -1}, "unknown_example", "-1"),
        ({"fingerprint": "as it was"}, "tasks_changed", "restarted"),
        ({"n": 0}, "bad_n", "0"),
        ({"n": 1025}, "bad_n", "1024"),
        ({"taskset": "grouped"}, "bad_n", "at least 2"),
        ({"payload": bytes(wire.MAX_REQUEST_BYTES + 1)}, "too_large", "16,777,216"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(request_, code, named):
    broker = Broker(1)
    broker.ask(**request_)
    [refused] = broker.sent()
    assert (refused.message.code, refused.message.id) == (code, 0)
    assert named in refused.message.message


def test_a_client_that_would_misread_a_taskset_is_refused_that_taskset_alone():
    broker = Broker()
    broker.join(
        4, replace(CATALOG, tasksets=CATALOG.tasksets | {"b": replace(CATALOG.tasksets["b"], needs=("agents",))})
    )
    broker.ask(taskset="b")
    [refused] = broker.sent(wire.Refused | wire.Assign)
    assert refused.message.code == "client_too_old" and "'agents'" in refused.message.message
    broker.ask(taskset="a")
    broker.ask(taskset="b", reads=("agents", "a later one"))
    assert len(broker.sent(wire.Assign)) == 2


def test_admission_is_bounded_and_asks_again_when_there_is_room():
    broker = Broker(1, max_in_flight=3)
    broker.ask(10)
    assert [command.message.code for command in broker.sent(wire.Refused)] == ["busy"] * 7
    broker.scheduler.from_client(b"c", wire.Cancel([0, 1]))
    broker.scheduler.from_client(b"c", wire.Ping(list(range(2, 10)), 10))
    assert broker.sent(wire.Pong)[0].message.missing == [3, 4]


def test_a_full_queue_still_admits_a_client_below_its_share():
    broker = Broker(1, max_queued=10)
    broker.ask(50, b"hog")
    broker.ask(50, b"late")
    assert {peer: client.open for peer, client in broker.state.clients.items()} == {b"hog": 10, b"late": 5}


def test_the_queue_is_bounded_in_bytes_and_in_clients():
    broker = Broker(1, max_queued_mb=1, max_clients=2)
    for client in (b"x", b"y", b"z"):
        broker.ask(20, client, payload=bytes(2**18))
    assert {peer: client.open for peer, client in broker.state.clients.items()} == {b"x": 4, b"y": 2}


def test_a_client_that_does_not_acknowledge_gets_no_more_started():
    broker = Broker(1, max_undelivered_mb=1)
    broker.ask(5)
    broker.finish(*broker.sent(wire.Assign), payload=bytes(2**20))
    assert not broker.sent(wire.Assign)
    broker.scheduler.from_client(b"c", wire.Ack([0]))
    assert broker.sent(wire.Assign)


def test_a_lost_result_is_sent_again_and_not_run_again():
    broker = Broker(1)
    broker.ask()
    broker.finish(*broker.sent(wire.Assign), payload=b"result")
    broker.sent()
    broker.scheduler.from_client(b"c", wire.Ping([0], 1))
    [pong] = broker.sent()
    broker.scheduler.from_client(b"c", wire.Ping([0], 1, 1, pong.message.mark))
    assert broker.sent(wire.Result | wire.Assign) == [ToClient(b"c", wire.Result(0), b"result")]


def test_a_silent_client_loses_its_lease_but_not_to_the_brokers_own_stall():
    broker = Broker(1, client_lease=5)
    broker.ask(2)
    broker.sent()
    broker.scheduler.tick(3600)
    assert broker.state.open == 2
    broker.seconds(4)
    assert broker.sent(wire.Abort)
    assert not broker.state.clients


def test_results_of_an_older_attempt_or_epoch_are_fenced_off():
    broker = Broker(1)
    broker.ask()
    [first] = broker.sent(wire.Assign)
    broker.scheduler.worker_exited(b"w0", "it was killed")
    broker.join(1)
    [second] = broker.sent(wire.Assign)
    assert second.message.attempt == 2
    broker.finish(first, b"old attempt")
    broker.finish(replace(first, peer=b"w1"), b"old ticket")
    broker.finish(second, b"old epoch", epoch=7)
    broker.finish(second, b"current")
    assert [command.payload for command in broker.sent(wire.Result)] == [b"current"]


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("poison", [{77}, set(range(0, 600, 25))], ids=["one", "many"])
def test_poison_ends_as_an_error_and_spares_every_neighbour(workers, poison):
    broker = Broker(*[256] * workers)
    broker.ask(600)
    endings = {}
    while commands := broker.sent(wire.Assign | wire.Result | wire.Failed):
        assigned = [command for command in commands if isinstance(command.message, wire.Assign)]
        endings |= {command.message.id: command.message for command in commands if command not in assigned}
        for peer in {command.peer for command in assigned if command.message.run.id in poison}:
            broker.scheduler.worker_exited(peer, "it crashed")
            broker.join(256)
        for command in assigned:
            broker.finish(command)
    assert len(endings) == 600
    assert {id_ for id_, ending in endings.items() if isinstance(ending, wire.Failed)} == poison
    assert all(endings[id_].error.type == "WorkerLost" for id_ in poison)


def test_a_busy_worker_is_kept_a_cut_off_one_goes_soon_and_a_wedged_one_later():
    broker = Broker(1, 1)
    broker.scheduler.worker_unreachable(b"w1")
    broker.ask(2)
    assert [command.peer for command in broker.sent(wire.Assign)] == [b"w0"]
    broker.seconds(60)
    assert [command.peer for command in broker.sent() if isinstance(command, Evict)] == [b"w1"]
    broker.seconds(65)
    assert [command.peer for command in broker.sent() if isinstance(command, Evict)] == [b"w0"]


def test_a_worker_with_other_tasks_or_settings_is_refused():
    broker = Broker(1)
    other = CATALOG.tasksets | {"b": replace(CATALOG.tasksets["b"], fingerprint="other")}
    broker.join(1, replace(CATALOG, tasksets=other))
    broker.join(1, replace(CATALOG, tasksets=CATALOG.tasksets | {"b": replace(other["a"], fingerprint="b", code="x")}))
    broker.join(1, digest="old")
    refusals = [command.message for command in broker.sent()]
    assert [refusal.code for refusal in refusals] == ["tasks_differ", "tasks_differ", "stale_config"]
    assert "code differs" in refusals[1].message
    assert list(broker.state.workers) == [b"w0"]


def test_an_outage_pauses_dispatch():
    broker = Broker(5)
    broker.pulse(paused=True)
    broker.ask(3)
    assert not broker.sent()
    status = broker.scheduler.status()
    assert (status.state, status.bottleneck) == ("paused", "inference")
    broker.pulse()
    assert len(broker.sent(wire.Assign)) == 3


def test_a_pause_is_confirmed_when_every_worker_has_drained_and_ends_with_its_trainers_lease():
    broker = Broker(1, 1, client_lease=5)
    broker.scheduler.from_client(b"trainer", wire.SetPolicy(1, paused=True, drain=True))
    for peer, calls, confirmed in ((b"w0", 0, False), (b"w1", 1, False), (b"w1", 0, True)):
        broker.scheduler.from_worker(peer, wire.Pulse(1, 0, [], Vitals(model_calls=calls), policy_seen=1))
        assert bool(broker.sent(wire.PolicySet)) == confirmed
    broker.seconds(6)
    assert not broker.sent(wire.Beat)[-1].message.policy.paused


def test_a_leaving_worker_finishes_its_work_and_gets_no_more():
    broker = Broker(5)
    broker.ask()
    [assigned] = broker.sent()
    broker.pulse(leaving=True)
    broker.ask()
    assert not broker.sent()
    broker.finish(assigned)
    broker.pulse(leaving=True)
    assert broker.sent(wire.Stop | wire.Assign) == [ToWorker(b"w0", wire.Stop(), b"")]


@pytest.mark.parametrize(
    ("outcome", "vitals", "bottleneck", "said"),
    [
        (Outcome(1.0, model=9, score=1), {}, "inference", "90%"),
        (Outcome(1.0, model=1, score=3), {}, "environment", "75% of their time in score"),
        (Outcome(1.0, model=9), {"cpu": 0.99}, "environment", "add workers"),
        (Outcome(), {"model_calls": 1}, "inference", "1 model calls"),
        (Outcome(), {}, "environment", "0 model calls"),
    ],
)
def test_status_names_the_bottleneck(outcome, vitals, bottleneck, said):
    broker = Broker(2)
    assert broker.scheduler.status().bottleneck == "trainer"
    broker.ask(2)
    broker.finish(broker.sent()[0], outcome=outcome)
    broker.pulse(**vitals)
    status = broker.scheduler.status()
    assert status.bottleneck == bottleneck
    assert said in status.diagnosis


def test_the_pool_grows_under_pressure_but_not_in_an_outage_or_past_its_bounds():
    broker, autoscaler = Broker(2, 2), Autoscaler(1, 3, idle_wait=2)
    assert [autoscaler.change(broker.state, 2, 1) for _ in range(3)] == [0, 0, -1]
    assert {autoscaler.change(broker.state, 1, 1) for _ in range(9)} == {0}
    broker.ask(10)
    broker.sent()
    assert [autoscaler.change(broker.state, 2, 1) for _ in range(2)] == [0, 1]
    assert {autoscaler.change(broker.state, 3, 1) for _ in range(9)} == {0}
    broker.pulse(b"w0", paused=True)
    broker.pulse(b"w1", paused=True)
    assert {autoscaler.change(broker.state, 2, 1) for _ in range(9)} == {0}
