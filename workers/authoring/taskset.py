"""The authoring API: what to solve, and how it is scored."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, ClassVar, Generic

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat
from typing_extensions import TypeVar

from envserver.protocol.output import POLICY, Message
from envserver.workers.authoring.config import ToolsConfig, UserConfig
from envserver.workers.authoring.player import Player
from envserver.workers.authoring.rollout import Rollout
from envserver.workers.authoring.state import State
from envserver.workers.authoring.toolset import Toolset
from envserver.workers.authoring.user import User
from envserver.workers.options import Options
from envserver.workers.runtimes.base import Runtime, Sandbox


class Task(BaseModel):
    """One problem. Subclass it to add typed fields. The model sees only `prompt` and `system_prompt`."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True)

    prompt: str | list[Message] | None = None
    system_prompt: str | None = None
    answer: Any = None
    """Comes back in `RolloutOutput.answer`."""
    info: dict[str, Any] = {}
    """Comes back in `RolloutOutput.info`."""
    sandbox: Sandbox | None = None
    """What this task needs of its runtime, in place of the taskset's `sandbox`."""
    time_limit: PositiveFloat | None = None
    """Seconds that the policy has for this task, unless the operator sets a lower timeout.rollout."""


class TasksetConfig(Options):
    """A taskset's options. Each field is a `--taskset.NAME` flag."""

    limit: NonNegativeInt | None = None
    """Load only the first this many tasks."""
    tools: dict[str, ToolsConfig] = Field(default_factory=dict)
    """Each toolset's settings, by its class's name: --taskset.tools.NAME.placement. A new name with a url adds one."""
    user: UserConfig = Field(default_factory=UserConfig)
    """Where the simulated user runs, and the model that plays it."""


TaskT = TypeVar("TaskT", bound=Task, default=Task)
ConfigT = TypeVar("ConfigT", bound=TasksetConfig, default=TasksetConfig)


class Taskset(ABC, Generic[TaskT, ConfigT]):
    """Subclass `Taskset[MyTask, MyConfig]`, write `load_tasks`, and mark at least one method with `@reward`."""

    harness: ClassVar[str] = "default"
    """The harness to use unless the operator names another."""
    runtime: ClassVar[str] = "subprocess"
    """The runtime to use unless the operator names another."""
    sandbox: ClassVar[Sandbox | None] = None
    """Set it if the taskset calls `rollout.runtime()`: a runtime that cannot meet it is then refused at start-up."""
    state: ClassVar[type[State] | None] = None
    """The type of `rollout.state`."""
    toolsets: ClassVar[tuple[type[Toolset], ...]] = ()
    """What the model may call."""
    user: ClassVar[type[User] | None] = None
    """Who answers the model."""
    agents: tuple[str, ...] = (POLICY,)
    """The trained agents, each with a reward of its own. `__init__` may set it from the config."""

    def __init__(self, config: ConfigT) -> None:
        self.config = config

    @abstractmethod
    def load_tasks(self) -> Iterable[TaskT]:
        """Return the same tasks, in the same order, in every worker: an example's id is its position.

        An iterator is read up to `config.limit`. A sequence is kept as it is, so it may build its tasks on demand.
        """

    async def setup_sandbox(self, task: TaskT, runtime: Runtime) -> None:
        """Put a task's files in a new sandbox. Where the runtime has snapshots, one run serves many rollouts.

        Each rollout's sandbox, and each `fresh_sandbox()`, starts with the files that this leaves, and no process.
        """

    def setup(self, task: TaskT, rollout: Rollout) -> Any:
        """Runs before the harness. Plain or async."""

    def finalize(self, task: TaskT, rollout: Rollout) -> Any:
        """Runs after the harness and before scoring, while the runtime is still up. Plain or async."""

    def teardown(self, task: TaskT, rollout: Rollout) -> Any:
        """Runs once `setup` has begun: after scoring, a fault, a deadline or a cancellation. Plain or async."""

    def gold_reply(self, task: TaskT) -> str:
        """Return a reply that earns full marks, for `envserver validate`. NotImplementedError says there is none."""
        raise NotImplementedError

    async def solve(self, task: TaskT, player: Player) -> None:
        """Earn full marks in the model's place, for `envserver validate`. Write it where one reply is not enough."""
        await player.say(self.gold_reply(task))

    def shortcuts(self, task: TaskT) -> Mapping[str, str | Callable[[TaskT, Player], Awaitable[None]] | None]:
        """Name the ways to cheat that `envserver validate` should try: each is a reply, or a function like `solve`.

        None exempts this task from a built-in shortcut of that name, or from "empty".
        """
        return {}

    def variants(self, task: TaskT) -> Mapping[str, TaskT]:
        """Name changed copies of a task, for `envserver validate` to say whether the gold answer passes them too."""
        return {}


def is_agent(name: object, agents: tuple[str, ...]) -> bool:
    """Whether `name` is one of a taskset's agents, or a copy of a named one, such as "solver#2"."""
    original, mark, _ = name.rpartition("#") if isinstance(name, str) else ("", "", "")
    return name in agents or (bool(mark) and original in agents and agents != (POLICY,))
