"""Reasoning Gym's generated puzzles."""

import random
import re
from collections.abc import Iterator
from typing import Any, Self

from pydantic import Field, NonNegativeInt, model_validator

from envserver import Rollout, Task, Taskset, reward
from envserver.tasksets._answers.reader import only_answer
from envserver.tasksets._shared.replies import ReplyConfig, conclusion

_INSTRUCTION = "Put your final answer, and nothing else, between <answer> and </answer>."
_MIXTURE = ("basic_arithmetic", "countdown", "knights_knaves", "leg_counting", "mini_sudoku", "word_sorting")
_LONGEST_ANSWER = 100_000
_WRAPPED = re.compile(r"```\w*\n(.+)```|\\boxed\{(.+)\}|(\*\*|[`$\"])(.+)\3\.?|(.+)\.", re.DOTALL)


class Puzzle(Task):
    generator: str
    entry: dict[str, Any]
    """The puzzle, as Reasoning Gym's scorer takes it."""


class ReasoningGymConfig(ReplyConfig):
    generators: tuple[str, ...] = Field(_MIXTURE, min_length=1)
    """Reasoning Gym's names for the kinds of puzzle. The tasks take turns among them."""
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """A generator's own settings: --taskset.options.countdown.max-numbers 4."""
    size: NonNegativeInt = 1000
    """How many tasks there are."""
    seed: int = 0
    """Chooses the puzzles."""

    @model_validator(mode="after")
    def _options_are_used(self) -> Self:
        for name in self.options:
            if _key(name) not in map(_key, self.generators):
                raise ValueError(f"there are options for {name!r}, which is not among the generators")
        return self


class ReasoningGym(Taskset[Puzzle, ReasoningGymConfig]):
    """Generated puzzles of about a hundred kinds, scored right or wrong. Needs no download."""

    def __init__(self, config: ReasoningGymConfig) -> None:
        from envserver.tasksets._games.reasoning_gym import Generator  # here, since it needs an extra

        super().__init__(config)
        options = {_key(name): values for name, values in config.options.items()}
        # Puzzle i comes from seed + i, so seeds 0 and 1 would share all but one.
        seed = random.Random(config.seed).randrange(2**31)
        self._generators = {
            name: Generator(name, options.get(name, {}), seed, max(config.size, 1))
            for name in map(_key, config.generators)
        }

    def load_tasks(self) -> Iterator[Puzzle]:
        names = list(self._generators)
        for number in range(self.config.size):
            index, turn = divmod(number, len(names))
            name = names[turn]
            entry = self._generators[name].entry(index)
            prompt = f"{entry['question'].rstrip()}\n\n{_INSTRUCTION}"
            yield Puzzle(prompt=prompt, answer=entry["answer"], generator=name, entry=entry, info={"generator": name})

    def gold_reply(self, task: Puzzle) -> str:
        if task.answer is None:
            raise NotImplementedError
        return f"<think></think><answer>{task.answer}</answer>"

    @reward(timeout=10, on_timeout=0.0)
    def correct(self, task: Puzzle, rollout: Rollout) -> bool:
        answer = _final_answer(conclusion(rollout, self.config))
        if not answer or len(answer) > _LONGEST_ANSWER:
            return False
        readings = [answer]
        if wrapped := _WRAPPED.fullmatch(answer):
            readings.append(wrapped[wrapped.lastindex or 0].strip())
        return any(self._generators[task.generator].is_right(reading, task.entry) for reading in readings)


def _final_answer(reply: str) -> str:
    _, opened, rest = reply.rpartition("</answer>")[0].rpartition("<answer>")
    return (rest if opened else only_answer(reply)).strip()


def _key(name: str) -> str:
    return name.lower().replace("-", "_")
