"""The default harness with a shell in the rollout's runtime."""

from pydantic import PositiveFloat

from envserver.workers.authoring.rollout import Rollout
from envserver.workers.authoring.toolset import Toolset
from envserver.workers.harnesses.base import HarnessConfig
from envserver.workers.harnesses.default import DefaultHarness


class BashConfig(HarnessConfig):
    command_timeout: PositiveFloat = 120
    """Seconds after which a command, and all that it started, is killed."""


class Shell(Toolset[BashConfig]):
    timeout = None  # the runtime's own time-out keeps what the command has printed

    async def bash(self, rollout: Rollout, command: str) -> str:
        """Run a command in a new bash shell. Files last between calls; variables and the current folder do not."""
        runtime = await rollout.runtime()
        result = await runtime.run(command, timeout=self.config.command_timeout)
        if result.timed_out:
            ending = f"[killed after {self.config.command_timeout:g} s]"
        else:
            ending = f"[exit code {result.exit_code}]" if result.exit_code else ""
        pieces = (result.stdout.removesuffix("\n"), result.stderr.removesuffix("\n"), ending)
        return "\n".join(piece for piece in pieces if piece) or "[no output]"


class BashHarness(DefaultHarness[BashConfig]):
    """Gives the model a `bash` tool that runs in the rollout's runtime."""

    uses_runtime = True
    toolsets = (Shell,)
