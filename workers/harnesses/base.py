"""The interface of every harness: the program that drives the model."""

from abc import ABC, abstractmethod
from typing import ClassVar, Generic, Literal, TypeVar

from envserver.workers.authoring.toolset import Toolset
from envserver.workers.harnesses.episode import Episode
from envserver.workers.options import Options


class HarnessConfig(Options):
    """A harness's options. Each field is a `--harness.NAME` flag."""


ConfigT = TypeVar("ConfigT", bound=HarnessConfig)


class Harness(ABC, Generic[ConfigT]):
    """One instance serves all of a worker's rollouts."""

    uses_runtime: ClassVar[bool] = False
    """It runs commands, so its sandbox is started before the policy's time begins."""
    uses_proxy: ClassVar[bool] = False
    """A program in the runtime calls the model, so a sandbox with no network at all is refused."""
    has_system_prompt: ClassVar[bool] = True
    """Otherwise a task's system prompt is folded into its first user message."""
    tool_access: ClassVar[Literal["none", "direct", "mcp"]] = "none"
    """How it uses a taskset's tools: not at all, through `episode.tools`, or through `episode.mcp_url()`."""
    supports_user: ClassVar[bool] = False
    """It asks `episode.user_message()` after each answer, so it can run a taskset that has a user."""
    toolsets: ClassVar[tuple[type[Toolset], ...]] = ()
    """Tools of its own, which join the taskset's. They are given the harness's config."""

    def __init__(self, config: ConfigT) -> None:
        self.config = config

    async def prepare(self) -> None:
        """Runs once in each worker, before its first rollout. Raise ConfigError if the harness cannot work here."""

    @abstractmethod
    async def run(self, episode: Episode) -> None:
        """Drives one rollout to its end. It is cancelled when a limit ends the rollout first."""
