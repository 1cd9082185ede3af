"""A solver and a verifier, trained together: `envserver eval examples/solver_verifier.py`.

The solver is paid for a right answer, and the verifier for a right verdict on it. A draft that the verifier rejects
goes back once.
"""

import random
import re
from collections.abc import Iterator

from envserver import Episode, Harness, HarnessConfig, Rollout, Task, Taskset, TasksetConfig, reward

CHECK = "{question}\nSomebody answered: {answer}\nIs that right? End with yes or no."
DRAFTS = 2


def last_number(text: str) -> str | None:
    return next(reversed(re.findall(r"-?\d+", text)), None)


class SolveAndVerify(Harness[HarnessConfig]):
    async def run(self, episode: Episode) -> None:
        task, messages = episode.task, episode.messages
        for _ in range(DRAFTS):
            draft = (await episode.agent("solver").complete(messages)).message
            answer = last_number(draft["content"])
            # The verifier sees the number alone, so the two cannot agree on a code.
            question = {"role": "user", "content": CHECK.format(question=task.prompt, answer=answer)}
            check = (await episode.agent("verifier").complete([question])).message["content"]
            verdict = re.findall(r"\b(?:yes|no)\b", check.lower())[-1:]
            # A wrong verdict costs, where a reward for each right one would pay for rejecting the first draft.
            if verdict != ["yes" if answer == task.answer else "no"]:
                episode.rollout.credit(-1.0)
            if verdict != ["no"]:
                return
            messages = [*messages, draft, {"role": "user", "content": "A checker rejected that. Try again."}]


class Sums(Taskset[Task, TasksetConfig]):
    agents = ("solver", "verifier")
    harness = f"{__file__}:SolveAndVerify"

    def load_tasks(self) -> Iterator[Task]:
        numbers = random.Random(0)
        for _ in range(1000):
            a, b = numbers.randrange(100), numbers.randrange(100)
            yield Task(prompt=f"What is {a} + {b}? End with the number.", answer=str(a + b))

    @reward
    async def right(self, task: Task, rollout: Rollout) -> dict[str, float]:
        return {"solver": float(last_number(rollout.agents["solver"].reply) == task.answer), "verifier": 1.0}
