"""Spell a codeword from pictures of coloured squares, shown over several turns. Needs a model that sees images."""

import random
import struct
import zlib
from collections.abc import Iterator

from pydantic import NonNegativeInt, PositiveInt

from envserver import Image, Player, Rollout, State, Task, Taskset, TasksetConfig, User, reward
from envserver.tasksets._shared.replies import outside_reasoning

COLORS = {
    "red": (255, 0, 0),
    "green": (0, 160, 0),
    "blue": (0, 0, 255),
    "yellow": (255, 255, 0),
    "purple": (128, 0, 160),
    "orange": (255, 140, 0),
    "black": (0, 0, 0),
    "white": (255, 255, 255),
}
_SIDE = 112
_RULES = (
    "Each colour stands for a letter: {key}. "
    "After each message, reply with the letters of all the squares so far, in order, and nothing else."
)


class CodewordTask(Task):
    batches: list[list[str]]
    answer: str


class CodewordConfig(TasksetConfig):
    size: NonNegativeInt = 1000
    """How many tasks there are."""
    turns: PositiveInt = 3
    """Messages that the user sends."""
    squares: PositiveInt = 2
    """Pictures in each message."""
    seed: int = 0
    """Chooses the colours and their letters."""


class CodewordState(State):
    shown: int = 0


class Painter(User):
    async def setup_task(self, task: CodewordTask, rollout: Rollout) -> None:
        self.batches = task.batches

    async def respond(self, rollout: Rollout[CodewordState]) -> list[str | Image] | None:
        if rollout.state.shown == len(self.batches):
            return None
        rollout.state.shown += 1
        return [*map(_square, self.batches[rollout.state.shown - 1]), "What is the codeword so far?"]


class ColorCodeword(Taskset[CodewordTask, CodewordConfig]):
    """Read a codeword from pictures of coloured squares. Needs a vision model, and no download."""

    state = CodewordState
    user = Painter

    def load_tasks(self) -> Iterator[CodewordTask]:
        generator, config = random.Random(self.config.seed), self.config
        for _ in range(config.size):
            letters = dict(zip(COLORS, generator.sample("ABCDEFGHJKLMNPQRSTUVWXYZ", len(COLORS)), strict=True))
            batches = [generator.choices(list(COLORS), k=config.squares) for _ in range(config.turns)]
            rules = _RULES.format(key=", ".join(f"{color} is {letter}" for color, letter in letters.items()))
            answer = "".join(letters[color] for batch in batches for color in batch)
            yield CodewordTask(system_prompt=rules, batches=batches, answer=answer)

    @reward
    async def letters_right(self, task: CodewordTask, rollout: Rollout) -> float:
        """Score the share of positions that hold the right letter. Extra letters count as wrong."""
        given = [character for character in outside_reasoning(rollout.reply).upper() if character.isalnum()]
        return sum(a == b for a, b in zip(given, task.answer, strict=False)) / max(len(given), len(task.answer))

    async def solve(self, task: CodewordTask, player: Player) -> None:
        for turn in range(1, len(task.batches) + 1):
            await player.say(task.answer[: turn * self.config.squares])


def _square(color: str) -> Image:
    header = struct.pack(">IIBBBBB", _SIDE, _SIDE, 8, 2, 0, 0, 0)  # 8 bits each of red, green and blue
    pixels = zlib.compress((b"\0" + bytes(COLORS[color]) * _SIDE) * _SIDE)
    return Image(b"\x89PNG\r\n\x1a\n" + _chunk(b"IHDR", header) + _chunk(b"IDAT", pixels) + _chunk(b"IEND", b""))


def _chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)
