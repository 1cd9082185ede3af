"""A taskset for verifiers 0.4. Its reward does what the model's reply says."""

import asyncio
import time
from pathlib import Path

import verifiers.v1 as vf


class Data(vf.TaskData):
    answer: str = "4"


class Sum(vf.Task[Data]):
    @vf.stop
    def gave_up(self, response: vf.Response) -> bool:
        return response.message.content == "give up"

    @vf.reward(weight=2)
    async def right(self, trace):
        return float(trace.last_reply == self.data.answer)

    @vf.reward
    async def obedient(self, trace):
        verb, _, rest = trace.last_reply.partition(" ")
        if verb == "block":
            Path(rest, "blocking").touch()
            while not Path(rest, "go").exists():
                time.sleep(0.01)
        elif verb == "hang":
            await asyncio.Event().wait()
        elif verb == "skip":
            await self.score(trace)
        elif verb == "judge":
            try:
                await vf.Judge().complete("Is it good?")
            except Exception:
                return 0.0
        trace.info["verb"] = verb
        return 0 / (verb != "raise") + 0.5

    @vf.metric
    async def wrote(self, trace, runtime):
        return len(await runtime.read("note")) if trace.last_reply == "written" else 0


class Sums(vf.Taskset[Sum, vf.TasksetConfig]):
    INFINITE = True

    def load(self):
        for number in range(10**9):
            yield Sum(Data(prompt=f"{number} + 4", answer=str(number + 4)))


__all__ = ["Sums"]
