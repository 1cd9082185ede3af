"""Any program that honours the base-URL variables, by configuration alone."""

import json
from typing import Literal

from pydantic import DirectoryPath, Field

from envserver.workers.harnesses.program import Assignment, Launch, ProgramConfig, ProgramHarness


class CommandConfig(ProgramConfig):
    command: str = Field(min_length=1)
    """A shell script. It runs in the task's working folder."""
    prompt: Literal["text", "messages"] = "text"
    """What standard input and $PROMPT_FILE hold: the prompt as text, or its OpenAI chat messages as JSON."""
    folder: DirectoryPath | None = None
    """A host folder to copy into each sandbox, as $PROGRAM_DIR."""
    mcp: bool = False
    """The program takes its tools from $MCP_URL, so it may run a taskset that has some."""
    gave_up: tuple[int, ...] = ()
    """Exit codes by which the program gives up on the model. Its stop condition is then agent_gave_up."""


class CommandHarness(ProgramHarness[CommandConfig]):
    """Runs your own agent program, pointed at the proxy."""

    def __init__(self, config: CommandConfig) -> None:
        super().__init__(config)
        # Class attributes in every other harness. Here they depend on the program, so the instance has its own.
        vars(self).update(has_system_prompt=config.prompt == "messages", tool_access="mcp" if config.mcp else "none")

    async def launch(self, assignment: Assignment) -> Launch:
        prompt = assignment.prompt if self.config.prompt == "text" else json.dumps(assignment.messages)
        env = {"PROMPT_FILE": await assignment.write("prompt", prompt), "MODEL": assignment.model}
        if assignment.mcp_url:
            env["MCP_URL"] = assignment.mcp_url
        if self.config.folder:
            env["PROGRAM_DIR"] = f"{assignment.folder}/program"
            await assignment.runtime.upload(self.config.folder, env["PROGRAM_DIR"])
        return Launch(self.config.command, prompt, env)

    def gave_up(self, exit_code: int) -> bool:
        return exit_code in self.config.gave_up
