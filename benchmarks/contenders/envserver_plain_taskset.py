"""The workload for envserver, with a plain reward, which runs in a grader process."""

from benchmarks.contenders.envserver_taskset import Problem, Problems
from benchmarks.workload import score
from envserver import Rollout, reward


class PlainProblems(Problems):
    @reward
    def correct(self, task: Problem, rollout: Rollout) -> float:
        return score(rollout.reply, task.answer)
