"""One short task for any harness. A tool server imports this in its sandbox, so it imports envserver alone."""

from envserver import Task, Taskset, TasksetConfig, Toolset, reward

WORD = "marmalade"
SYSTEM_PROMPT = 'Mind the {{ braces }}, the "quotes" and $HOME.'
# Longer than Linux lets one argument be.
PROMPT = "--Put the word in word.txt. {{ x }} {y} é😀\n" + "Take care. " * 12_500 + "That is all."


class Errand(Taskset[Task, TasksetConfig]):
    def load_tasks(self):
        return [Task(prompt=PROMPT, system_prompt=SYSTEM_PROMPT)]

    @reward
    async def wrote_the_word(self, task, rollout):
        return (await (await rollout.runtime()).run("cat word.txt")).stdout.strip() == WORD


class Oracle(Toolset):
    def the_word(self, language: str) -> str:
        """Tells the word."""
        return WORD if language == "English" else "unknown"


class ErrandWithTools(Errand):
    toolsets = (Oracle,)
