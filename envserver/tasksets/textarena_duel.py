"""TextArena's two-player games, for self-play: the model takes both seats, and each has its own reward."""

from collections.abc import Iterator

from pydantic import NonNegativeInt, PositiveInt

from envserver import Episode, Harness, HarnessConfig, Rollout, State, Taskset, metric, reward
from envserver.tasksets._shared.replies import ReplyConfig
from envserver.tasksets.textarena import GameTask, read_move

PLAYERS = ("player-0", "player-1")


class DuelConfig(ReplyConfig):
    game: str = "TicTacToe-v0"
    """The id of a two-player game, such as Nim-v0, ConnectFour-v0 or KuhnPoker-v0."""
    seed: NonNegativeInt = 0
    """Chooses the games."""
    size: NonNegativeInt = 1000
    """How many tasks there are."""
    max_moves: PositiveInt = 300
    """A game that lasts longer is a draw."""


class DuelState(State):
    config: DuelConfig = DuelConfig()
    moves: int = 0
    sampled: list[int] = [0, 0]  # noqa: RUF012
    scores: tuple[float, float] = (0.0, 0.0)


class TakeTurns(Harness[HarnessConfig]):
    """Gives each player what the game has told it, in a conversation of its own."""

    async def run(self, episode: Episode) -> None:
        from envserver.tasksets._games import arena  # here, since it needs an extra

        task = episode.task
        assert isinstance(task, GameTask)
        rollout, state = episode.rollout, episode.rollout.state
        game = arena.Game(arena.registered(state.config.game, players=2), task.seed, players=2)
        histories = [episode.messages, episode.messages]
        while state.moves < state.config.max_moves:
            player, news = game.turn()
            # Until it has moved, so that a player who runs into a limit or crashes the game does not get a draw.
            state.scores = (1.0, -1.0) if player else (-1.0, 1.0)
            histories[player].append({"role": "user", "content": news or "Your move."})
            reply = await episode.agent(PLAYERS[player]).complete(histories[player])
            histories[player].append(reply.message)
            state.sampled[player] += reply.usage.completion_tokens
            state.moves += 1
            try:
                if game.play(read_move(rollout, state.config)):
                    state.scores, rollout.info["outcome"] = game.scores()
                    return
            except Exception as error:
                rollout.info["outcome"] = f"The move crashed the game: {error!r:.200}"
                return
        state.scores, rollout.info["outcome"] = (0.0, 0.0), "Too many moves."


class TextArenaDuel(Taskset[GameTask, DuelConfig]):
    """Any of TextArena's two-player games in self-play: 1 for a win, -1 for a loss and 0 for a draw."""

    agents = PLAYERS
    harness = f"{__name__}:TakeTurns"
    state = DuelState

    def load_tasks(self) -> Iterator[GameTask]:
        from envserver.tasksets._games import arena

        config = self.config
        arena.Game(arena.registered(config.game, players=2), 0, players=2)
        for number in range(config.size):
            yield GameTask(seed=(config.seed << 32) + number, info={"game": config.game})

    async def setup(self, task: GameTask, rollout: Rollout[DuelState]) -> None:
        rollout.state.config = self.config

    @reward
    async def outcome(self, task: GameTask, rollout: Rollout[DuelState]) -> dict[str, float]:
        scores, (first, second) = rollout.state.scores, rollout.state.sampled
        if rollout.stop_condition == "max_turns":  # whoever starts gets there first, however well it plays
            scores = (0.0, 0.0)
        elif rollout.stop_condition == "timeout":  # they share the time, so one could use it up for the other's turn
            scores = (float(first < second) - (first > second), float(first > second) - (first < second))
        return dict(zip(PLAYERS, scores, strict=True))

    @metric
    async def moves(self, task: GameTask, rollout: Rollout[DuelState]) -> float:
        return rollout.state.moves
