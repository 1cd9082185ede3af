"""The agent loop against a real server, with plain data in verl's place. test_real_verl.py has the real classes."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pytest

from envserver import ConfigError, EnvServerError, VerlAgentLoop

SAMPLING = {"temperature": 0.7, "top_p": 1, "top_k": -1, "repetition_penalty": 1.0, "logprobs": False}


@pytest.fixture
def run(address, monkeypatch):
    monkeypatch.setitem(sys.modules, "verl", SimpleNamespace(__spec__=ModuleSpec("verl", None)))
    module = SimpleNamespace(AgentLoopOutput=SimpleNamespace)
    monkeypatch.setitem(sys.modules, "verl.experimental.agent_loop.agent_loop", module)

    async def run(example_id, prompt_length=100, response_length=100, use_v1=True, **model):
        rollout = SimpleNamespace(prompt_length=prompt_length, response_length=response_length)
        config = SimpleNamespace(
            actor_rollout_ref=SimpleNamespace(rollout=rollout, model=model), trainer=SimpleNamespace(use_v1=use_v1)
        )
        loop = VerlAgentLoop(SimpleNamespace(config=config), address, taskset="talks")
        return await loop.run(SAMPLING, extra_info={"example_id": example_id}, global_steps=3, raw_prompt=[])

    return run


def sampled(output):
    return [token for token, mask in zip(output.response_ids, output.response_mask, strict=True) if mask]


@pytest.mark.parametrize("prompt_length", [100, 4])
async def test_no_token_is_lost_wherever_the_prompt_must_end(run, engine, prompt_length):
    output = await run(np.int64(1), prompt_length)
    first, second = engine.calls
    assert output.prompt_ids == first.prompt_ids[:prompt_length]
    assert output.prompt_ids + output.response_ids == second.prompt_ids + second.token_ids
    assert sampled(output) == first.token_ids + second.token_ids
    assert [logprob for logprob in output.response_logprobs if logprob] == pytest.approx(
        first.logprobs + second.logprobs
    )
    assert (output.reward_score, output.num_turns, output.extra_fields["min_global_steps"]) == (106, 4, 2)
    assert (first.body["temperature"], first.body["max_tokens"]) == (0.7, 100)


async def test_a_long_response_loses_its_end(run, engine):
    output = await run(0, response_length=10)
    assert len(output.response_ids) == len(output.response_logprobs) == 10
    assert sampled(output) == engine.calls[0].token_ids


async def test_a_fork_is_a_list_where_verl_takes_one(run, engine):
    outputs = await run(2)
    assert [(output.prompt_ids, output.response_ids, output.reward_score) for output in outputs] == [
        (call.prompt_ids, call.token_ids, 206) for call in engine.calls
    ]
    with pytest.raises(ConfigError, match="use_v1"):
        await run(2, use_v1=False)


@pytest.mark.parametrize(
    ("example_id", "kind", "cause"),
    [
        (3, EnvServerError, "the grader is down"),
        (9, EnvServerError, "unknown example"),
        (None, ConfigError, "example_id"),
    ],
)
async def test_no_reward_is_ever_made_up(run, example_id, kind, cause):
    with pytest.raises(kind, match=cause):
        await run(example_id)


@pytest.mark.parametrize(("rank", "lora"), [(8, {"rank": 0}), (0, {"rank": 8})], ids=["fsdp", "megatron"])
async def test_a_lora_is_refused_unless_it_is_merged(run, rank, lora):
    with pytest.raises(ConfigError, match=r"lora\.merge=True"):
        await run(0, lora_rank=rank, lora=lora | {"merge": False})
    assert (await run(0, lora_rank=rank, lora=lora | {"merge": True})).response_ids


async def test_a_missing_extra_gives_the_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "verl", None)
    with pytest.raises(ConfigError, match=r"pip install 'envserver\[verl\]'"):
        await run(0)
