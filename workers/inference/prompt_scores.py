"""Has an engine compute the logprobs of given token ids, which it reads as a prompt."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec import Struct

from envserver.protocol.catalog import Endpoint
from envserver.workers.errors import InferenceError
from envserver.workers.inference.chat import sglang_adapter
from envserver.workers.inference.tokens import decoded, only

Post = Callable[[str, dict[str, Any]], Awaitable[bytes]]

_SGLANG_SPARE_TOKENS = 32
"""SGLang keeps 6 tokens of the context back, and more for speculative decoding."""


class _Scored(Struct, gc=False):
    logprob: float


class _Choice(Struct):
    prompt_logprobs: list[dict[int, _Scored] | None]


class _Completion(Struct):
    choices: list[_Choice]


class _MetaInfo(Struct):
    input_token_logprobs: list[tuple[float | None, int, Any]]


class _Generated(Struct):
    meta_info: _MetaInfo


_completion, _generated = msgspec.json.Decoder(_Completion), msgspec.json.Decoder(_Generated)


async def score_prompt(post: Post, endpoint: Endpoint, ids: list[int]) -> list[float]:
    """Return each id's raw logprob, or 0 for the first. The list stops short where the context has no more room."""
    is_sglang, context = endpoint.engine == "sglang", endpoint.max_model_len
    ids = ids[: context - (_SGLANG_SPARE_TOKENS if is_sglang else 1)] if context else ids
    scores = await (_on_sglang if is_sglang else _on_vllm)(post, endpoint, ids)
    if len(scores) != len(ids) or None in scores[1:]:
        raise InferenceError("it gave no logprob for some of the tokens")
    return [score or 0.0 for score in scores]


async def _on_vllm(post: Post, endpoint: Endpoint, ids: list[int]) -> list[float | None]:
    body = {"model": endpoint.model, "prompt": ids, "max_tokens": 1, "temperature": 1, "prompt_logprobs": 0}
    response = await post("/v1/completions", body)
    positions = only(decoded(_completion, response, "a scored prompt").choices).prompt_logprobs
    return [
        entries[token].logprob if entries and token in entries else None
        for token, entries in zip(ids, positions, strict=False)
    ]


async def _on_sglang(post: Post, endpoint: Endpoint, ids: list[int]) -> list[float | None]:
    body = {
        "input_ids": ids,
        "sampling_params": {"max_new_tokens": 0, "temperature": 1},
        "return_logprob": True,
        "logprob_start_len": 0,
    }
    response = await post("/generate", body | sglang_adapter(endpoint.model, endpoint))
    return [entry[0] for entry in decoded(_generated, response, "a scored prompt").meta_info.input_token_logprobs]
