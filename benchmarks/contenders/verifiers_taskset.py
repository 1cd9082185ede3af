"""The workload for `verifiers`, with a harness that runs in the worker: its stock ones start a process per rollout."""

from collections.abc import Iterator

import verifiers.v1 as vf
from verifiers.v1.runtimes import ProgramResult

from benchmarks.contenders.agent import converse
from benchmarks.workload import ANSWER, EXAMPLES, PROMPT, PYTHON, score

__all__ = ["InProcessHarness", "Problems"]


class ProblemData(vf.TaskData):
    answer: str
    has_tools: bool = False


class Problem(vf.Task[ProblemData]):
    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        return score(trace.last_reply, self.data.answer)


class Problems(vf.Taskset[Problem, vf.TasksetConfig]):
    def load(self) -> Iterator[Problem]:
        for _ in range(EXAMPLES):
            yield Problem(ProblemData(prompt=PROMPT, answer=ANSWER), self.config.task)


class InProcessHarness(vf.Harness[vf.HarnessConfig]):
    NEEDS_CONTAINER = False
    EXECUTES_CODE = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data) -> ProgramResult:
        async def run_code(code: str) -> str:
            return (await runtime.run([*PYTHON, code], {})).stdout

        await converse(endpoint, secret, data.prompt, run_code if data.has_tools else None)
        return ProgramResult(0, "", "")
