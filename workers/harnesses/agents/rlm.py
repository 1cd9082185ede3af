import contextlib
from typing import Any

from pydantic import PositiveInt

from envserver.workers.harnesses.agents.installed import PythonAgent, PythonAgentConfig
from envserver.workers.harnesses.episode import Episode
from envserver.workers.harnesses.program import Assignment


class RlmConfig(PythonAgentConfig):
    max_iterations: PositiveInt = 30
    """Turns after which the model is asked for its final answer."""
    max_depth: PositiveInt = 1
    """How deep calls may nest. At 1, a call from the model's code is a plain model call."""


class Rlm(PythonAgent[RlmConfig]):
    """A recursive language model: the prompt is a variable in a Python REPL, from which the model can call itself."""

    name = "rlm"
    has_system_prompt = False

    def job(self, assignment: Assignment) -> dict[str, Any]:
        return {"max_iterations": self.config.max_iterations, "max_depth": self.config.max_depth}

    async def collect(self, assignment: Assignment, episode: Episode) -> None:
        """Read the agent's final answer into the rollout. It is a variable's value, which no message holds."""
        with contextlib.suppress(FileNotFoundError):  # the model's code ended the process
            answer = await assignment.runtime.read(f"{assignment.folder}/answer")
            episode.rollout.reply = answer.decode(errors="replace")
