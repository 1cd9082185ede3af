import pytest

from envserver import ConfigError
from envserver.workers.timing.time_limit import TimeLimit
from tests.support.engine import StandIn
from tests.support.rollouts import rollout


async def play(moves, options=None, **settings):
    left = iter(moves)
    with StandIn(lambda body: f"I play [{next(left)}]") as engine:
        return await rollout("textarena-duel", engine.url, taskset_options=options, **settings)


@pytest.mark.parametrize(
    ("moves", "rewards"),
    [("03142", [1, -1]), ("031485", [-1, 1]), ("012435768", [0, 0]), ("000", [1, -1])],
    ids=["first wins", "second wins", "draw", "forfeit"],
)
async def test_each_side_gets_its_own_result(moves, rewards):
    output = await play(moves)
    assert list(output.rewards.values()) == rewards
    assert [(branch.agent, branch.reward) for branch in output.branches] == list(output.rewards.items())


@pytest.mark.parametrize(
    ("limits", "rewards"), [({"max_output_tokens": 22}, [-1, 1]), ({"max_turns": 2}, [0, 0])], ids=["tokens", "turns"]
)
async def test_a_player_loses_by_its_tokens_but_not_for_having_started(limits, rewards):
    output = await play("0314", limits=limits)
    assert (list(output.rewards.values()), output.stop_condition) == (rewards, *limits)


async def test_a_player_cannot_win_by_using_up_the_shared_time(monkeypatch):
    with StandIn(lambda body: "I play [0]") as engine:
        monkeypatch.setattr(TimeLimit, "is_spent", property(lambda limit: bool(engine.calls)))  # by the first move
        output = await rollout("textarena-duel", engine.url)
    assert (output.rewards, output.stop_condition) == ({"player-0": -1, "player-1": 1}, "timeout")


async def test_a_player_does_not_see_the_others_cards():
    output = await play(["check"] * 40, {"game": "KuhnPoker-v0"})
    messages = output.prompt + output.completion
    dealt = [messages[turn.message - 1]["content"] for turn in output.trajectory[:2]]
    assert [text.count("Your card is") for text in dealt] == [1, 1]
    assert len({text.partition("Your card is")[2][:5] for text in dealt}) == 2


@pytest.mark.parametrize(("game", "why"), [("Sudoku-v0", "not a two-player game"), ("Debate-v0", "a paid model")])
async def test_a_game_that_cannot_work_is_refused(game, why):
    with pytest.raises(ConfigError, match=why):
        await play("", {"game": game})
