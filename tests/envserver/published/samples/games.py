"""Text environments for the gym taskset."""

import os
import random
import time
from pathlib import Path


class Guess:
    def reset(self, seed):
        self.secret = random.Random(seed).randint(1, 10)
        return "Guess my number, from 1 to 10."

    def step(self, action):
        guess = int(action)
        if guess == self.secret:
            return "Right.", 1, True
        return "Higher." if guess < self.secret else "Lower.", -0.125, False


class Obedient:
    """Does what the action says. It draws from the process's one generator, as GEM's games do."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def reset(self, fail=False):
        assert not fail, "asked to"
        return f"{os.getpid()} {random.random()}", {"suffix": "Your move."}

    def step(self, action):
        match action:
            case "spin":
                (self.folder / "spinning").write_text(str(os.getpid()))
                9**9**9
            case "wait":
                (self.folder / "waiting").touch()
                while not (self.folder / "go").exists():
                    time.sleep(0.01)
            case "die":
                os._exit(1)
            case "disk":
                raise OSError("no space left")
            case "shape":
                return "no reward"
        return random.random(), float("nan") if action == "nan" else 0.5, action in ("end", "wait"), action == "cut", {}

    def close(self):
        with (self.folder / "closed").open("a") as log:
            log.write("x")
