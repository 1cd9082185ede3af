"""A rollout as a taskset sees it."""

import math
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, cast

from msgspec import Struct
from typing_extensions import TypeVar

from envserver.protocol.output import POLICY, Message, Turn
from envserver.workers.config import SideModel
from envserver.workers.errors import TasksetError
from envserver.workers.runtimes.base import Runtime, Sandbox

StateT = TypeVar("StateT", default=Any)


class Agent(NamedTuple):
    """One agent's part in a rollout."""

    messages: list[Message]
    """Its main conversation."""
    reply: str
    """The text of its latest message there."""


class RolloutTurn(NamedTuple):
    """One call by a trained agent. It sampled the tokens `[start:end]` of the output's `branches[branch]`."""

    agent: str
    message: Message
    finish_reason: str
    branch: int | None
    start: int
    end: int
    credit: float


class Answer(NamedTuple):
    """The reply of a judge's or a simulated user's model."""

    text: str
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int


class RolloutOwner(Protocol):
    """What a `Rollout` can reach while it is in the worker. A copy in another process has no owner."""

    async def runtime(self) -> Runtime: ...

    def fresh_sandbox(self, sandbox: Sandbox | None) -> AbstractAsyncContextManager[Runtime]: ...

    async def ask(self, name: str, model: SideModel, messages: list[Message]) -> Answer: ...


class MessageTree(NamedTuple):
    """An agent's messages, each once, with the index of the message before each, or -1."""

    messages: list[Message]
    parents: list[int]
    main: int = -1
    """The last message of the main conversation."""
    reply: str = ""
    is_trained: bool = True

    def conversation(self, last: int) -> list[Message]:
        """Return the messages from a first one to `messages[last]`."""
        path = []
        while last >= 0:
            path.append(self.messages[last])
            last = self.parents[last]
        return path[::-1]

    def conversations(self) -> list[list[Message]]:
        continued = set(self.parents)
        return [self.conversation(last) for last in range(len(self.parents)) if last not in continued]


class Record(Struct):
    """The data behind a rollout's properties."""

    trees: dict[str, MessageTree] = {}
    """By agent. Empty while there is one agent with one conversation, which `Rollout.messages` then holds."""
    turns: list[tuple[Turn, Message]] = []
    credits: list[tuple[int, float]] = []
    """A turn's index and an amount, for each call of `credit`."""

    def credit_by_turn(self) -> list[float]:
        totals = [0.0] * len(self.turns)
        for index, amount in self.credits:
            totals[index] += amount
        return totals


@dataclass
class Rollout(Generic[StateT]):
    """What has happened in one attempt at a task. The counts are sums over the trained agents."""

    id: str = ""
    messages: list[Message] = field(default_factory=list)
    """The main conversation so far, of the trained agent that spoke last. `conversations` has the others too."""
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
    _record: Record = field(default_factory=Record, repr=False)
    _owner: RolloutOwner | None = field(default=None, repr=False, compare=False)

    @property
    def conversations(self) -> list[list[Message]]:
        """Every conversation that a trained agent had. A fork or a side call makes one more."""
        if not self._record.trees:
            return [self.messages] if self.messages else []
        return [each for tree in self._record.trees.values() if tree.is_trained for each in tree.conversations()]

    @property
    def agents(self) -> dict[str, Agent]:
        """The part of each agent, trained or not, by its name. One of the taskset's that never spoke has it empty."""
        if not self._record.trees:
            return {POLICY: Agent(self.messages, self.reply)} if self.messages else {}
        return {name: Agent(tree.conversation(tree.main), tree.reply) for name, tree in self._record.trees.items()}

    @property
    def trajectory(self) -> list[RolloutTurn]:
        """The trained agents' turns, in the order in which they ended."""
        return [
            RolloutTurn(turn.agent, message, turn.finish_reason, turn.branch, turn.start, turn.end, credit)
            for (turn, message), credit in zip(self._record.turns, self._record.credit_by_turn(), strict=True)
        ]

    def credit(self, amount: float, *, turn: int = -1, agent: str | None = None) -> None:
        """Give credit to the latest turn, which adds to its agent's reward.

        `turn` picks another, as an index into `trajectory`, or with `agent` into that agent's own turns.
        """
        indexes = [at for at, (each, _) in enumerate(self._record.turns) if agent in (None, each.agent)]
        if not -len(indexes) <= turn < len(indexes):
            whose = "the rollout" if agent is None else f"the agent {agent!r}"
            raise TasksetError(f"credit was given to turn {turn}, and {whose} has {len(indexes)}", retryable=False)
        if not math.isfinite(amount):
            raise TasksetError(f"credit must be a finite number, not {amount!r}")
        self._record.credits.append((indexes[turn], float(amount)))

    async def runtime(self) -> Runtime:
        """Return this rollout's sandbox. It starts on first use, and is destroyed after the rollout's teardown."""
        return await self._reachable_owner().runtime()

    def fresh_sandbox(self, sandbox: Sandbox | None = None) -> AbstractAsyncContextManager[Runtime]:
        """Start a second sandbox, which the policy has never touched, for an `async with` block.

        By default it is like the rollout's own.
        """
        return self._reachable_owner().fresh_sandbox(sandbox)

    def _reachable_owner(self) -> RolloutOwner:
        if self._owner is None:
            raise TasksetError("the runtime is gone, or out of this function's reach", retryable=False)
        return self._owner

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_owner": None}  # a grader process gets the data alone


# The worker's side of a rollout. These are functions so that authors do not meet them as its members.


def owner_of(rollout: Rollout) -> RolloutOwner | None:
    return rollout._owner


def disown(rollout: Rollout) -> None:
    rollout._owner = None


def record_of(rollout: Rollout) -> Record:
    return rollout._record


def set_record(rollout: Rollout, record: Record) -> None:
    rollout._record = record
