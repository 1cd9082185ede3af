"""A taskset with a shared tool server, whose calls change the rollout's state, and with a judge in its settings."""

import verifiers.v1 as vf


class Calls(vf.State):
    count: int = 0


class Book(vf.Toolset[vf.SharedToolsetConfig, Calls]):
    TOOL_PREFIX = "book"

    @vf.tool
    def look(self, word: str) -> str:
        """Look a word up."""
        self.state.count += 1
        return word[::-1]


class LookupConfig(vf.TasksetConfig):
    judge: vf.JudgeConfig = vf.JudgeConfig()


class Lookup(vf.Task[vf.TaskData, Calls]):
    @vf.reward
    async def calls(self, trace):
        return trace.state.count


class Lookups(vf.Taskset[Lookup, LookupConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Book(vf.SharedToolsetConfig())]

    def load(self):
        return [Lookup(vf.TaskData(prompt="Look it up."))]


__all__ = ["Lookups"]

if __name__ == "__main__":
    Book.run()
