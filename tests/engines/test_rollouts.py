"""What a trainer is promised of a rollout, whichever engine and client made it."""

import json

import pytest

from tests.engines.cued_model import CONTEXT, DEFAULT_LENGTH, reply_ids
from tests.engines.talking import TEMPLATE_TOKENS, TOOLS, largest_gap, sampled, talk

pytestmark = pytest.mark.needs()


@pytest.mark.parametrize(
    ("cue", "text"), [("[ok]", "OK."), ("[split]", "hey"), ("[emoji]", "🦜"), ("[special]", "O.")], ids=ascii
)
async def test_a_branch_is_the_prompt_and_every_sampled_token(engine, client, cue, text):
    output = await talk(engine, client, cue, temperature=0)
    prompt = engine.tokenizer.encode(f"<|im_start|>user\n{cue}<|im_end|>\n<|im_start|>assistant\n")
    reply = [*reply_ids(engine.tokenizer, cue), engine.tokenizer.eos_token_id]
    [branch] = output.branches
    assert branch.token_ids.tolist() == prompt + reply
    assert branch.loss_mask.tolist() == [0] * len(prompt) + [1] * len(reply)
    assert (output.completion[0]["content"], output.trajectory[0].finish_reason) == (text, "stop")


@pytest.mark.needs("weights")
async def test_logprobs_are_those_of_a_forward_pass_in_every_turn(engine, client):
    output = await talk(engine, client, "Count.", turns=3, max_tokens=12)
    [branch] = output.branches
    assert sum(branch.loss_mask) == 36
    assert largest_gap(engine.folder, branch) < 1e-3


async def test_only_the_chat_client_drifts_on_an_unusual_split(engine, client):
    output = await talk(engine, client, "[split]", turns=3, temperature=0)
    assert len(output.branches) == (3 if client == "chat" else 1)


@pytest.mark.parametrize("max_tokens", [None, CONTEXT - 10, 10 * CONTEXT])
async def test_the_model_s_own_default_length_never_applies(engine, client, max_tokens):
    room = 4 * DEFAULT_LENGTH
    output = await talk(engine, client, "x" * (CONTEXT - TEMPLATE_TOKENS - room), max_tokens=max_tokens)
    assert CONTEXT - 2 <= len(output.branches[0]) <= CONTEXT  # SGLang stops a little short
    assert (output.is_truncated, output.stop_condition) == (True, "context_length")


@pytest.mark.needs("weights")
async def test_the_model_s_own_sampling_defaults_never_apply(engine, client):
    [greedy], [free] = [sampled(await talk(engine, client, "Count.", temperature=t, max_tokens=40)) for t in (0, 1)]
    assert free != greedy


@pytest.mark.parametrize("spare", [8, 2, 1, 0, -1, -CONTEXT])
@pytest.mark.parametrize("max_tokens", [None, 16])
async def test_a_prompt_near_or_past_the_end_of_the_context_is_scored(engine, client, spare, max_tokens):
    output = await talk(engine, client, "x" * (CONTEXT - TEMPLATE_TOKENS - spare), max_tokens=max_tokens)
    assert (output.is_truncated, output.stop_condition) == (True, "context_length")


async def test_max_tokens_cuts_a_reply(engine, client):
    output = await talk(engine, client, "Count.", max_tokens=7)
    assert (len(sampled(output)[0]), output.trajectory[0].finish_reason) == (7, "length")


async def test_a_stop_string_stays_in_the_ids_and_not_in_the_text(engine, client):
    output = await talk(engine, client, "[ok]", temperature=0, stop=["K"])
    assert (sampled(output), output.completion[0]["content"]) == ([list(b"OK")], "O")
    assert output.trajectory[0].finish_reason == "stop"


@pytest.mark.needs("weights")
async def test_ignore_eos_goes_on_past_the_end_token(engine, client):
    output = await talk(engine, client, "[ok]", temperature=0, max_tokens=7, extra_body={"ignore_eos": True})
    assert sampled(output) == [[*b"OK.", engine.tokenizer.eos_token_id, *b"OK."]]
    assert output.completion[0]["content"] == "OK.OK."


@pytest.mark.needs("seeds")
async def test_a_seed_fixes_a_reply(engine, client):
    first, again, other = [sampled(await talk(engine, client, "Go.", seed=seed, max_tokens=30)) for seed in (7, 7, 8)]
    assert first == again != other


async def _calls_a_tool(engine, client):
    output = await talk(engine, client, "[call]", turns=3, tools=TOOLS, temperature=0)
    [call] = output.completion[0]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("add", {"a": 1, "b": 2})
    assert (output.completion[0]["content"], output.trajectory[0].finish_reason) == ("", "tool_calls")
    assert sampled(output) == [[*reply_ids(engine.tokenizer, "[call]"), engine.tokenizer.eos_token_id]] * 3
    assert len(output.branches) == 1


@pytest.mark.needs("chat", "parser")
async def test_the_engine_parses_a_tool_call(engine):
    await _calls_a_tool(engine, "chat")


@pytest.mark.needs("tokens")
async def test_the_tokens_client_parses_a_tool_call(engine):
    await _calls_a_tool(engine, "tokens")


async def test_a_malformed_tool_call_is_scored(engine, client):
    output = await talk(engine, client, "[bad call]", turns=2, tools=TOOLS, temperature=0)
    assert sampled(output) == [[*reply_ids(engine.tokenizer, "[bad call]"), engine.tokenizer.eos_token_id]] * 2


@pytest.mark.needs("grammar")
async def test_a_response_format_is_enforced(engine, client):
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [404]}}}
    output = await talk(engine, client, "Count.", options={"response_format": wanted}, temperature=0, max_tokens=20)
    assert (output.completion[0]["content"].strip(), output.trajectory[0].constrained) == ("404", True)


@pytest.mark.needs("no-ids")
async def test_an_engine_without_ids_serves_evaluation(engine):
    output = await talk(engine, "chat", "[ok]", turns=2, temperature=0)
    assert ([message["content"] for message in output.completion], output.branches) == (["OK.", "More.", "OK."], [])
    output = await talk(engine, "chat", "[call]", tools=TOOLS, temperature=0)
    assert output.completion[0]["tool_calls"][0]["function"]["name"] == "add"


@pytest.mark.needs("no-ids")
@pytest.mark.parametrize("spare", [8, 0, -CONTEXT])
async def test_an_engine_without_ids_has_its_overflow_scored(engine, spare):
    output = await talk(engine, "chat", "x" * (CONTEXT - TEMPLATE_TOKENS - spare))
    assert (output.is_truncated, output.stop_condition) == (True, "context_length")
