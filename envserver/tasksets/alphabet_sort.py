"""Keep a list of names in order while a user adds to it. The user opens, since the tasks have no prompt."""

import random
import re
from collections.abc import Iterator
from itertools import accumulate, pairwise

from pydantic import Field, NonNegativeInt

from envserver import Player, Rollout, State, Task, Taskset, TasksetConfig, User, reward
from envserver.tasksets._shared.replies import outside_reasoning

_NAMES = (
    "Ada Akira Amara Ben Bianca Boris Carla Chen Cyrus Dara Diego Edith Elias Farah Felix Gita Goran Hana Hugo Ines "
    "Ivan Jamal June Kai Kofi Lars Leila Marta Milo Nadia Noor Olga Omar Pablo Priya Quinn Rafael Rosa Sami Sven "
    "Tariq Tess Uma Victor Wanda Xavier Yara Yusuf Zane Zoe"
)
_RULES = (
    "After each message, reply with all the names so far in alphabetical order, separated by commas, and nothing else."
)


class SortTask(Task):
    batches: list[list[str]]


class SortConfig(TasksetConfig):
    size: NonNegativeInt = 1000
    """How many tasks there are."""
    turns: int = Field(3, ge=1, le=10)
    """Messages that the user sends."""
    names: int = Field(3, ge=2, le=5)
    """New names in each message."""
    seed: int = 0
    """Chooses the names."""


class SortState(State):
    replies: list[str] = Field(default_factory=list)


class Namer(User):
    async def setup_task(self, task: SortTask, rollout: Rollout) -> None:
        self.batches = iter(task.batches)

    async def respond(self, rollout: Rollout[SortState]) -> str | None:
        if rollout.turns:
            rollout.state.replies.append(rollout.reply)
        batch = next(self.batches, None)
        return f"Add these names: {', '.join(batch)}" if batch else None


class AlphabetSort(Taskset[SortTask, SortConfig]):
    """Keep a growing list of names sorted, over several turns with a user. Needs no download."""

    state = SortState
    user = Namer

    def load_tasks(self) -> Iterator[SortTask]:
        generator, each = random.Random(self.config.seed), self.config.names
        for _ in range(self.config.size):
            names = generator.sample(_NAMES.split(), self.config.turns * each)
            batches = [names[start : start + each] for start in range(0, len(names), each)]
            yield SortTask(system_prompt=_RULES, batches=batches, answer=sorted(names))

    @reward
    async def in_order(self, task: SortTask, rollout: Rollout[SortState]) -> float:
        """Score each answer's order, and average over the user's messages. An unanswered one counts as 0."""
        total, names = 0.0, []
        for batch, reply in zip(task.batches, rollout.state.replies, strict=False):
            names += batch
            total += _overlap(re.findall(r"\w+", outside_reasoning(reply)), sorted(names))
        return total / len(task.batches)

    async def solve(self, task: SortTask, player: Player) -> None:
        for names in accumulate(task.batches):
            await player.say(", ".join(sorted(names)))


def _overlap(given: list[str], wanted: list[str]) -> float:
    """Return the share of neighbouring pairs that are right. Extra words lower it, so hedging does not pay."""
    return len(set(pairwise(given)) & set(pairwise(wanted))) / (max(len(given), len(wanted)) - 1)
