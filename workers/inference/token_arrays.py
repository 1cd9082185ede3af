"""Packs the per-token lists that an engine sends into the named arrays of a branch."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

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
    ids, logprobs = np.full((count, width), -1, "<i4"), np.full((count, width), -np.inf, "<f4")
    for row, candidates in enumerate(positions):
        best = sorted((-value, token) for value, token in candidates if value is not None and value > _MISSING)[:width]
        ids[row, : len(best)] = [token for _, token in best]
        logprobs[row, : len(best)] = [-value for value, _ in best]
    return [_rows("top_ids", ids), _rows("top_logprobs", logprobs)]


def mask_array(kept: list[list[int]] | None, count: int) -> Rows:
    """Return the ids that the sampler could draw from, for each of `count` sampled tokens."""
    if not kept or len(kept) != count:
        raise TokenError(
            "the reply has no sampling mask: start vLLM with --return-sampling-mask and --enable-scale-out",
            retryable=False,
        )
    ids = np.full((count, max(map(len, kept))), -1, "<i4")
    for row, tokens in enumerate(kept):
        ids[row, : len(tokens)] = tokens
    return _rows("sampling_mask", ids)


def _rows(name: str, array: NDArray[np.generic]) -> Rows:
    return Rows(name, 0, array.tobytes(), array.dtype.str, list(array.shape))
