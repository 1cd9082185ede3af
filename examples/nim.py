"""Nim, for self-play: two players take 1 or 2 stones in turn, and whoever takes the last one wins."""

import random
from collections.abc import Iterator

from envserver import Episode, Harness, HarnessConfig, Rollout, Task, Taskset, TasksetConfig, reward

PLAYERS = ("first", "second")
RULES = "Take 1 or 2 stones. Taking the last stone wins. Reply with one digit."


class NimTask(Task):
    stones: int
    random_player: str | None = None


class NimConfig(TasksetConfig):
    against_random: bool = False
    """The model takes one seat, and a player that moves at random takes the other."""


class TakeTurns(Harness[HarnessConfig]):
    """Shows each player the pile alone, which is all that matters, so every move is a branch of its own."""

    async def run(self, episode: Episode) -> None:
        stones, (player, other) = episode.task.stones, PLAYERS
        while stones:
            episode.rollout.info["loser"] = player  # if a limit or an illegal move ends the game here
            legal = ["1", "2"][:stones]
            if player == episode.task.random_player:
                move = random.choice(legal)
            else:
                messages = [{"role": "system", "content": RULES}, {"role": "user", "content": f"Stones left: {stones}"}]
                move = (await episode.agent(player).complete(messages)).message["content"].strip()
            if move not in legal:
                return
            stones, player, other = stones - int(move), other, player
        episode.rollout.info["loser"] = player


class Nim(Taskset[NimTask, NimConfig]):
    agents = PLAYERS
    harness = f"{__file__}:TakeTurns"

    def load_tasks(self) -> Iterator[NimTask]:
        for random_player in PLAYERS if self.config.against_random else [None]:
            for stones in range(3, 9):
                yield NimTask(stones=stones, random_player=random_player)

    @reward
    async def win(self, task: NimTask, rollout: Rollout) -> dict[str, float]:
        return {name: float(name != rollout.info["loser"]) for name in PLAYERS if name != task.random_player}
