"""Which version of the policy sampled which tokens."""

import hashlib
import math
import re

from msgspec import Struct
from msgspec.structs import replace

from envserver.protocol.catalog import Endpoint
from envserver.protocol.policy import PolicyState
from envserver.protocol.request import Sampling
from envserver.workers.errors import TokenError

Span = tuple[int, int, int]
"""A version, and a half-open range of a turn's sampled tokens."""

_VLLM_SALT = re.compile(r"[^/@\\\0]{1,128}")


class EngineSpan(Struct, gc=False):
    version: str | int | None
    start: int
    end: int


class Labels:
    """How one engine names its weights: "default" until a trainer gives it a number."""

    def __init__(self) -> None:
        self._least_number = math.inf

    def spans(self, reported: list[EngineSpan] | None, count: int, at_start: int) -> list[Span]:
        """The engine's own, where they cover the tokens and are numbers. Otherwise the version when the call began."""
        if not reported:
            return [(at_start, 0, count)]
        edges = [edge for span in reported for edge in (span.start, span.end)]
        if [0, *edges[1::2]] != [*edges[::2], count] or edges != sorted(edges):
            return [(at_start, 0, count)]
        filled = [span for span in reported if span.end > span.start]
        return [(self._number(str(span.version), at_start), span.start, span.end) for span in filled]

    def _number(self, label: str, at_start: int) -> int:
        if label.isdecimal() and len(label) < 10:
            self._least_number = min(self._least_number, int(label))
            return int(label)
        if at_start >= max(1, self._least_number):
            raise TokenError(
                f"the engine's weights are {label!r} again at policy version {at_start}: has it restarted?"
            )
        return at_start


class AdapterLabels(Labels):
    """For an adapter with versions of its own. The engine's labels name only the base model's weights."""

    def spans(self, reported: list[EngineSpan] | None, count: int, at_start: int) -> list[Span]:
        return [(at_start, 0, count)]


def for_version(sampling: Sampling, policy: PolicyState, endpoint: Endpoint) -> Sampling:
    """Asks for the engine's spans, and keeps the call off what other weights left in the prefix cache."""
    extra = sampling.extra_body
    salt = policy.salt if extra.get("cache_salt") is None else f"{extra['cache_salt']}-{policy.salt}"
    if not _VLLM_SALT.fullmatch(salt):
        salt = hashlib.sha256(salt.encode(errors="backslashreplace")).hexdigest()
    asks = {"return_weight_versions": True} if endpoint.engine == "vllm" else {}  # SGLang needs no asking
    return replace(sampling, extra_body=extra | asks | {"cache_salt": salt})
