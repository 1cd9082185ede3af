"""A rollout as a taskset sees it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, cast

from typing_extensions import TypeVar

from envserver.protocol.output import Message
from envserver.workers.errors import TasksetError

if TYPE_CHECKING:
    from envserver.workers.running.services import Services
    from envserver.workers.runtimes.base import Runtime

StateT = TypeVar("StateT", default=Any)


@dataclass
class Rollout(Generic[StateT]):
    id: str = ""
    messages: list[Message] = field(default_factory=list)
    """The conversation so far: each message once, in the order in which it was first seen."""
    reply: str = ""
    """The text of the model's latest message."""
    turns: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    is_truncated: bool = False
    stop_condition: str | None = None
    state: StateT = field(default_factory=lambda: cast(StateT, {}))
    """The taskset's `State`, or a dict if it names none. A request chooses which of it comes back."""
    info: dict[str, Any] = field(default_factory=dict)
    """Starts as the task's `info`. All of it comes back, with whatever is added."""
    _runtime: Callable[[], Awaitable[Runtime]] | None = field(default=None, repr=False)
    _services: Services | None = field(default=None, repr=False)

    async def runtime(self) -> Runtime:
        """This rollout's sandbox. It starts on first use, and is destroyed once the rollout's own rewards are in."""
        if self._runtime is None:
            raise TasksetError("the runtime is gone, or out of this function's reach", retryable=False)
        return await self._runtime()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runtime": None, "_services": None}  # a grader process gets the data alone
