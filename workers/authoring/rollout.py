"""A rollout as a taskset sees it."""

from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, cast

from typing_extensions import TypeVar

from envserver.protocol.output import Message
from envserver.workers.authoring.config import SideModel
from envserver.workers.errors import TasksetError
from envserver.workers.runtimes.base import Runtime

StateT = TypeVar("StateT", default=Any)


class Answer(NamedTuple):
    """The reply of a judge's or a simulated user's model."""

    text: str
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int


class RolloutOwner(Protocol):
    """What a `Rollout` can reach while it is in the worker. A copy in another process has no owner."""

    async def runtime(self) -> Runtime: ...

    async def ask(self, model: SideModel, messages: list[Message]) -> Answer: ...


class MessageTree(NamedTuple):
    """Every message once, and the index of the message before each, or -1."""

    messages: list[Message]
    parents: list[int]

    def conversation(self, last: int) -> list[Message]:
        """Return the messages from a first one to `messages[last]`."""
        path = []
        while last >= 0:
            path.append(self.messages[last])
            last = self.parents[last]
        return path[::-1]


@dataclass
class Rollout(Generic[StateT]):
    """What has happened in one attempt at a task."""

    id: str = ""
    messages: list[Message] = field(default_factory=list)
    """The main conversation so far. `conversations` has the others too."""
    reply: str = ""
    """The text of the model's latest message in the main conversation."""
    turns: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    is_truncated: bool = False
    stop_condition: str | None = None
    state: StateT = field(default_factory=lambda: cast(StateT, {}))
    """The taskset's `State`, or a dict if it names none. A request chooses which of it comes back."""
    info: dict[str, Any] = field(default_factory=dict)
    """Starts as the task's `info`. All of it comes back, with whatever is added."""
    _tree: MessageTree | None = field(default=None, repr=False)
    _owner: RolloutOwner | None = field(default=None, repr=False, compare=False)

    @property
    def conversations(self) -> list[list[Message]]:
        """Every conversation that the model had, in the order in which they last grew. A fork makes one more."""
        if self._tree is None:
            return [self.messages] if self.messages else []
        continued = set(self._tree.parents)
        return [self._tree.conversation(last) for last in range(len(self._tree.parents)) if last not in continued]

    async def runtime(self) -> Runtime:
        """Return this rollout's sandbox. It starts on first use, and is destroyed after the rollout's teardown."""
        if self._owner is None:
            raise TasksetError("the runtime is gone, or out of this function's reach", retryable=False)
        return await self._owner.runtime()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_owner": None}  # a grader process gets the data alone


# The worker's side of a rollout. These are functions so that authors do not meet them as its members.


def owner_of(rollout: Rollout) -> RolloutOwner | None:
    return rollout._owner


def set_owner(rollout: Rollout, owner: RolloutOwner | None) -> None:
    rollout._owner = owner


def all_messages(rollout: Rollout) -> list[Message]:
    return rollout._tree.messages if rollout._tree else rollout.messages


def tree_of(rollout: Rollout) -> MessageTree | None:
    return rollout._tree


def set_tree(rollout: Rollout, tree: MessageTree | None) -> None:
    rollout._tree = tree
