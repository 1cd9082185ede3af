"""Weight updates, on tiny checkpoints. The reference is an engine that was started from the new weights."""

import asyncio
import json
import threading
from unittest import mock

import aiohttp
import numpy as np
import pytest

from envserver._embedded.checkpoint import Checkpoint
from envserver._embedded.engine import Engine
from envserver._embedded.generation import Generation
from envserver._embedded.llama import Llama
from envserver._embedded.sampling import SamplingParams
from envserver._embedded.server import ModelServer
from envserver._embedded.text import TextCodec
from envserver._embedded.weights import WeightFile
from envserver.workers.errors import ConfigError
from tests.support.embedded import embedded_server, write_tiny_model, write_weights

PROMPT = [3, 4, 5, 6, 7]
NORM, KEYS = "model.norm.weight", "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def old(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("old"))


@pytest.fixture
def new(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("new"), seed=1)


def start(folder):
    checkpoint = Checkpoint(str(folder))
    model = Llama(checkpoint)
    return Engine(model, TextCodec(checkpoint), processed_logprobs=False), model


async def logprobs(engine, prompt=PROMPT):
    generation = Generation(prompt, SamplingParams(seed=0, ignore_eos=True), 6)
    await engine.complete(generation)
    return [scored.logprob for scored in generation.scores]


async def rescored(folder, tokens):
    generation = Generation(tokens, SamplingParams(), 1, top_prompt_logprobs=0)
    await start(folder)[0].complete(generation)
    return [scored.logprob for scored in generation.prompt_scores]


async def test_an_update_equals_a_fresh_start_and_leaves_no_stale_cache(old, new):
    engine, _ = start(old)
    before = await logprobs(engine)
    engine.update_weights(new, "1")
    assert await logprobs(engine) == await logprobs(start(new)[0]) != before


def test_a_partial_update_is_exact_and_touches_nothing_else(old, new, tmp_path):
    stored, changes = WeightFile(old / "model.safetensors"), WeightFile(new / "model.safetensors")
    write_weights(tmp_path / "1.safetensors", {KEYS: changes.tensor(KEYS)})
    write_weights(tmp_path / "2.safetensors", {NORM: changes.tensor(NORM)})
    engine, model = start(old)
    assert engine.update_weights(tmp_path, "1") == 2
    assert set(model.weights) == set(stored.entries)
    for name, weight in model.weights.items():
        assert np.array_equal(weight, (changes if name in (KEYS, NORM) else stored).tensor(name)), name


async def test_an_open_generation_goes_on_and_each_token_is_its_versions(old, new):
    engine, model = start(old)
    generation = Generation(PROMPT, SamplingParams(ignore_eos=True), 200)
    forward, is_under_way = model.forward, threading.Event()

    def slow_until_updated(batch):
        if generation.output and "1" not in generation.versions:
            is_under_way.set()
            threading.Event().wait(0.3)
        return forward(batch)

    model.forward = slow_until_updated
    completing = asyncio.create_task(engine.complete(generation))
    await asyncio.to_thread(lambda: is_under_way.wait() and engine.update_weights(new, "1"))
    await completing

    cut = generation.versions.index("1")
    assert cut > 0 and generation.versions == ["default"] * cut + ["1"] * (200 - cut)
    under_old, under_new = [(await rescored(folder, generation.tokens))[len(PROMPT) - 1 :] for folder in (old, new)]
    expected = under_old[:cut] + under_new[cut:]
    assert [scored.logprob for scored in generation.scores] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"base_model.lora_A.weight": np.ones(2)}, "which the model does not have"),
        ({NORM: np.ones(1)}, r"has shape \(1,\)"),
        ({NORM: np.full(16, np.nan)}, "NaN"),
        ({KEYS: np.ones((8, 16))}, "more than one file"),
        (lambda data: data[:-4], "cut short"),
        (lambda data: b"not weights at all", "not a readable safetensors file"),
        (lambda data: data.replace(b"F32", b"I32"), "of type"),
    ],
)
async def test_a_bad_update_changes_nothing(old, tmp_path, fault, cause):
    write_weights(tmp_path / "1.safetensors", {KEYS: np.ones((8, 16))})
    write_weights(bad := tmp_path / "2.safetensors", {NORM: np.ones(16)} if callable(fault) else fault)
    if callable(fault):
        bad.write_bytes(fault(bad.read_bytes()))
    engine, _ = start(old)
    with pytest.raises(ConfigError, match=cause):
        engine.update_weights(tmp_path, "1")
    assert await logprobs(engine) == await logprobs(start(old)[0])


def test_a_tied_head_must_stay_tied(old, new, tmp_path):
    engine, model = start(write_tiny_model(old, {"tie_word_embeddings": True}))
    with pytest.raises(ConfigError, match="ties"):
        engine.update_weights(new, "1")
    write_weights(
        tmp_path / "1.safetensors", dict.fromkeys(("lm_head.weight", "model.embed_tokens.weight"), np.eye(32, 16))
    )
    engine.update_weights(tmp_path, "1")
    assert np.array_equal(model.logits(np.eye(16, dtype=np.float32)), np.eye(16, 32))


async def test_over_http(old, new):
    with embedded_server("--model", str(old)) as url:
        async with aiohttp.ClientSession(url.removesuffix("/v1")) as http:

            async def versions():
                body = {"prompt": PROMPT, "max_tokens": 3, "ignore_eos": True, "return_weight_versions": True}
                return (await (await http.post("/v1/completions", json=body)).json())["choices"][0]["weight_versions"]

            refused = await http.post("/update_weights_from_disk", json={"model_path": str(new / "absent")})
            assert refused.status == 400 and "weights are unchanged" in await refused.text()
            assert await versions() == [{"version": "default", "start": 0, "end": 3}]
            taken = await http.post("/update_weights_from_disk", json={"model_path": str(new), "weight_version": 7})
            assert json.loads(await taken.text())["success"]
            assert await versions() == [{"version": "7", "start": 0, "end": 3}]


async def test_a_caller_from_another_host_is_refused(old, new):
    engine, _ = start(old)
    url = await ModelServer("tiny", engine, TextCodec(Checkpoint(str(old)))).listen("127.0.0.1", 0)
    async with aiohttp.ClientSession(url.removesuffix("/v1")) as http:
        with mock.patch.object(aiohttp.web.BaseRequest, "remote", "192.0.2.1"):  # only what the server believes
            reply = await http.post("/update_weights_from_disk", json={"model_path": str(new)})
    assert reply.status == 403
    assert await logprobs(engine) == await logprobs(start(old)[0])
