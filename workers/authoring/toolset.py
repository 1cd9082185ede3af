"""`Toolset`, and the base class that it shares with `User`."""

from typing import Any, ClassVar, Generic

from typing_extensions import TypeVar

from envserver.workers.authoring.config import Placement
from envserver.workers.authoring.rollout import Rollout
from envserver.workers.runtimes.base import Sandbox

ConfigT = TypeVar("ConfigT", default=Any)


class Hosted(Generic[ConfigT]):
    """A toolset or a user, which may run in the worker or in a sandbox. Its methods are plain or async."""

    placement: ClassVar[Placement] = "beside"
    """Where it runs, unless the operator says otherwise."""
    sandbox: ClassVar[Sandbox | None] = None
    """What it needs when it has a runtime of its own."""
    timeout: ClassVar[float | None] = 300
    """Seconds for one call, unless the operator says otherwise."""
    gives_credit: ClassVar[bool] = False
    """Allow `rollout.credit` in a runtime of its own. Off by default, since the model's code could call it there."""

    def __init__(self, config: ConfigT) -> None:
        self.config = config

    def setup(self) -> Any:
        """Runs once in each process. Every rollout there sees what it sets on `self`."""

    def setup_task(self, task: Any, rollout: Rollout) -> Any:
        """Runs for each rollout, on that rollout's own shallow copy of `self`. A shared one cannot have it."""

    def teardown(self, task: Any, rollout: Rollout) -> Any:
        """Runs once `setup_task` has begun, however the rollout ends. A shared one cannot have it."""


class Toolset(Hosted[ConfigT]):
    """Each public method is a tool, described by its signature and docstring.

    A parameter named `rollout` is filled in, and hidden from the model. Calls that take it run one at a time, in the
    model's order; the others run in parallel.
    """
