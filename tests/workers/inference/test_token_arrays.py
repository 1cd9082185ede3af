"""Named per-token arrays, from the engine or from a teacher to `to_arrays`."""

import numpy as np
import pytest

from envserver import ConfigError, to_arrays
from tests.support.conversations import Scored, assert_exact, chat_for, converse, user
from tests.support.rollouts import rollout
from tests.support.token_engine import MARKERS, Sample, TokenEngine, kept, likeliest, logprob, routing, write_tokenizer


@pytest.fixture(params=["vllm", "vllm scale-out", "sglang"])
def engine(request, tmp_path):
    with TokenEngine(write_tokenizer(tmp_path), lambda prompt: "Hello.", request.param.split()[0]) as engine:
        engine.scale_out = "scale-out" in request.param
        yield engine


async def forking(session):
    await chat_for(2)(session)
    await session.complete([user("Another matter.")])


@pytest.mark.parametrize("pack_to", [None, 256])
async def test_each_array_lines_up_with_the_tokens_even_across_an_abort(engine, pack_to):
    replies = iter([Sample("ccc", "abort"), "ab", "a", "Hello."])
    engine.script, engine.expert_layers = lambda prompt: next(replies), 3
    has_mask = engine.kind == "sglang" or engine.scale_out
    sampling = {"top_logprobs": 3, "sampling_mask": has_mask, "teacher": "big"}
    teachers = {"big": {"inference_url": engine.url, "model": "base"}}
    options = {"model": "base", "teachers": teachers, "inference": {"routed_experts": True}}
    output = await converse(forking, engine, sampling=sampling, **options)
    arrays = to_arrays([output], pack_to=pack_to)
    named, sampled = arrays.named, arrays.loss_mask
    assert len(sampled) == (1 if pack_to else 2) and sampled.sum() == 15

    pairs = zip(arrays.token_ids[sampled].tolist(), arrays.logprobs[sampled].tolist(), strict=True)
    expected = np.array([likeliest(token, value, 3) for token, value in pairs])
    assert np.array_equal(named["top_logprobs"][sampled], expected[..., 0])
    assert np.array_equal(named["top_ids"][sampled], expected[..., 1])
    assert (named["top_ids"][~sampled] == -1).all() and not named["top_logprobs"][~sampled].any()
    if has_mask:
        rows = [[token for token in row if token >= 0] for row in named["sampling_mask"][sampled].tolist()]
        assert rows == [*map(kept, arrays.token_ids[sampled])]
    for number, branch in enumerate(output.branches):
        ids, own = branch.token_ids.tolist(), arrays.branch == number
        taught = [logprob(ids, at) if bit else 0 for at, bit in enumerate(branch.loss_mask)]
        assert named["teacher_logprobs"][own].tolist() == branch.arrays["teacher_logprobs"].tolist() == taught
        assert np.array_equal(named["routed_experts"][own][:-1].reshape(-1, 3, 2), routing(ids, 3))


async def test_a_single_turn_rollout_takes_token_in_only_when_it_asks_for_an_array(engine):
    plain, asking = [await rollout(Scored, engine.url, sampling=s, model="base") for s in ({}, {"top_logprobs": 2})]
    assert_exact(asking, engine.calls[1:])
    assert (plain.branches[0].arrays, [*asking.branches[0].arrays]) == ({}, ["top_ids", "top_logprobs"])
    assert to_arrays([plain, asking]).named["top_ids"][0].max() == -1


async def test_an_array_that_cannot_be_had_is_an_error(tmp_path):
    with TokenEngine(write_tokenizer(tmp_path)) as engine:
        for sampling, client, words in [
            ({"top_logprobs": 2}, "chat", "--inference.client chat"),
            ({"sampling_mask": True}, "auto", "--return-sampling-mask"),
            ({"teacher": "big"}, "auto", "no teacher 'big'"),
        ]:
            output = await rollout(Scored, engine.url, sampling=sampling, model="base", inference={"client": client})
            assert output.reward is None and words in output.error.message


async def taught_by(teacher, engine):
    teachers = {"big": {"inference_url": teacher.url, "model": "base"}}
    return await rollout(Scored, engine.url, sampling={"teacher": "big"}, model="base", teachers=teachers)


@pytest.mark.parametrize("markers", [MARKERS[:-1], (*MARKERS[:-2], *MARKERS[:-3:-1])])
async def test_a_teacher_with_another_vocabulary_is_refused(engine, tmp_path_factory, markers):
    teacher = TokenEngine(write_tokenizer(tmp_path_factory.mktemp("other"), markers=markers), kind=engine.kind)
    with teacher, pytest.raises(ConfigError, match="teacher big: it has another vocabulary"):
        await taught_by(teacher, engine)


async def test_a_reply_that_outgrows_the_teacher_s_context_is_still_scored(engine):
    engine.script = lambda prompt: "x" * 200
    with TokenEngine(engine.folder, kind=engine.kind, max_model_len=100) as teacher:
        output = await taught_by(teacher, engine)
    taught = output.branches[0].arrays["teacher_logprobs"][output.trajectory[0].start :]
    assert output.reward == 1 and taught[0] < 0 and np.isnan(taught[-1])


async def test_a_teacher_that_fails_leaves_no_reward(engine):
    with TokenEngine(engine.folder, kind=engine.kind) as teacher:
        engine.script = lambda prompt: teacher.stop() or "Hello."
        output = await taught_by(teacher, engine)
    assert (output.reward, output.error.type, output.error.stage) == (None, "InferenceError", "score")
    assert "teacher big" in output.error.message
