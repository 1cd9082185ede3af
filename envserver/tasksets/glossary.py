"""Answer from a glossary that only a tool can read. Each task has its own, so there is nothing to memorise."""

import random
from collections.abc import Iterator

from pydantic import Field, NonNegativeInt

from envserver import Player, Rollout, State, Task, Taskset, TasksetConfig, Toolset, metric, reward
from envserver.tasksets._shared.replies import outside_reasoning


class GlossaryTask(Task):
    entries: dict[str, str]
    answer: str


class GlossaryConfig(TasksetConfig):
    size: NonNegativeInt = 1000
    """How many tasks there are."""
    hops: int = Field(2, ge=1, le=100)
    """Look-ups that a task takes: each entry but the last refers to another."""
    seed: int = 0
    """Chooses the words."""


class GlossaryState(State):
    looked_up: list[str] = Field(default_factory=list)


class Glossary(Toolset):
    async def setup_task(self, task: GlossaryTask, rollout: Rollout) -> None:
        self.entries = task.entries

    async def look_up(self, rollout: Rollout[GlossaryState], term: str) -> str:
        """Read one entry of the glossary.

        Args:
            term: The word to look up.
        """
        rollout.state.looked_up.append(term)
        return self.entries.get(term.strip().lower(), f"The glossary has no entry for {term!r}.")


class GlossaryTaskset(Taskset[GlossaryTask, GlossaryConfig]):
    """Follow a glossary's cross-references with a tool. Needs no download."""

    state = GlossaryState
    toolsets = (Glossary,)

    def load_tasks(self) -> Iterator[GlossaryTask]:
        generator = random.Random(self.config.seed)
        for _ in range(self.config.size):
            terms = [_word(generator) for _ in range(self.config.hops)]
            code = str(generator.randrange(10**5, 10**6))
            texts = [*(f"See {term}." for term in terms[1:]), f"Its code is {code}."]
            prompt = f"Use the glossary to find the code of {terms[0]}. Then reply with the code and nothing else."
            yield GlossaryTask(prompt=prompt, entries=dict(zip(terms, texts, strict=True)), answer=code)

    @reward
    async def correct(self, task: GlossaryTask, rollout: Rollout) -> bool:
        return outside_reasoning(rollout.reply).strip().removesuffix(".") == task.answer

    @metric
    async def look_ups(self, task: GlossaryTask, rollout: Rollout[GlossaryState]) -> int:
        return len(rollout.state.looked_up)

    async def solve(self, task: GlossaryTask, player: Player) -> None:
        entry = f"See {next(iter(task.entries))}."
        while entry.startswith("See "):
            entry = await player.call("look_up", {"term": entry.removeprefix("See ").removesuffix(".")})
        await player.say(entry.removeprefix("Its code is "))


def _word(generator: random.Random) -> str:
    return "".join(generator.choice("bdfgklmnprstvz") + generator.choice("aeiou") for _ in range(5))
