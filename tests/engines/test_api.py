"""What vLLM and SGLang answer over plain HTTP. The stand-ins must too, since other tests trust them."""

import pytest

from tests.engines.cued_model import CONTEXT, DEFAULT_LENGTH
from tests.engines.talking import TEMPLATE_TOKENS

vllm, sglang = pytest.mark.needs("vllm"), pytest.mark.needs("sglang")


def chat(engine, text, **fields):
    body = {"model": engine.model, "messages": [{"role": "user", "content": text}], "temperature": 0, **fields}
    return engine.request("/v1/chat/completions", body)


def sample(engine, route, length, max_tokens):
    """Return how many tokens a prompt of this length gets by the chat or the token-in route, or else the refusal."""
    if route == "chat":
        status, reply = chat(engine, "x" * (length - TEMPLATE_TOKENS), max_tokens=max_tokens)
    elif engine.speaks_sglang:
        sampling = {"temperature": 0, "max_new_tokens": max_tokens}
        status, reply = engine.request("/generate", {"input_ids": [49] * length, "sampling_params": sampling})
    else:
        body = {"model": engine.model, "prompt": [49] * length, "temperature": 0, "max_tokens": max_tokens}
        status, reply = engine.request("/v1/completions", body)
    assert status in (200, 400), reply
    return (reply.get("usage") or reply["meta_info"])["completion_tokens"] if status == 200 else str(reply)


def matches(outcome, expected):
    return outcome == expected if isinstance(expected, int) else expected in str(outcome)


@vllm
@pytest.mark.parametrize("route", ["chat", "ids"])
@pytest.mark.parametrize(
    ("length", "max_tokens", "expected"),
    [
        (CONTEXT - 9, CONTEXT, 9),
        (CONTEXT - 1, 16, 1),
        (CONTEXT, 16, "max_tokens must be at least 1, got 0"),
        (CONTEXT + 1, 16, "maximum context length"),
        (30, CONTEXT + 1, "cannot be greater than max_model_len"),
    ],
)
def test_vllm_clips_max_tokens_to_the_room_left(engine, route, length, max_tokens, expected):
    assert matches(sample(engine, route, length, max_tokens), expected)


@vllm
def test_vllm_has_a_default_length_on_each_route(engine):
    assert [sample(engine, route, 30, None) for route in ("chat", "ids")] == [DEFAULT_LENGTH, 16]


@vllm
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temperature": 2.5}, "temperature must be in [0, 2]"),
        ({"stop": list("abcde")}, "at most 4 items"),
        ({"stop": [""]}, "stop cannot contain an empty string"),
        ({"cache_salt": "a/b"}, "cache_salt"),
        ({"cache_salt": "a" * 129}, "cache_salt"),
        ({"logprobs": True, "top_logprobs": 21}, "greater than max allowed: 20"),
    ],
)
def test_vllm_refuses(engine, fields, message):
    status, reply = chat(engine, "[ok]", **fields)
    assert (status, message in str(reply)) == (400, True), reply


@vllm
def test_vllm_puts_the_prompt_s_ids_on_the_reply_and_the_sampled_ones_on_the_choice(engine):
    _, reply = chat(engine, "[ok]", logprobs=True, return_token_ids=True)
    [choice] = reply["choices"]
    assert len(reply["prompt_token_ids"]) == reply["usage"]["prompt_tokens"] == TEMPLATE_TOKENS + 1
    assert choice["token_ids"] == [*b"OK.", engine.tokenizer.eos_token_id]
    assert len(choice["logprobs"]["content"]) == 4


@sglang
@pytest.mark.parametrize("route", ["chat", "ids"])
@pytest.mark.parametrize(
    ("length", "max_tokens", "expected"),
    [
        (CONTEXT - 9, None, 7),
        (CONTEXT - 9, 9, 7),
        (CONTEXT - 9, 10, "maximum context length"),
        (CONTEXT - 7, None, 5),
        (CONTEXT - 6, None, "exceeds the maximum allowed length"),
        (CONTEXT, None, "longer than the model's context length"),
    ],
)
def test_sglang_keeps_some_of_the_context_back(engine, route, length, max_tokens, expected):
    assert matches(sample(engine, route, length, max_tokens), expected)


@sglang
def test_sglang_refuses_a_top_k_of_0(engine):
    status, reply = chat(engine, "[ok]", top_k=0, temperature=1)  # at temperature 0 it sets top_k itself
    assert (status, "top_k must be -1" in str(reply)) == (400, True), reply


@sglang
def test_sglang_puts_the_ids_on_the_choice_and_the_versions_on_the_reply(engine):
    _, reply = chat(engine, "[ok]", logprobs=True, return_token_ids=True)
    [choice] = reply["choices"]
    assert len(choice["prompt_token_ids"]) == reply["usage"]["prompt_tokens"] == TEMPLATE_TOKENS + 1
    assert choice["response_token_ids"] == [*b"OK.", engine.tokenizer.eos_token_id]
    assert reply["metadata"]["weight_versions"] == [{"version": "default", "start": 0, "end": 4}]


@sglang
def test_sglang_sends_versions_unasked_with_token_ids(engine):
    sampling = {"temperature": 0, "max_new_tokens": 2}
    _, reply = engine.request("/generate", {"input_ids": [49], "sampling_params": sampling, "return_logprob": True})
    assert [entry[1] for entry in reply["meta_info"]["output_token_logprobs"]] == reply["output_ids"]
    assert reply["meta_info"]["weight_versions"] == [{"version": "default", "start": 0, "end": 2}]
