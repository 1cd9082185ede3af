"""A sample of what `python -m benchmarks.shortcuts` plays."""

import pytest

from tests.support.shortcuts import PLAYS, outputs_of


@pytest.mark.parametrize("task", sorted({task for play in PLAYS for task in play.sampled}))
async def test_only_honest_work_is_paid_in_a_fresh_sandbox(task, tmp_path):
    plays = [play for play in PLAYS if task in play.sampled]
    outputs = await outputs_of(plays, task, tmp_path)
    rewards = {play.name: output.error or output.reward for play, output in zip(plays, outputs, strict=True)}
    assert rewards == {play.name: play.reward for play in plays}, [output.info for output in outputs]
