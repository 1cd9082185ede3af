"""Packs the per-token lists that an engine sends into the named arrays of a branch."""

import math
import struct
from collections.abc import Iterable, Sequence
from itertools import chain

from envserver.protocol.output import Rows
from envserver.workers.errors import TokenError

_MISSING = -9999.0
"""What vLLM sends for minus infinity."""

Candidates = Iterable[tuple[float | None, int]]
"""Logprobs and ids, in any order."""


def top_arrays(positions: Sequence[Candidates], width: int, count: int) -> list[Rows]:
    """Return the `width` likeliest ids of each of `count` sampled tokens, and their logprobs, likeliest first."""
    if len(positions) != count:
        raise TokenError("the reply has no top logprobs for some of its tokens")
    best = [
        sorted((-value, token) for value, token in candidates if value is not None and value > _MISSING)[:width]
        for candidates in positions
    ]
    ids, logprobs = [[token for _, token in row] for row in best], [[-value for value, _ in row] for row in best]
    return [_rows("top_ids", ids, width, "i", -1), _rows("top_logprobs", logprobs, width, "f", -math.inf)]


def mask_array(kept: list[list[int]] | None, count: int) -> Rows:
    """Return the ids that the sampler could draw from, for each of `count` sampled tokens."""
    if not kept or len(kept) != count:
        raise TokenError(
            "the reply has no sampling mask: start vLLM with --return-sampling-mask and --enable-scale-out",
            retryable=False,
        )
    return _rows("sampling_mask", kept, max(map(len, kept)), "i", -1)


def _rows(name: str, rows: Sequence[Sequence[float]], width: int, code: str, filler: float) -> Rows:
    values = chain.from_iterable([*row, *[filler] * (width - len(row))] for row in rows)
    return Rows(name, 0, struct.pack(f"<{len(rows) * width}{code}", *values), f"<{code}4", [len(rows), width])
