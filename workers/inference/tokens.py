"""The checks that an engine's ids and logprobs pass before anybody trains on them."""

import re
import struct
from typing import TypeVar

import msgspec

from envserver.protocol.output import Usage
from envserver.workers.errors import InferenceError, TokenError
from envserver.workers.inference.calls import Aborted, Tokens
from envserver.workers.inference.ids import pack_ids

T = TypeVar("T")

_MISSING = -9999.0
"""What vLLM sends for minus infinity, NaN or a missing entry."""
_ROUNDING = 1e-3
_USUAL_TOP_BYTES = bytes([*range(0x3A), *range(0x80, 0xC6)])
"""A float32's sign and most of its exponent, for every number between -8192 and 0.0004."""

_FINISH_REASONS = {
    "stop": "stop",
    "tool_calls": "tool_calls",
    "length": "length",
    "repetition": "length",
    "content_filter": "length",
}


def finished(reason: str | None) -> str:
    """Our word for an engine's finish reason. An abort is no finished turn."""
    if reason not in _FINISH_REASONS:
        fault = Aborted if reason == "abort" else InferenceError
        raise fault(f"the generation did not finish: its finish reason is {reason!r}")
    return _FINISH_REASONS[reason]


def decoded(decoder: msgspec.json.Decoder[T], response: bytes, what: str) -> T:
    try:
        return decoder.decode(response)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        # An engine writes a NaN as null, or as a word that JSON lacks.
        if "logprob" in str(error) or re.search(rb"[:,\[] ?(NaN|-?Infinity)", response):
            raise TokenError(f"a logprob is not a number: {error}") from None
        raise InferenceError(f"the reply is not {what}: {error}") from None


def only(choices: list[T]) -> T:
    if len(choices) != 1:
        raise InferenceError(f"the reply has {len(choices)} choices, not one")
    return choices[0]


def checked(prompt_ids: bytes, sampled_ids: list[int], logprobs: list[float], usage: Usage | None) -> Tokens:
    if not prompt_ids or not sampled_ids:
        raise TokenError("the reply has no prompt ids or no sampled ids")
    if len(sampled_ids) != len(logprobs):
        raise TokenError(f"the reply has {len(sampled_ids)} token ids and {len(logprobs)} logprobs")
    if usage and (usage.prompt_tokens * 4 != len(prompt_ids) or usage.completion_tokens != len(sampled_ids)):
        raise TokenError(
            f"the reply has {len(prompt_ids) // 4} prompt and {len(sampled_ids)} sampled ids, "
            f"but its usage says {usage.prompt_tokens} and {usage.completion_tokens}"
        )
    return Tokens(prompt_ids, pack_ids(sampled_ids), _pack_logprobs(logprobs))


def _pack_logprobs(logprobs: list[float]) -> bytes:
    """Check them and pack them. NaN is not JSON, so it never gets this far."""
    try:
        packed = struct.pack(f"<{len(logprobs)}f", *logprobs)
        if not packed[3::4].translate(None, _USUAL_TOP_BYTES):  # many times quicker than min and max
            return packed
    except OverflowError:  # which one of these checks refuses
        pass
    if min(logprobs) <= _MISSING:
        raise TokenError("a logprob is -9999, which stands for a missing one")
    if max(logprobs) > _ROUNDING:
        raise TokenError("a logprob is above 0: is the engine returning logits?", retryable=False)
    return packed
