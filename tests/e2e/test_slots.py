from pathlib import Path

import pytest

from envserver import Client
from tests.support.server import Serve, wait_for

QUICK, IN_SETUP, IN_SCORE, IN_ENGINE, SLOW_SETUP = range(5)


def serve(engine, *flags):
    return Serve("--taskset", Path(__file__).with_name("waiting.py"), "--inference-url", engine.url, *flags)


def after_some_heartbeats(client):
    later = client.status().uptime + 3
    return wait_for(lambda: (status := client.status()).uptime > later and status)


@pytest.mark.parametrize(
    ("flags", "extra"),
    [
        ("", 40),
        ("--worker.concurrency=256", 0),
        ("--taskset.uses-sandboxes=true", 40),
        ("--taskset.cpu-percent=100", 40),
        ("--taskset.uses-sandboxes=true --taskset.cpu-percent=100", 0),
    ],
)
def test_rollouts_in_setup_leave_their_slots_to_the_engine_if_there_is_room(engine, meanwhile, flags, extra):
    with serve(engine, *flags.split()) as server, Client(server.address) as client:
        assert len(list(client.rollouts([QUICK] * 100))) == 100
        meanwhile(client.rollouts([IN_SETUP] * 40 + [IN_ENGINE] * 300))
        wait_for(lambda: len(engine.calls) == 100 + 216 + extra)
        status = after_some_heartbeats(client)
        assert (status.running, status.workers[0].capacity) == (256 + extra, 256 + extra)


@pytest.mark.parametrize(("flags", "graders"), [((), 40), (("--worker.graders", "32"), 32)])
def test_plain_rewards_that_wait_get_more_graders_unless_a_limit_is_set(engine, meanwhile, flags, graders):
    with serve(engine, *flags) as server, Client(server.address) as client:
        assert len(list(client.rollouts([QUICK] * 100))) == 100
        meanwhile(client.rollouts([IN_SCORE] * 40))
        [template] = [child for child in server.workers()[0].children() if child.children()]
        wait_for(lambda: len(template.children()) >= graders)
        after_some_heartbeats(client)
        assert graders <= len(template.children()) <= graders + (not flags)  # one may be forked for nothing


@pytest.mark.parametrize(("limits", "most"), [({}, 8), ({"in_flight": 4}, 4), ({"max_staleness": 2}, 4)])
def test_batches_keep_more_in_flight_for_a_slow_setup_unless_a_limit_is_set(engine, meanwhile, limits, most):
    with serve(engine) as server, Client(server.address) as client:
        batches = client.batches(size=2, n=1, **limits)
        batches.update(examples={"waiting": [SLOW_SETUP]})
        next(batches)
        batches.update(examples={"waiting": [IN_ENGINE]})
        meanwhile(batches)
        wait_for(lambda: sum(call.body["messages"][0]["content"] == "hang" for call in engine.calls) >= most)
        assert after_some_heartbeats(client).running == most
        batches.close()
