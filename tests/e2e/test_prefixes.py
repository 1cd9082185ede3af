"""A trainer goes on from earlier rollouts, through a real server."""

import itertools

import pytest

from envserver import Client, RequestError
from tests.support import coins
from tests.support.engine import Say, StandIn
from tests.support.server import Serve


def test_a_prefix_names_its_own_taskset_and_task_and_a_stale_rollout_can_be_finished():
    numbers = itertools.count()

    def script(body):
        return Say(tool_calls=[("pick", {})]) if len(body["messages"]) == 1 else f"{next(numbers)}\nVerdict: yes"

    flags = ("--tasksets.coins", coins.__file__, "--tasksets.other", "reverse-text")
    with (
        StandIn(script) as engine,
        Serve(*flags, "--inference-url", engine.url) as server,
        Client(server.address) as client,
    ):
        parents = list(client.rollouts([0, {"prompt": "Inline."}], taskset="coins"))
        groups = list(client.groups([parent.prefix(turns=2) for parent in parents], n=3))
        for parent in parents:
            [group] = [group for group in groups if group[0].prompt == parent.prompt]
            assert {(child.task, child.example_id, child.reward) for child in group} == {
                ("coins", parent.example_id, parent.reward)
            }
            assert all(child.completion[:4] == parent.completion[:4] for child in group)
            assert len({child.completion[4]["content"] for child in (parent, *group)}) == 4
        with pytest.raises(RequestError, match="say which taskset"):
            next(client.rollouts([0]))

        client.set_policy_version(1)
        engine.script = lambda body: (client.set_policy_version(2), script(body))[1]
        [stale] = client.rollouts([0], taskset="coins", max_staleness=0)
        assert (stale.error.type, len(stale.trajectory)) == ("StaleRollout", 1)
        [finished] = client.rollouts([stale.prefix()], max_staleness=0)
        assert (finished.reward, finished.policy_version) == (parents[0].reward, 2)
        [replayed] = client.rollouts([finished.prefix()], max_staleness=0)  # it samples nothing, so nothing is stale
        assert (replayed.reward, replayed.branches) == (finished.reward, [])
