"""From logits to a token, with vLLM's options in vLLM's order."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from envserver._embedded.weights import Floats

_GREEDY_BELOW = 1e-5
_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class SamplingParams(Struct, kw_only=True):
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: int = -1
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(None if self.seed == -1 else self.seed % 2**64)


@dataclass(frozen=True)
class Scored:
    """A token's place in the distribution at its position."""

    token: int
    logprob: float
    rank: int
    top: dict[int, float]  # the likeliest tokens, best first


def process(logits: Floats, sampling: SamplingParams, prompt: list[int], output: list[int]) -> Floats:
    """Returns the logits to sample from, with minus infinity where a token is ruled out."""
    logits = logits.copy()
    for token, bias in sampling.logit_bias.items():
        logits[token] += bias
    if (penalty := sampling.repetition_penalty) != 1:
        seen = np.unique(prompt + output)
        logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
    if output and (sampling.presence_penalty or sampling.frequency_penalty):
        seen, counts = np.unique(output, return_counts=True)
        logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sampling.temperature < _GREEDY_BELOW:
        return logits
    logits /= sampling.temperature
    if sampling.min_p:
        logits[logits < logits.max() + float(np.log(sampling.min_p))] = -np.inf
    if 0 < sampling.top_k < len(logits):
        logits[logits < np.partition(logits, -sampling.top_k)[-sampling.top_k]] = -np.inf
    if sampling.top_p < 1:
        descending = np.sort(logits)[::-1]
        mass = np.exp(descending - descending[0]).cumsum(dtype=np.float64)
        logits[logits < descending[np.searchsorted(mass, sampling.top_p * mass[-1])]] = -np.inf
    return logits


def draw(logits: Floats, sampling: SamplingParams, generator: np.random.Generator) -> int:
    if sampling.temperature < _GREEDY_BELOW:
        return int(logits.argmax())
    # A race of exponentials: unlike a search of the cumulative sum, a seeded one is hardly ever turned by rounding.
    return int((np.exp(logits - logits.max()) / generator.standard_exponential(len(logits))).argmax())


def score(logits: Floats, token: int, top: int) -> Scored:
    shifted = logits - logits.max()
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), -9999.0)  # vLLM's stand-in for minus infinity
    best = sorted(np.argpartition(logprobs, -top)[-top:].tolist(), key=lambda i: -logprobs[i]) if top else []
    rank = int(np.count_nonzero(logits > logits[token])) + 1
    return Scored(token, float(logprobs[token]), rank, {i: float(logprobs[i]) for i in best})
