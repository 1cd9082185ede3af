"""The slime adapter, against a real server. slime is not on PyPI: the `trainers` cases need it on PYTHONPATH."""

import enum
import itertools
import json
import os
from dataclasses import dataclass, field
from types import SimpleNamespace
from urllib.request import Request, urlopen

import pytest

from envserver import ConfigError, EnvServerError, slime_rewards, slime_rollout
from tests.envserver.published.scripts import SAMPLES
from tests.support.server import Serve


@dataclass
class Blank:
    """The fields of slime's `Sample` that its data source fills in."""

    Status = enum.Enum("Status", "PENDING COMPLETED TRUNCATED")
    group_index: int
    index: int
    metadata: dict = field(default_factory=dict)


@pytest.fixture(params=["stand-in", pytest.param("slime", marks=pytest.mark.trainers)])
def sample_class(request):
    return pytest.importorskip("slime.utils.types").Sample if request.param == "slime" else Blank


def source(sample_class, *example_ids, **metadata):
    rows = enumerate(itertools.cycle(example_ids))

    def get_samples(count):
        return [
            [sample_class(group, 2 * group + i, metadata={"example_id": example_id} | metadata) for i in range(2)]
            for group, example_id in itertools.islice(rows, count)
        ]

    return SimpleNamespace(get_samples=get_samples)


def arguments(address, **changes):
    unset = "rollout_stop rollout_stop_token_ids use_rollout_routing_replay reward_key dynamic_sampling_filter_path"
    values = dict.fromkeys(unset.split()) | {
        "envserver_address": address,
        "envserver_taskset": "talks",
        "rollout_batch_size": 2,
        "rollout_temperature": 0.5,
        "rollout_top_p": 1.0,
        "rollout_top_k": -1,
        "rollout_max_response_len": 50,
        "custom_reward_post_process_path": "envserver.slime_rewards",
        "advantage_estimator": "grpo",
        "rewards_normalization": True,
        "grpo_std_normalization": True,
    }
    return SimpleNamespace(**values | changes)


def test_samples_hold_the_engines_tokens_and_an_unscored_group_is_replaced(engine, address, sample_class):
    groups = slime_rollout(arguments(address), 0, source(sample_class, 0, 3, 1))
    assert [[(sample.rollout_id, sample.reward) for sample in group] for group in groups] == [
        [(0, 6), (1, 6)],
        [(4, 106), (5, 106)],
    ]
    sample = groups[1][0]
    first, last = (next(call for call in engine.calls[::-1] if len(call.body["messages"]) == size) for size in (1, 3))
    assert sample.tokens == last.prompt_ids + last.token_ids
    response = sample.tokens[-sample.response_length :]
    assert list(itertools.compress(response, sample.loss_mask)) == first.token_ids + last.token_ids
    assert len(sample.rollout_log_probs) == len(sample.loss_mask) == sample.response_length
    assert (sample.status, last.body["temperature"]) == (sample_class.Status.COMPLETED, 0.5)


def test_group_rewards_and_forks_arrive(address, sample_class):
    [group] = slime_rollout(arguments(address, rollout_batch_size=1), 0, source(sample_class, 2, taskset="ranked"))
    assert [(sample.rollout_id, sample.reward) for sample in group] == [(0, 2206)] * 2 + [(1, 2206)] * 2


def test_what_cannot_be_trained_on_is_refused(address):
    with pytest.raises(ConfigError, match="slime_rewards"):
        slime_rollout(arguments(address, custom_reward_post_process_path=None), 0, source(Blank, 2))
    with pytest.raises(ConfigError, match="--rollout-top-p"):
        slime_rollout(arguments(address, rollout_top_p=0.9), 0, source(Blank, 0))
    with pytest.raises(EnvServerError, match="the grader is down"):
        slime_rollout(arguments(address, rollout_batch_size=1), 0, source(Blank, 3))


def test_an_evaluation_leaves_unscored_rollouts_out(address):
    dataset = SimpleNamespace(name="talks", n_samples_per_eval_prompt=1, max_response_len=50, stop=None)
    vars(dataset).update(temperature=1, top_p=0.9, top_k=None)
    result = slime_rollout(arguments(address, eval_datasets=[dataset]), 0, None, evaluation=True)
    assert result == {"talks": {"rewards": [6, 106, 206], "truncated": [False] * 3}}


def test_rewards_are_normalised_by_group_and_agent_and_a_forked_rollout_counts_once():
    rows = [(0, 0, "a", 1), (0, 0, "a", 1), (0, 1, "a", 3), (0, 0, "b", 10), (0, 0, "b#2", 20), (1, 2, "a", 7)]
    samples = [
        SimpleNamespace(group_index=group, rollout_id=rollout, metadata={"agent": agent}, reward=reward)
        for group, rollout, agent, reward in rows
    ]
    assert slime_rewards(arguments("", grpo_std_normalization=False), samples)[1] == [-1, -1, 1, -5, 5, 0]
    assert slime_rewards(arguments(""), samples)[1] == pytest.approx([x / 2**0.5 for x in (-1, -1, 1, -1, 1, 0)], 1e-5)


@pytest.mark.trainers
def test_slimes_own_calls_give_samples_that_sglang_scores_alike():
    """Run it under `python -m tests.engines sglang --run`."""
    if os.environ.get("ENGINE") != "sglang":
        pytest.skip("SGLang is not running")
    pytest.importorskip("slime")
    from slime.rollout.base_types import call_rollout_fn
    from slime.utils.misc import load_function
    from slime.utils.types import Sample

    url, rollout = os.environ["ENGINE_URL"], load_function("envserver.slime_rollout")
    game = ["gym", "--taskset.env", f"{SAMPLES / 'games.py'}:Guess", "--taskset.max-steps", 3]
    with Serve(*game, "--inference-url", url) as server:
        args = arguments(server.address, envserver_taskset=None, rollout_temperature=1.0, rollout_max_response_len=4)
        step = call_rollout_fn(rollout, args, 0, source(Sample, 0, 1), evaluation=False)
    samples = [sample for group in step.samples for sample in group]
    assert len({sample.rollout_id for sample in samples}) == 4
    assert sum(sample.effective_response_length for sample in samples) == 4 * 3 * 4
    assert len(load_function("envserver.slime_rewards")(args, samples)[1]) == len(samples)
    for sample in samples:
        sample._validate_response_metadata_lengths()
        assert (sample.reward, sample.status) == (-0.375, Sample.Status.TRUNCATED)
        body = {"input_ids": sample.tokens, "return_logprob": True, "logprob_start_len": 0}
        body["sampling_params"] = {"max_new_tokens": 1}
        headers = {"Content-Type": "application/json"}
        with urlopen(Request(url.removesuffix("/v1") + "/generate", json.dumps(body).encode(), headers)) as response:
            scored = json.load(response)["meta_info"]["input_token_logprobs"][-sample.response_length :]
        theirs = [logprob * mask for (logprob, *_), mask in zip(scored, sample.loss_mask, strict=True)]
        assert sample.rollout_log_probs == pytest.approx(theirs, abs=0.02)
