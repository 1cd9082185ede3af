"""A run of two agents and a judge: in `batches`, in the summary, saved and loaded, and in the viewer's API."""

import itertools
import re

from envserver import Client, load_rollouts, save_rollouts
from envserver._evaluation.saved_run import read_metadata


def test_a_group_is_uniform_only_if_it_is_for_every_agent_and_all_of_it_is_saved(duel_server, tmp_path):
    with Client(duel_server.address) as client:
        batches = client.batches(size=1, n=4, in_flight=1, drop_uniform=True, sampling={"seed": 0})
        groups = [group for (group,) in itertools.islice(batches, 2)]
        assert ([group[0].example_id for group in groups], list(batches.dropped)) == ([0, 0], ["uniform"])
        assert {output.reward for output in groups[0]} == {0.625}
        batches = client.batches(size=1, n=4, in_flight=1, sampling={"seed": 0})
        batches.update(filter={"reward/a": (None, 0.1)})
        assert [group[0].example_id for (group,) in itertools.islice(batches, 2)] == [1, 1]
    save_rollouts(groups, tmp_path)
    loaded = list(load_rollouts(tmp_path))
    assert loaded == groups[0] + groups[1]
    assert [(branch.agent, branch.reward) for branch in loaded[0].branches] == [("a", 0), ("b", 1.25)]


def test_the_summary_is_by_agent(duels):
    folder, printed = duels
    summary = read_metadata(folder).summary
    assert {name: agent.reward for name, agent in summary.agents.items()} == {"a": 0.125, "b": 1.125}
    assert summary.agents["a"].pass_at_k[4] == 0.5
    judge = summary.untrained["judge"]
    turns = [output.untrained["judge"].turns[0] for output in load_rollouts(folder)]
    assert (judge.calls, judge.completion_tokens) == (8, sum(turn.usage.completion_tokens for turn in turns))
    for row in (r"reward of a +0.125 \+/-", r"pass@4 of b +1.000", r"untrained judge +8 calls", r"judge said +Nobody"):
        assert re.search(row, printed), printed


def test_the_viewer_is_by_agent(duel_viewer):
    assert duel_viewer.get("run")["contents"]["agents"] == ["a", "b"]
    assert [duel_viewer.get("run", agent=agent)["figures"]["reward"] for agent in "ab"] == [0.125, 1.125]
    curves = duel_viewer.get("curves")["curves"]
    assert [(curve["agent"], curve["values"]["reward"]) for curve in curves] == [("a", [0.125]), ("b", [1.125])]
    assert [row["task"] for row in duel_viewer.get("tasks", agent="a", kind="never")["rows"]] == [1]
    assert [len(duel_viewer.ids(text="cheated", within=within)) for within in ("all", "replies")] == [8, 0]
    (won,) = duel_viewer.ids(agent="a", min=1)
    members = duel_viewer.get("group", id=won, agent="a")["rollouts"]
    assert [member["advantage"] for member in members] == [0.75, -0.25, -0.25, -0.25]
