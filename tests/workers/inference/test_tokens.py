import json
import struct

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envserver.protocol.request import RunSpec
from envserver.workers.inference.ids import IdsText
from tests.support.conversations import assert_exact, chat_for, converse, through, user
from tests.support.engine import StandIn
from tests.support.token_engine import Sample, TokenEngine, write_tokenizer

NO_RETRY = {"model": {"max_retries": 0}}


@pytest.fixture(params=["vllm-chat", "vllm-tokens", "sglang-chat", "sglang-tokens"])
def engine(request, tmp_path):
    kind, client = request.param.split("-")
    with TokenEngine(write_tokenizer(tmp_path), kind=kind) as engine:
        engine.options = through(engine, client)
        yield engine


def set_logprob(value):
    def edit(response):
        if "meta_info" in response:
            response["meta_info"]["output_token_logprobs"][1][0] = value
        elif "content" in (logprobs := response["choices"][0]["logprobs"]):
            logprobs["content"][1]["logprob"] = value
        else:
            logprobs["token_logprobs"][1] = value

    return edit


def lose_an_id(response):
    holder = response["choices"][0] if "choices" in response else response
    (holder.get("token_ids") or holder.get("response_token_ids") or holder["output_ids"]).pop()


def miscount(name):
    def edit(response):
        (response.get("usage") or response["meta_info"])[name] += 1

    return edit


@pytest.mark.parametrize(
    "edit",
    [
        *map(set_logprob, (float("nan"), None, float("-inf"), -9999.0, -1e300, 0.002, 12.5, 1e300)),
        lose_an_id,
        miscount("completion_tokens"),
        miscount("prompt_tokens"),
    ],
)
async def test_tokens_that_cannot_be_trained_on_are_an_error(engine, edit):
    engine.script = lambda prompt: Sample("Hello.", edit=edit)
    output = await converse(chat_for(1), engine, retries=NO_RETRY, **engine.options)
    assert (output.reward, output.error.type, output.branches, output.trajectory) == (None, "TokenError", [], [])


async def test_an_aborted_generation_is_sampled_again_and_never_kept(engine):
    def before_any_token(response):  # the tokens client would go on from any that came
        response.get("meta_info", {}).update(output_token_logprobs=[])
        response.get("choices", [{}])[0].update(token_ids=[])

    aborted = Sample("Hal", "abort", before_any_token if engine.options["inference"]["client"] == "tokens" else None)
    replies = iter([aborted, Sample("Whole."), aborted])
    engine.script = lambda prompt: next(replies)
    assert_exact(await converse(chat_for(1), engine, **engine.options), engine.calls[1:2])
    output = await converse(chat_for(1), engine, retries=NO_RETRY, **engine.options)
    assert (output.reward, output.error.type, output.branches) == (None, "InferenceError", [])


async def test_an_engine_that_read_other_ids_than_it_was_sent_is_an_error(tmp_path):
    sample = Sample("Hello.", edit=lambda response: response["choices"][0]["prompt_token_ids"].reverse())
    with TokenEngine(write_tokenizer(tmp_path), lambda prompt: sample) as engine:
        output = await converse(chat_for(1), engine, **through(engine, "tokens"))
    assert "did not read the prompt ids" in output.error.message


async def test_the_trainer_s_sampling_is_sent_in_full_and_overrides_the_agent_s():
    async def agent(session):
        await session.complete([user("Hi")], options={"stop": "a", "tool_choice": "none"})

    with StandIn() as engine:
        await converse(agent, engine, sampling={"stop": "b", "extra_body": {"n": None, "top_k": -1, "cache_salt": "7"}})
    assert engine.calls[0].body == {
        "model": "stand-in",
        "messages": [user("Hi")],
        "n": 1,
        "stream": False,
        "logprobs": True,
        "temperature": 1,
        "top_p": 1,
        "top_k": -1,
        "min_p": 0,
        "repetition_penalty": 1,
        "return_token_ids": True,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "max_tokens": engine.max_model_len,
        "stop": "b",
        "tool_choice": "none",
        "cache_salt": "7",
    }


@pytest.mark.parametrize(
    "extra_body",
    [
        {"truncate_prompt_tokens": 8},
        {"echo": True},
        {"n": 2},
        {"use_beam_search": True},
        {"include_reasoning": False},
        {"return_token_ids": False},
        {"max_completion_tokens": 9},
        {"max_new_tokens": 9},
        {"max_tokens": 9},
        {"top_k": 20},
        {"input_ids": [1]},
        {"lora_path": "other"},
    ],
)
def test_extra_body_cannot_defeat_the_contract(extra_body):
    with pytest.raises(msgspec.ValidationError, match=f"extra_body cannot set '{next(iter(extra_body))}'"):
        msgspec.convert({"sampling": {"extra_body": extra_body}}, RunSpec)


async def test_an_endpoint_without_ids_gives_scored_rollouts_with_no_branches():
    with StandIn(token_ids=False) as engine:
        output = await converse(chat_for(2), engine)
    assert (output.branches, output.reward, output.metrics) == ([], 1, {"one": 1})
    assert [turn.branch for turn in output.trajectory] == [None, None]


@given(
    st.lists(
        st.tuples(
            st.integers(0, 3),
            st.lists(st.sampled_from([0, 1, 11, 12, 2**31 - 1]), max_size=3),
            st.sampled_from([None, (",", ":"), (", ", ": ")]),
        )
    )
)
def test_reusing_the_last_prompt_s_text_never_changes_an_id(changes):
    text, ids = IdsText(), []
    for dropped, added, separators in changes:
        ids = ids[: max(0, len(ids) - dropped)] + added
        packed = struct.pack(f"<{len(ids)}i", *ids)
        if separators is None:
            assert json.loads(bytes(text.write(packed))) == ids
        else:
            decoy = json.dumps({"prompt_token_ids": ids}, separators=separators)  # a model may write anything
            reply = {"content": decoy, "token_ids": ids, "prompt_token_ids": ids, "usage": 1}
            response = text.shorten(json.dumps(reply, separators=separators).encode())
            fields = msgspec.json.decode(response, type=dict[str, msgspec.Raw])
            assert text.read(fields.pop("prompt_token_ids")) == packed
            assert all(json.loads(bytes(raw)) == reply[name] for name, raw in fields.items())


@pytest.mark.parametrize("space", ["", " "])
def test_only_a_prompt_s_new_ids_reach_the_parser(space):
    text = IdsText()
    text.read(msgspec.Raw(json.dumps([7] * 1000, separators=("," + space, "")).encode()))
    response = json.dumps({"prompt_token_ids": [7] * 1000 + [8]}, separators=("," + space, ":" + space))
    assert len(text.shorten(response.encode())) < 100
