"""Write a phrase backwards. The phrases are generated, so nothing is downloaded."""

import difflib
import random
from collections.abc import Iterator

from pydantic import NonNegativeInt, PositiveInt

from envserver import Rollout, Task, Taskset, TasksetConfig, metric, reward
from envserver.tasksets._shared.replies import outside_reasoning

_WORDS = (
    "apple bird cloud desk eagle field glass house iron jump king lemon moon night ocean paper "
    "queen river stone tree under voice water yellow zebra bread chair dance earth fire green horse"
)


class ReverseTask(Task):
    answer: str


class ReverseConfig(TasksetConfig):
    size: NonNegativeInt = 1000
    """How many phrases there are."""
    words: PositiveInt = 3
    """Words in each phrase."""
    seed: int = 0
    """Chooses the phrases."""


class ReverseText(Taskset[ReverseTask, ReverseConfig]):
    """Write a short phrase backwards, with partial credit. Needs no download."""

    def load_tasks(self) -> Iterator[ReverseTask]:
        generator, words = random.Random(self.config.seed), _WORDS.split()
        for _ in range(self.config.size):
            phrase = " ".join(generator.choices(words, k=self.config.words))
            prompt = f"Write this text backwards, letter by letter, and nothing else: {phrase}"
            yield ReverseTask(prompt=prompt, answer=phrase[::-1])

    @reward
    def similarity(self, task: ReverseTask, rollout: Rollout) -> float:
        return difflib.SequenceMatcher(
            None, outside_reasoning(rollout.reply).strip(), task.answer, autojunk=False
        ).ratio()

    @metric
    async def exact(self, task: ReverseTask, rollout: Rollout) -> bool:
        return outside_reasoning(rollout.reply).strip() == task.answer

    def gold_reply(self, task: ReverseTask) -> str:
        return task.answer
