"""TextArena's single-player games. The game speaks as the user."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import NonNegativeInt, PositiveInt

from envserver import Rollout, State, Task, Taskset, User, metric, reward
from envserver.tasksets._shared.replies import ReplyConfig, conclusion

if TYPE_CHECKING:
    from envserver.tasksets._games.arena import Game

_RULES = "You are playing a game. Think as much as you like, then end your reply with your move, in square brackets."
_BRACKETS = re.compile(r"\[([^][]{1,200})\]")
_RUN_OF_BRACKETS = re.compile(r"(?:\[[^][]{1,200}\][ ,;\n]{0,3})+")


class GameTask(Task):
    system_prompt: str | None = _RULES
    seed: int = 0


class GameConfig(ReplyConfig):
    seed: NonNegativeInt = 0
    """Chooses the games."""
    partial_credit: bool = False
    """Give a lost game the game's own measure of progress, in place of 0."""
    max_moves: PositiveInt = 300
    """A game that lasts longer is lost. Some have no limit of their own."""


class TextArenaConfig(GameConfig):
    game: str = "GuessTheNumber-v0"
    """The id of a single-player game, such as Sudoku-v0-easy or Mastermind-v0."""
    size: NonNegativeInt = 1000
    """How many tasks there are."""


class GameState(State):
    moves: int = 0
    score: float = 0.0


class Referee(User[GameConfig]):
    @abstractmethod
    def deal(self, task: Any) -> "Game": ...

    def setup_task(self, task: GameTask, rollout: Rollout) -> None:
        self.game = self.deal(task)

    def respond(self, rollout: Rollout[GameState]) -> str | None:
        if rollout.turns:
            rollout.state.moves += 1
            if ending := self._play(rollout):
                rollout.state.score, rollout.info["outcome"] = ending
                return None
        return self.game.news() or "Your move."

    def _play(self, rollout: Rollout[GameState]) -> tuple[float, str] | None:
        try:
            if self.game.play(read_move(rollout, self.config)):
                return self.game.result()
        except Exception as error:  # left unscored, a crash would be the policy's way out of a lost game
            return 0, f"The move crashed the game: {error!r:.200}"
        return (0, "Too many moves.") if rollout.state.moves >= self.config.max_moves else None


TaskT = TypeVar("TaskT", bound=GameTask)
ConfigT = TypeVar("ConfigT", bound=GameConfig)


class Games(Taskset[TaskT, ConfigT]):
    state = GameState

    @reward
    async def outcome(self, task: TaskT, rollout: Rollout[GameState]) -> float:
        return rollout.state.score if self.config.partial_credit else rollout.state.score == 1

    @metric
    async def play(self, task: TaskT, rollout: Rollout[GameState]) -> dict[str, float]:
        return {"game_score": rollout.state.score, "moves": rollout.state.moves}


class ArenaReferee(Referee):
    config: TextArenaConfig

    def setup(self) -> None:
        from envserver.tasksets._games import arena  # a runtime without the extra is then refused at start-up

        self.new_game = partial(arena.Game, arena.registered(self.config.game))

    def deal(self, task: GameTask) -> "Game":
        return self.new_game(task.seed)


class TextArena(Games[GameTask, TextArenaConfig]):
    """Any of TextArena's single-player games, scored on winning."""

    user = ArenaReferee

    def load_tasks(self) -> Iterator[GameTask]:
        from envserver.tasksets._games import arena  # here, since it needs an extra

        arena.registered(self.config.game)
        first = self.config.seed << 32
        return (GameTask(seed=first + number, info={"game": self.config.game}) for number in range(self.config.size))


def read_move(rollout: Rollout, config: ReplyConfig) -> str:
    return _move(conclusion(_with_think_as_a_move(rollout), config))


def _with_think_as_a_move(rollout: Rollout) -> Rollout:
    """Lower-case an unclosed `[THINK]`, so that it is read as a move and not as the start of reasoning."""
    reasoning, closer, rest = rollout.reply.rpartition("[/THINK]")
    return replace(rollout, reply=reasoning + closer + rest.replace("[THINK]", "[think]"))


def _move(reply: str) -> str:
    """Return a reply's last bracketed text. The games read the first, which is often an earlier move, quoted."""
    runs = _RUN_OF_BRACKETS.findall(reply)
    moves = _BRACKETS.findall(runs[-1]) if runs else [reply.strip().removesuffix(".")[:200]]
    return " ".join("[" + move.strip(" *`'\"") + "]" for move in moves)
