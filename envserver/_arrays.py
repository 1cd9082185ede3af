"""Branches as rectangular numpy arrays, padded or packed."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.protocol.output import RolloutOutput, padding_of


@dataclass(frozen=True)
class Arrays:
    """Holds training arrays of one shape: rows by tokens, padded on the right."""

    token_ids: NDArray[np.int64]
    loss_mask: NDArray[np.bool_]
    logprobs: NDArray[np.float32]
    policy_versions: NDArray[np.int32]
    position_ids: NDArray[np.int64]
    """From 0 in each branch, which is how packed attention finds where one ends."""
    rollout: NDArray[np.int64]
    """Each token's rollout, as an index into those given, or -1 on padding. `advantages[rollout]` spreads values."""
    branch: NDArray[np.int64]
    """Each token's branch, counted through all the rollouts given, or -1. With several agents, index by this."""
    reward: NDArray[np.float32]
    """The reward of each token's own agent, NaN if its rollout was not scored, and 0 on padding."""
    token_credit: NDArray[np.float32]
    """Each turn's credit, on its last sampled token."""
    named: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Each of the branches' `arrays`, such as `teacher_logprobs`. Some have further axes after the tokens."""


def to_arrays(rollouts: Iterable[RolloutOutput], *, pack_to: int | None = None, pad_id: int = 0) -> Arrays:
    """Turns rollouts into arrays with a row for each branch.

    With `pack_to`, rows have that length, and each holds as many whole branches as fit.
    """
    outputs = list(rollouts)
    branches = [(index, branch) for index, output in enumerate(outputs) for branch in output.branches]
    lengths = [len(branch) for _, branch in branches]
    width = max(lengths, default=0) if pack_to is None else pack_to
    if max(lengths, default=0) > width:
        raise ValueError(f"a branch of {max(lengths)} tokens does not fit rows of {width}; see limits.max-total-tokens")
    places = [(row, 0) for row in range(len(lengths))] if pack_to is None else _first_fit(lengths, width)
    shape = 1 + max((row for row, _ in places), default=-1), width
    arrays = Arrays(
        np.full(shape, pad_id, np.int64),
        np.zeros(shape, np.bool_),
        np.zeros(shape, np.float32),
        np.zeros(shape, np.int32),
        np.zeros(shape, np.int64),
        np.full(shape, -1, np.int64),
        np.full(shape, -1, np.int64),
        np.zeros(shape, np.float32),
        np.zeros(shape, np.float32),
    )
    for number, ((index, branch), (row, start)) in enumerate(zip(branches, places, strict=True)):
        cells = row, slice(start, start + len(branch))
        arrays.token_ids[cells] = branch.token_ids
        arrays.loss_mask[cells] = branch.loss_mask
        arrays.logprobs[cells] = branch.logprobs
        arrays.policy_versions[cells] = branch.policy_versions
        arrays.position_ids[cells] = np.arange(len(branch))
        arrays.rollout[cells] = index
        arrays.branch[cells] = number
        arrays.reward[cells] = outputs[index].rewards.get(branch.agent, np.nan)
    arrays.named.update(_named([branch.arrays for _, branch in branches], places, shape))
    first_branch = 0
    for output in outputs:
        for turn in output.trajectory:
            if turn.credit and turn.branch is not None:
                row, start = places[first_branch + turn.branch]
                arrays.token_credit[row, start + turn.end - 1] = turn.credit
        first_branch += len(output.branches)
    return arrays


def _named(
    by_branch: list[dict[str, NDArray[Any]]], places: list[tuple[int, int]], shape: tuple[int, int]
) -> dict[str, NDArray[Any]]:
    """Lays each named array out as the tokens are, as wide as the widest branch needs."""
    named = {}
    for name in dict.fromkeys(name for arrays in by_branch for name in arrays):
        parts = [(arrays[name], place) for arrays, place in zip(by_branch, places, strict=True) if name in arrays]
        dtype, inner = parts[0][0].dtype, max(part.shape[1:] for part, _ in parts)
        whole = named[name] = np.full((*shape, *inner), padding_of(dtype.str), dtype)
        for part, (row, start) in parts:
            whole[row, start:][tuple(map(slice, part.shape))] = part
    return named


def _first_fit(lengths: list[int], width: int) -> list[tuple[int, int]]:
    """Packs the lengths into rows, longest first, and returns the row and offset of each."""
    used = np.zeros(len(lengths), np.int64)
    places = [(0, 0)] * len(lengths)
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        row = int(np.argmax(used + lengths[index] <= width))
        places[index] = row, int(used[row])
        used[row] += lengths[index]
    return places
