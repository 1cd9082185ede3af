"""The examples with several agents, on scripted replies."""

from pathlib import Path

import pytest

from tests.support.engine import StandIn
from tests.support.rollouts import rollout

EXAMPLES = Path(__file__).parents[2] / "examples"


async def play(name, replies, example_id=0):
    left = iter(replies)
    with StandIn(lambda body: next(left)) as engine:
        return await rollout(str(EXAMPLES / name), engine.url, example_id)


@pytest.mark.parametrize(("moves", "winner"), [("12", "second"), ("111", "first"), ("x", "second"), ("22", "first")])
async def test_nim_pays_whoever_takes_the_last_stone(moves, winner):
    rewards = (await play("nim.py", moves)).rewards
    assert (rewards[winner], sum(rewards.values())) == (1, 1)


@pytest.mark.parametrize(
    ("replies", "solver", "verifier"),
    [
        (["146", "yes"], 1, 1),
        (["7", "no", "146", "yes"], 1, 1),
        (["7", "yes"], 0, 0),
        (["146", "no", "146", "no"], 1, -1),
    ],
)
async def test_the_verifier_is_paid_for_its_verdicts_and_not_for_the_answer(replies, solver, verifier):
    output = await play("solver_verifier.py", replies)
    assert (output.answer, output.rewards) == ("146", {"solver": solver, "verifier": verifier})
