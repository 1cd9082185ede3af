"""A few model calls that tell whether an endpoint is fit to train on."""

from array import array
from typing import Literal, NamedTuple

from envserver.protocol.output import Message
from envserver.protocol.request import Sampling
from envserver.workers.errors import InferenceError
from envserver.workers.inference.calls import ContextOverflow, Earlier, Generation, ModelRequest, Tokens
from envserver.workers.inference.client import Inference
from envserver.workers.timing.time_limit import TimeLimit

_TEMPERATURES = (0.5, 2.0)
"""vLLM refuses one above 2."""
_ONE_CANDIDATE = 1e-6
"""As top-p. Given top-k 1 instead, SGLang samples greedily, and leaves the temperature out of its logprobs."""
_NOISE = 0.3
"""Batching moves a logprob by far less than this, and going between `_TEMPERATURES` by far more."""


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "FAIL"]
    subject: str
    detail: str


async def examine(inference: Inference) -> tuple[list[Finding], bool]:
    """The findings, and whether the logprobs are raw."""
    endpoint, is_raw = inference.endpoint, False
    adapter = f", an adapter of {endpoint.base_model}" if endpoint.base_model != endpoint.model else ""
    findings = [Finding("ok", "model", endpoint.model + adapter), _context(endpoint.max_model_len)]
    if not endpoint.token_ids:
        return [*findings, Finding("FAIL", "token ids", "none come back, so rollouts would have no branches")], is_raw
    try:
        # Some servers lose the tokens that end inside a character.
        await _ask(inference, [_user("Repeat this: 🦜🪼🦜🪼🦜🪼")], Sampling(temperature=0, max_tokens=16))
        findings.append(Finding("ok", "token ids", "prompt ids, sampled ids and logprobs agree in number"))
        is_raw = await _logprobs_are_raw(inference)
        findings.append(Finding("ok", "logprobs", _RAW if is_raw else _PROCESSED))
        findings.append(await _prefix(inference))
    except (InferenceError, ContextOverflow) as error:
        findings.append(Finding("FAIL", "model call", f"{type(error).__name__}: {error}"))
    return findings, is_raw


_RAW = "raw: from before temperature, so they are the sampler's only at temperature 1 with no top-p, top-k or penalty"
_PROCESSED = "processed: from after temperature, so the trainer has to apply the same temperature"


def _context(length: int | None) -> Finding:
    if length is None:
        return Finding("warn", "context", "not listed; an overflow still ends a rollout as truncated")
    return Finding("ok", "context", f"{length:,} tokens")


async def _logprobs_are_raw(inference: Inference) -> bool:
    """With one candidate, the tokens are the same at any temperature. Raw logprobs are too, and are not all 0."""
    question = [_user("Invent an unusual name for a boat.")]
    cool, hot = [
        _tokens(await _ask(inference, question, Sampling(temperature, top_p=_ONE_CANDIDATE, max_tokens=12)))
        for temperature in _TEMPERATURES
    ]
    alike = _shared_length(cool.sampled_ids, hot.sampled_ids)
    if not alike:
        raise InferenceError("a top_p near 0 gave two different first tokens, so the sampling values are not obeyed")
    pairs = list(zip(array("f", cool.logprobs), array("f", hot.logprobs), strict=False))[:alike]
    return any(first < -1e-6 for first, _ in pairs) and all(abs(first - second) < _NOISE for first, second in pairs)


async def _prefix(inference: Inference) -> Finding:
    question = _user("What is the capital of France? Answer in one word.")
    max_tokens = min(1024, (inference.endpoint.max_model_len or 4096) // 4)  # the second turn needs room too
    first = await _ask(inference, [question], Sampling(temperature=0, max_tokens=max_tokens))
    tokens = _tokens(first)
    earlier = Earlier(tokens.prompt_ids + tokens.sampled_ids, first.usage.prompt_tokens, 1)
    second = await _ask(inference, [question, first.message, _user("And of Peru?")], Sampling(max_tokens=1), earlier)
    kept, length = _shared_length(earlier.ids, _tokens(second).prompt_ids), len(earlier.ids) // 4
    if kept == length:
        return Finding("ok", "prefix", "a second turn starts with the ids of the first")
    advice = "--inference.renderer.thinking-retention all" if inference.renders else "--inference.client tokens"
    detail = f"a second turn keeps {kept} of the first's {length} ids, so such turns fork; see {advice}"
    return Finding("warn", "prefix", detail)


async def _ask(
    inference: Inference, messages: list[Message], sampling: Sampling, earlier: Earlier | None = None
) -> Generation:
    call = ModelRequest(inference.endpoint.model, messages, sampling, session_id="check")
    if inference.renders:
        call = await inference.prepare(call, earlier)
    return await inference.generate(call, TimeLimit(None))


def _tokens(generation: Generation) -> Tokens:
    assert generation.tokens
    return generation.tokens


def _shared_length(first: bytes, second: bytes) -> int:
    pairs = list(zip(array("i", first), array("i", second), strict=False))
    return next((position for position, (one, other) in enumerate(pairs) if one != other), len(pairs))


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
