"""A branch's further arrays hold what a forward pass gives."""

import numpy as np
import pytest

from tests.engines.cued_model import write_cued_model
from tests.engines.subjects import Engine
from tests.engines.talking import forward_pass, largest_gap, talk
from tests.support.embedded import embedded_server


def at_sampled_tokens(engine, branch):
    """Return the positions of the sampled tokens, and the model's logprobs of the whole vocabulary at each."""
    [positions] = np.nonzero(branch.loss_mask)
    return positions, forward_pass(engine.folder, branch.token_ids)[positions - 1]


@pytest.mark.needs("tokens", "weights")
async def test_top_logprobs_are_the_likeliest_tokens(engine):
    [branch] = (await talk(engine, "auto", "Count.", turns=2, max_tokens=20, top_logprobs=3)).branches
    positions, expected = at_sampled_tokens(engine, branch)
    ids, logprobs = (branch.arrays[name][positions] for name in ("top_ids", "top_logprobs"))
    assert logprobs == pytest.approx(-np.sort(-expected)[:, :3], abs=1e-3)
    assert logprobs == pytest.approx(np.take_along_axis(expected, ids, 1), abs=1e-3)


@pytest.mark.needs("masks")
async def test_a_sampling_mask_is_what_top_k_left(engine):
    [branch] = (await talk(engine, "auto", "Count.", max_tokens=20, top_k=3, sampling_mask=True)).branches
    positions, expected = at_sampled_tokens(engine, branch)
    kept = np.take_along_axis(expected, branch.arrays["sampling_mask"][positions], 1)
    assert np.sort(kept) == pytest.approx(np.sort(expected)[:, -3:], abs=1e-3)


@pytest.mark.needs("tokens", "weights")
async def test_as_a_teacher_it_scores_another_model_s_tokens(engine, tmp_path):
    with embedded_server("--model", write_cued_model(tmp_path, seed=1)) as url:
        student, teachers = Engine("embedded", url, str(tmp_path), tmp_path), {"big": {"inference_url": engine.url}}
        options = {"settings": {"teachers": teachers}, "teacher": "big", "temperature": 0.7, "max_tokens": 10}
        [branch] = (await talk(student, "auto", "Count.", turns=3, **options)).branches
    assert largest_gap(engine.folder, branch, branch.arrays["teacher_logprobs"]) < 1e-3
    assert largest_gap(engine.folder, branch) > 0.1
