import numpy as np
import pytest

from envserver._embedded.sampling import SamplingParams, draw, process, score

PROBABILITIES = np.array([0.15, 0.5, 0.05, 0.3], np.float32)


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (SamplingParams(top_k=-1), [0.15, 0.5, 0.05, 0.3]),
        (SamplingParams(temperature=0), [0, 1, 0, 0]),
        (SamplingParams(temperature=0.5), PROBABILITIES**2),
        (SamplingParams(top_k=2), [0, 0.5, 0, 0.3]),
        (SamplingParams(top_k=99), PROBABILITIES),
        (SamplingParams(top_p=0.81), [0.15, 0.5, 0, 0.3]),
        (SamplingParams(top_p=0.01), [0, 1, 0, 0]),
        (SamplingParams(min_p=0.2), [0.15, 0.5, 0, 0.3]),
        (SamplingParams(min_p=1), [0, 1, 0, 0]),
        (SamplingParams(top_k=2, top_p=0.6), [0, 1, 0, 0]),  # top_p is a share of what top_k left
        (SamplingParams(temperature=0.5, min_p=0.2), [0, 0.25, 0, 0.09]),  # min_p comes after temperature
    ],
)
def test_draws_follow_the_distribution(sampling, weights):
    logits = process(np.log(PROBABILITIES), sampling, [0], [])
    generator = np.random.default_rng(0)
    shares = np.bincount([draw(logits, sampling, generator) for _ in range(3000)], minlength=4) / 3000
    assert shares == pytest.approx(np.array(weights) / np.sum(weights), abs=0.03)
    assert list(shares == 0) == [weight == 0 for weight in weights]


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (SamplingParams(repetition_penalty=2), [2, -4, 1, 3]),
        (SamplingParams(presence_penalty=1), [4, -3, 1, 3]),
        (SamplingParams(frequency_penalty=1), [4, -4, 1, 3]),
    ],
)
def test_only_the_repetition_penalty_counts_the_prompt(sampling, expected):
    raw = np.array([4, -2, 2, 3], np.float32)
    assert process(raw, sampling, prompt=[0], output=[1, 1, 2]).tolist() == expected
    assert raw.tolist() == [4, -2, 2, 3]


def test_a_score_has_the_rank_and_the_likeliest_tokens():
    scored = score(np.log(PROBABILITIES) + 7, token=0, top=2)
    assert (scored.logprob, scored.rank, list(scored.top)) == (pytest.approx(np.log(0.15), abs=1e-5), 3, [1, 3])
