"""Plays TextArena's games side by side in one process, repeatably, and without the network."""

import copy
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from functools import cache, partial
from importlib import import_module, resources
from typing import Any
from unittest import mock

from envserver import ConfigError, missing_extra

try:
    import textarena
    from textarena.envs.registration import ENV_REGISTRY
except ModuleNotFoundError:
    raise missing_extra("playing TextArena's games", "textarena") from None

_REFUSED = {
    "Bandit": "it cannot be won, and pays more for a worse choice",
    "Debate": "it calls a paid model of its own",
    "FifteenPuzzle": "it crashes when it is won",
    "GuessWho": "it calls a paid model of its own",
    "ScenarioPlanning": "it calls a paid model of its own",
    "TwentyQuestions": "it calls a paid model of its own",
}
_TOP_SCORES = {"KlondikeEnv": 52, "SetEnv": 20}
_WORD_LISTS = ("dictionary", "word_list", "universal_word_list", "word_data")

_generator: ContextVar[Any] = ContextVar("generator", default=random)


class _OwnRandom:
    """Stands for the `random` module inside TextArena, which seeds and draws from the process's one generator."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_generator.get(), name, None) or getattr(random, name)


class Game:
    """Runs one play of one TextArena game."""

    def __init__(self, build: Callable[[], Any], seed: int, players: int = 1) -> None:
        self._random = random.Random(seed)
        with self._own_random():
            self._env = build()
            self._env.reset(num_players=players, seed=seed)

    def news(self) -> str:
        """Return what the game has said since the last call."""
        return self.turn()[1]

    def turn(self) -> tuple[int, str]:
        """Return the player to move, and what the game and the other player have told it since its last move."""
        (player, observed), kinds = self._env.get_observation(), textarena.ObservationType
        said = [
            (f"Player {sender}: {text}" if kind is kinds.PLAYER_ACTION else text, kind)
            for sender, text, kind in observed
            if isinstance(text, str) and not (kind is kinds.PLAYER_ACTION and sender == player)
        ]
        boards = [text for text, kind in said if kind is kinds.GAME_BOARD]
        texts = [text for text, kind in said if kind is not kinds.GAME_BOARD]
        return player, "\n\n".join(text.strip("\n") for text in texts + boards[-1:])

    def play(self, move: str) -> bool:
        """Make a move, and return True if it ended the game."""
        with self._own_random():
            return bool(self._env.step(move)[0])

    def result(self) -> tuple[float, str]:
        """Return the score, from 0 to 1, and the reason. A forfeit is 0: many games pay for the board as dealt."""
        scores, players = self._env.close()
        share = 0 if players[0]["invalid_move"] else scores[0] / _TOP_SCORES.get(type(self._env).__name__, 1)
        return min(max(share, 0), 1), str(players[0].get("reason"))

    def scores(self) -> tuple[tuple[float, float], str]:
        """Return both players' scores in a two-player game, and the reason."""
        scores, players = self._env.close()
        return (float(scores[0]), float(scores[1])), str(players[0].get("reason"))

    @contextmanager
    def _own_random(self) -> Iterator[None]:
        token = _generator.set(self._random)
        try:
            yield
        finally:
            _generator.reset(token)


@cache
def registered(name: str, players: int = 1) -> Callable[[], Any]:
    """Builds the game with this id. Its wrappers are left off: they repeat the whole history in every message."""
    if name not in ENV_REGISTRY:
        close = get_close_matches(name, ENV_REGISTRY, n=1, cutoff=0.4) or ["GuessTheNumber-v0"]
        raise ConfigError(f"--taskset.game: TextArena has no game {name!r}; did you mean {close[0]!r}?")
    spec = ENV_REGISTRY[name]
    if reason := _REFUSED.get(name.partition("-")[0]):
        raise ConfigError(f"--taskset.game: {name} is not offered, because {reason}")
    module, _, class_name = spec.entry_point.partition(":")
    source = resources.files("textarena").joinpath(module.partition(".")[2].replace(".", "/") + ".py")
    state, kind = (b"SinglePlayerState", "single-player") if players == 1 else (b"TwoPlayerState", "two-player")
    if not source.is_file() or state not in source.read_bytes():
        raise ConfigError(f"--taskset.game: {name} is not a {kind} game")
    with _loading(name):
        build = partial(getattr(import_module(module), class_name), **spec.kwargs)
        first = build()
    # Word lists take seconds to load, so their games are copied. The others may draw their puzzle as they are built.
    shared = {id(words): words for attribute, words in vars(first).items() if attribute in _WORD_LISTS}
    return (lambda: copy.deepcopy(first, dict(shared))) if shared else build


@cache
def wordle() -> Callable[[str, frozenset[str], int], Any]:
    """Builds TextArena's Wordle from a secret, more words to allow, and a number of guesses. Needs no NLTK data."""
    with _loading("wordle"):
        from textarena.envs.utils.word_lists import EnglishDictionary
        from textarena.envs.Wordle.env import WordleEnv

        english = EnglishDictionary(include_nltk=False)

    class Wordle(WordleEnv):  # type: ignore[misc]
        def __init__(self, secret: str, words: frozenset[str], guesses: int) -> None:
            self.word_list, self.word_length, self.num_guesses, self._words = [secret], len(secret), guesses, words

        def _check_word(self, word: str) -> bool:
            stem = re.sub(r"([sxz]|[cs]h)es$", r"\1", word)  # its dictionary lacks plurals such as `boxes`
            return word in self._words or any(map(english.is_english_word, (word, stem)))

    return Wordle


def plain_words() -> set[str]:
    """List the stems in both of TextArena's spelling dictionaries, less names and words marked as offensive."""
    folder = resources.files("textarena.envs.utils.data")
    american, british = (
        set(re.findall(r"^([a-z]+)(?:/[^!\n]*)?$", folder.joinpath(name).read_text("utf-8"), re.MULTILINE))
        for name in ("en_US.dic", "en_GB.dic")
    )
    return american & british


@contextmanager
def _loading(game: str) -> Iterator[None]:
    """Keep word games from downloading NLTK's data, which they do on import or creation, with no time-out."""
    try:
        with mock.patch("nltk.download"):
            yield
    except SyntaxError:
        raise ConfigError(f"TextArena wrote {game} for a newer Python; use 3.12 or later") from None
    except LookupError as error:
        if "nltk" not in str(error):
            raise
        command = "python -m nltk.downloader words averaged_perceptron_tagger_eng"
        raise ConfigError(f"{game} needs NLTK's data, which is never downloaded for you: {command}") from None
    for name, module in list(sys.modules.items()):
        if name.startswith("textarena.") and vars(module).get("random") is random:
            vars(module).update(random=_OwnRandom(), print=lambda *_: None)  # several print as they play
