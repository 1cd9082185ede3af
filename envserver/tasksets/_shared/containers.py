"""Defines the base of the container tasksets: an agent works in a task's image, and hidden tests then run there."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TypeVar

from envserver import Rollout, Runtime, Sandbox, Task, Taskset, TasksetConfig, WriteError, reward
from envserver.tasksets._shared.timeouts import NO_TIMEOUT

_TIMEOUT = 300.0
"""Seconds for a command that only moves files."""

TaskT = TypeVar("TaskT", bound=Task)
ConfigT = TypeVar("ConfigT", bound=TasksetConfig)


class CommandFailed(Exception):
    """Raised when a set-up or grading command fails.

    It is the task's fault before the agent runs, and scores 0 after.
    """


class ContainerTaskset(Taskset[TaskT, ConfigT]):
    harness = "bash"
    runtime = "docker"
    sandbox = Sandbox(isolated=True)

    @abstractmethod
    async def grade(self, task: TaskT, rollout: Rollout) -> float:
        """Brings in the hidden tests, and runs them. Every command needs a time-out."""

    def keeps_processes(self, task: TaskT) -> bool:
        return False

    @reward(timeout=NO_TIMEOUT)
    async def solved(self, task: TaskT, rollout: Rollout) -> float:
        runtime = await rollout.runtime()
        try:
            if not self.keeps_processes(task) and not await runtime.kill_all():
                raise CommandFailed("the agent's processes could not be ended")
            return await self.grade(task, rollout)
        except (CommandFailed, WriteError) as error:
            rollout.info["failure"] = str(error)
            return 0.0


async def must_run(
    runtime: Runtime,
    what: str,
    script: str,
    arguments: Sequence[str] = (),
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    timeout: float = _TIMEOUT,
) -> str:
    """Run a bash script, and return its output. Raise CommandFailed if it fails or times out."""
    result = await runtime.run(["bash", "-c", script, "bash", *arguments], stdin=stdin, env=env, timeout=timeout)
    if result.timed_out:
        raise CommandFailed(f"{what} did not finish in {timeout:g} s")
    if result.exit_code:
        raise CommandFailed(f"{what} exited with code {result.exit_code}: {(result.stdout + result.stderr)[-300:]}")
    return result.stdout


async def read_if_there(runtime: Runtime, path: str, limit: int) -> bytes | None:
    try:
        return await runtime.read(path, limit)
    except FileNotFoundError:
        return None
