"""The base of harnesses that run an agent program in the rollout's runtime, and answer it through the proxy."""

import signal
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import TypeVar

from envserver.protocol.output import Message
from envserver.workers.errors import HarnessError, SandboxError
from envserver.workers.harnesses.base import Harness, HarnessConfig
from envserver.workers.harnesses.episode import Episode
from envserver.workers.runtimes.base import Command, Runtime, uninterrupted

AGENT_TIMEOUT = 24 * 3600
"""Seconds that an agent is told to wait for the model or a tool. The server's own time-outs come first."""

_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGSYS, signal.SIGTRAP)
_KILLED = {128 + number for number in signal.valid_signals() if number not in _CRASHES}
_NEW_FOLDER = 'echo "$HOME"; mktemp -d "$HOME/.XXXXXX" 2>/dev/null || mktemp -d'


class ProgramConfig(HarnessConfig):
    env: dict[str, str] = {}  # noqa: RUF012
    """More environment variables for the program. The model's commands can read them."""


@dataclass(frozen=True)
class Assignment:
    """What a program is given for one rollout."""

    runtime: Runtime
    folder: str
    """An empty folder for its own files, away from the task's."""
    messages: list[Message]
    model: str
    url: str
    """The proxy, without /v1."""
    secret: str
    mcp_url: str | None
    home: str
    """The sandbox's own home folder, or `folder` where it has none: some agents cannot start without one."""

    @property
    def system_prompt(self) -> str:
        return "\n\n".join(_text(message) for message in self.messages if message["role"] == "system")

    @property
    def prompt(self) -> str:
        said = [message for message in self.messages if message["role"] != "system"]
        if not said or any(message["role"] != "user" for message in said):
            raise HarnessError("this agent starts from a user's prompt, and the task has another kind", retryable=False)
        return "\n\n".join(map(_text, said))

    @property
    def authorization(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.secret}"}

    async def write(self, name: str, text: str) -> str:
        """Write a file in the program's folder, and return its path."""
        await self.runtime.write(path := f"{self.folder}/{name}", text)
        return path


@dataclass(frozen=True)
class Launch:
    """How to start a program."""

    command: Command
    stdin: str = ""
    env: dict[str, str] = field(default_factory=dict)


ConfigT = TypeVar("ConfigT", bound=ProgramConfig)


class ProgramHarness(Harness[ConfigT]):
    uses_runtime = True
    uses_proxy = True

    @abstractmethod
    async def launch(self, assignment: Assignment) -> Launch:
        """Writes the program's files, and says how to start it."""

    def gave_up(self, exit_code: int) -> bool:
        """Whether this exit code is the agent giving up on the model, and not a crash."""
        return False

    async def collect(self, assignment: Assignment, episode: Episode) -> None:
        """Read what the program left, once it has exited with status 0."""

    async def run(self, episode: Episode) -> None:
        with episode.clock_stopped():
            assignment = await _assign(episode)
            launch = await self.launch(assignment)
        env = _variables(assignment) | launch.env | self.config.env
        stdin = launch.stdin.encode(errors="replace")
        process = await assignment.runtime.background(launch.command, stdin=stdin, env=env)
        try:
            exit_code = await process.wait()
        except BaseException:
            await uninterrupted(process.kill())
            raise
        await assignment.runtime.rule_out_host(exit_code)
        tail = process.tail().replace(assignment.secret, "[secret]")
        if not episode.rollout.turns:
            raise HarnessError(f"the agent exited with code {exit_code} before it called the model:\n{tail}")
        if not exit_code:
            await self.collect(assignment, episode)
        elif exit_code in _KILLED:  # by the model's command, or for the memory that it took
            episode.stop("agent_killed")
        elif episode.cut_by or self.gave_up(exit_code):
            episode.stop(episode.cut_by or "agent_gave_up")
        elif not episode.rollout.stop_condition:  # the model's commands and words can crash it, so this is scored too
            episode.rollout.info["agent_crash"] = f"exit code {exit_code}:\n{tail}"
            episode.stop("agent_crashed")


async def _assign(episode: Episode) -> Assignment:
    runtime, access = await episode.runtime(), await episode.proxy()
    made = await runtime.run(["/bin/sh", "-c", _NEW_FOLDER])
    if made.exit_code:
        raise SandboxError(f"cannot make a folder for the agent: {made.stderr[-300:]}")
    model, mcp_url = episode.session.model, await episode.mcp_url()
    home, _, folder = made.stdout.rstrip("\n").rpartition("\n")
    return Assignment(runtime, folder, episode.messages, model, access.url, access.secret, mcp_url, home or folder)


def _variables(assignment: Assignment) -> dict[str, str]:
    return {
        "OPENAI_BASE_URL": f"{assignment.url}/v1",
        "OPENAI_API_BASE": f"{assignment.url}/v1",
        "OPENAI_API_KEY": assignment.secret,
        "ANTHROPIC_BASE_URL": assignment.url,
        "ANTHROPIC_API_KEY": assignment.secret,
        "HOME": assignment.home,
        "DO_NOT_TRACK": "1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or LiteLLM downloads a price list as it loads
    }


def _text(message: Message) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    if any(part["type"] != "text" for part in content):
        raise HarnessError("this agent takes a prompt of text alone, and the task's has an image", retryable=False)
    return "\n".join(part["text"] for part in content)
