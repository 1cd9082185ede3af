"""A few model calls that tell whether an endpoint is fit to train on."""

from array import array
from typing import Literal, NamedTuple

from envserver.protocol.catalog import Endpoint
from envserver.protocol.output import Message
from envserver.protocol.request import Sampling
from envserver.workers.errors import InferenceError
from envserver.workers.inference.calls import ContextOverflow, Earlier, Generation, ModelRequest, Tokens
from envserver.workers.inference.cautions import LOGPROBS_MODES, path_taken, training_cautions
from envserver.workers.inference.client import Inference
from envserver.workers.timing.time_limit import TimeLimit


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "FAIL"]
    subject: str
    detail: str


async def examine(inference: Inference) -> list[Finding]:
    """Report what start-up learnt of the endpoint, and what a few more calls show."""
    endpoint = inference.endpoint
    adapter = f", an adapter of {endpoint.base_model}" if endpoint.base_model != endpoint.model else ""
    findings = [Finding("ok", "model", endpoint.model + adapter), _context(endpoint.max_model_len)]
    if not endpoint.token_ids:
        return [*findings, Finding("FAIL", "token ids", "none come back, so rollouts would have no branches")]
    try:
        # Some servers lose the tokens that end inside a character.
        await _ask(inference, [_user("Repeat this: 🦜🪼🦜🪼🦜🪼")], Sampling(temperature=0, max_tokens=16))
        findings.append(Finding("ok", "token ids", "prompt ids, sampled ids and logprobs agree in number"))
        findings.append(await _prefix(inference))
    except (InferenceError, ContextOverflow) as error:
        findings.append(Finding("FAIL", "model call", f"{type(error).__name__}: {error}"))
    return findings + _from_start_up(endpoint)


def _context(length: int | None) -> Finding:
    if length is None:
        return Finding("warn", "context", "not listed")
    return Finding("ok", "context", f"{length:,} tokens")


def _from_start_up(endpoint: Endpoint) -> list[Finding]:
    if mode := endpoint.logprobs_mode:  # raw ones are explained among the cautions
        findings = [Finding("ok", "logprobs", mode if mode == "raw" else f"{mode}: {LOGPROBS_MODES[mode]}")]
    else:
        findings = [Finding("FAIL", "logprobs", "it did not obey a top-p near 0, so what they mean is unknown")]
    if endpoint.obeys_seeds:
        findings.append(Finding("ok", "seeds", "the same seed gives the same tokens"))
    if endpoint.weight_versions:
        findings.append(Finding("ok", "versions", "it says which weights sampled each token"))
    if path := path_taken(endpoint):
        findings.append(Finding("warn" if endpoint.why_chat else "ok", "client", path))
    findings += [Finding("warn", "prompts", warning) for warning in endpoint.warnings]
    return findings + [Finding("warn", "training", caution) for caution in training_cautions(endpoint)]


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
    is_rendered_here = inference.endpoint.token_in != "never"
    advice = "--inference.renderer.thinking-retention all" if is_rendered_here else "--inference.client tokens"
    detail = f"a second turn keeps {kept} of the first's {length} ids, so such turns fork; see {advice}"
    return Finding("warn", "prefix", detail)


async def _ask(
    inference: Inference, messages: list[Message], sampling: Sampling, earlier: Earlier | None = None
) -> Generation:
    """Make a call by the path that a multi-turn rollout would take."""
    model = inference.model_for(sampling, several_turns=True)
    call = ModelRequest(inference.endpoint.model, messages, sampling, session_id="check")
    if model.renders:
        call = await model.prepare(call, earlier)
    return await model.generate(call, TimeLimit(None))


def _tokens(generation: Generation) -> Tokens:
    assert generation.tokens
    return generation.tokens


def _shared_length(first: bytes, second: bytes) -> int:
    pairs = list(zip(array("i", first), array("i", second), strict=False))
    return next((position for position, (one, other) in enumerate(pairs) if one != other), len(pairs))


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
