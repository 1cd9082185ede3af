"""Scheduling, on a tiny checkpoint with random weights, so that memory and context can be filled at once."""

import asyncio

import numpy as np
import pytest

from envserver._embedded.checkpoint import Checkpoint
from envserver._embedded.engine import MAX_BATCH, Engine
from envserver._embedded.generation import Generation
from envserver._embedded.llama import Llama
from envserver._embedded.sampling import SamplingParams
from envserver._embedded.text import TextCodec
from tests.support.embedded import write_tiny_model


class WatchedLlama(Llama):
    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self.fed = self.widest = self.most_cached = 0
        self.fault = None

    def forward(self, batch):
        if self.fault:
            raise self.fault
        hidden = super().forward(batch)
        self.fed += sum(len(tokens) for _, tokens in batch)
        self.widest = max(self.widest, len(batch))
        self.most_cached = max(self.most_cached, sum(cache.capacity for cache, _ in batch))
        return hidden


@pytest.fixture
def start(tmp_path):
    checkpoint = Checkpoint(str(write_tiny_model(tmp_path)))

    def start(kv_tokens):
        model = WatchedLlama(checkpoint)
        kv_bytes = kv_tokens * model.bytes_per_token
        return Engine(model, TextCodec(checkpoint), processed_logprobs=False, kv_bytes=kv_bytes), model

    return start


async def run(engine, prompts, max_tokens, top_prompt_logprobs=None):
    generations = [
        Generation(prompt, SamplingParams(seed=seed, ignore_eos=True), max_tokens, 0, top_prompt_logprobs)
        for seed, prompt in enumerate(prompts)
    ]
    await asyncio.gather(*map(engine.complete, generations))
    return generations


@pytest.mark.parametrize("top_prompt_logprobs", [None, 0])
async def test_running_out_of_memory_changes_no_result(start, top_prompt_logprobs):
    prompts = [np.random.default_rng(length).integers(0, 32, length).tolist() for length in (60, 300, 1, 62, 127)]
    (roomy, roomy_model), (tight, tight_model) = start(4096), start(448)
    expected = await run(roomy, prompts, 100, top_prompt_logprobs)
    for ours, theirs in zip(await run(tight, prompts, 100, top_prompt_logprobs), expected, strict=True):
        assert ours.output == theirs.output
        logprobs = [[scored.logprob for scored in one.prompt_scores + one.scores] for one in (ours, theirs)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
    assert tight_model.most_cached <= 448 < roomy_model.most_cached
    assert tight_model.fed > roomy_model.fed  # some generation gave way


async def test_rollouts_of_one_prompt_read_it_once(start):
    engine, model = start(8192)
    await run(engine, [[3, 4, 5] * 100] * 8, 5)
    assert model.fed == 299 + 8 * 5


async def test_the_batch_is_bounded(start):
    engine, model = start(16384)
    generations = await run(engine, [[3]] * (MAX_BATCH + 8), 100)
    assert {len(generation.output) for generation in generations} == {100}
    assert 1 < model.widest <= MAX_BATCH


async def test_a_failed_step_fails_its_requests_and_no_later_one(start):
    engine, model = start(4096)
    model.fault = MemoryError()
    with pytest.raises(MemoryError):
        await run(engine, [[3, 4]], 2)
    model.fault = None
    assert len((await run(engine, [[3, 4]], 2))[0].output) == 2
