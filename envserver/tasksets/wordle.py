"""Wordle, by TextArena's rules, on any word list."""

import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import PositiveInt

from envserver import ConfigError
from envserver.tasksets._shared.files import read_text
from envserver.tasksets.textarena import GameConfig, Games, GameTask, Referee

if TYPE_CHECKING:
    from envserver.tasksets._games.arena import Game


class WordleTask(GameTask):
    answer: str
    secret: str
    """The answer again, for the referee: in a runtime of its own it is not sent `answer`."""


class WordleConfig(GameConfig):
    data: Path | None = None
    """A text file of secret words, in which # starts a comment. By default, those of TextArena's dictionaries."""
    letters: PositiveInt = 5
    """The length of the secret. Words of another length are passed over."""
    guesses: PositiveInt = 6
    """How many the player has."""


class WordleReferee(Referee):
    config: WordleConfig

    def setup(self) -> None:
        from envserver.tasksets._games import arena

        self.words, self.wordle = _secrets(self.config), arena.wordle()

    def deal(self, task: WordleTask) -> "Game":
        from envserver.tasksets._games import arena

        return arena.Game(lambda: self.wordle(task.secret, self.words, self.config.guesses), task.seed)


class Wordle(Games[WordleTask, WordleConfig]):
    """Guess a word in six tries, from hints on each letter. Needs no download."""

    user = WordleReferee

    def load_tasks(self) -> Iterator[WordleTask]:
        secrets = sorted(_secrets(self.config))
        random.Random(self.config.seed).shuffle(secrets)
        return (WordleTask(answer=secret, secret=secret) for secret in secrets)

    def gold_reply(self, task: WordleTask) -> str:
        return f"<think></think>[{task.answer}]"


def _secrets(config: WordleConfig) -> frozenset[str]:
    from envserver.tasksets._games import arena  # here, since it needs an extra

    words = _listed_words(config.data) if config.data else arena.plain_words()
    secrets = frozenset(word for word in words if len(word) == config.letters and word.isalpha())
    if not secrets:
        raise ConfigError(f"{config.data or 'the dictionary'} has no word of {config.letters} letters")
    return secrets


def _listed_words(path: Path) -> set[str]:
    return set(re.split(r'(?:[\s,;"]|#.*)+', read_text(path).lower()))
