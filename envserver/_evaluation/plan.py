"""Works out which rollouts an evaluation still has to ask for."""

import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from envserver._evaluation.summary import ResultRow
from envserver.protocol.output import RolloutOutput


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What an evaluation asks for: `n` rollouts of each example."""

    taskset: str
    examples: Sequence[int]
    n: int
    model: str | None
    sends_model: bool
    """Whether requests name the model. A server that was started for the evaluation already has it."""
    sampling: dict[str, Any]
    state_columns: Sequence[str]
    priority: int

    @property
    def total(self) -> int:
        return len(self.examples) * self.n


@dataclass(frozen=True)
class Missing:
    """Rollouts that have yet to run: `first` to `first + n - 1` of each of these examples."""

    examples: Sequence[int]
    n: int
    first: int = 0
    groups: Mapping[int, str] = field(default_factory=dict)
    """By example, the group that an earlier run began."""

    def sampling(self, values: dict[str, Any]) -> dict[str, Any]:
        return values if values["seed"] is None else values | {"seed": values["seed"] + self.first}

    def adopt(self, output: RolloutOutput) -> RolloutOutput:
        """Gives a rollout the ids that the earlier run would have given it."""
        if group := self.groups.get(output.example_id):
            return msgspec.structs.replace(output, group_id=group, rollout_id=f"{group}-{self.first}")
        return output


def choose_examples(size: int, count: int, seed: int | None, left_out: Collection[int] = ()) -> Sequence[int]:
    """Returns `count` example ids, shuffled if there is a seed. A larger count gives the same ids and more.

    The ids of bad rows are then taken out, and not replaced.
    """
    examples: Sequence[int] = range(size)
    if seed is not None:
        random.Random(seed).shuffle(examples := list(examples))
    chosen, bad = examples if count == -1 else examples[:count], set(left_out)
    return [example for example in chosen if example not in bad] if bad else chosen


def remaining(examples: Sequence[int], n: int, done: Iterable[ResultRow]) -> list[Missing]:
    groups: dict[int, str] = {}
    indices: defaultdict[int, set[str]] = defaultdict(set)
    for row in done:
        groups[row.example_id] = row.group_id
        indices[row.example_id].add(row.rollout_id.rpartition("-")[2])
    gaps = (Missing([e for e in groups if str(index) not in indices[e]], 1, index, groups) for index in range(n))
    untouched = Missing([example for example in examples if example not in groups], n)
    return [missing for missing in (*gaps, untouched) if missing.examples]
