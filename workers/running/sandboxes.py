"""Gives a taskset's rollouts their sandboxes, with the files that its `setup_sandbox` leaves."""

import hashlib
from functools import partial
from typing import Any

import msgspec

from envserver.workers import user_code
from envserver.workers.authoring.taskset import Task, Taskset
from envserver.workers.errors import TasksetError
from envserver.workers.runtimes.base import Runtime, Sandbox
from envserver.workers.runtimes.pool import RuntimePool
from envserver.workers.runtimes.snapshots import Snapshots
from envserver.workers.serializable import to_serializable
from envserver.workers.timing.time_limit import TimeLimit


class Sandboxes:
    def __init__(self, pool: RuntimePool, taskset: Taskset[Any, Any], timeout: float) -> None:
        self.in_use = False
        """Whether any rollout has asked for one yet."""
        self._pool = pool
        self._snapshots = Snapshots(pool)
        self._taskset = taskset
        self._timeout = timeout
        self._has_step = type(taskset).setup_sandbox is not Taskset.setup_sandbox

    async def acquire(self, task: Task, sandbox: Sandbox, is_tasks_own: bool, is_second: bool = False) -> Runtime:
        """Return a new sandbox. The set-up step is only for the task's own kind, and not for a grader's other image."""
        self.in_use = True
        if not (self._has_step and is_tasks_own):
            return await self._pool.acquire(sandbox, is_second=is_second)
        key = hashlib.sha256(msgspec.msgpack.encode(to_serializable(vars(task)))).digest()
        return await self._snapshots.acquire(sandbox, key, partial(self._set_up, task), is_second)

    async def release(self, runtime: Runtime) -> None:
        await (self._snapshots if self._has_step else self._pool).release(runtime)

    async def close(self) -> None:
        await self._pool.close()
        await self._snapshots.close()

    async def _set_up(self, task: Task, runtime: Runtime) -> None:
        limit = TimeLimit(self._timeout)
        with user_code.Blame(TasksetError, "setup_sandbox"):
            try:
                async with limit:
                    await self._taskset.setup_sandbox(task, runtime)
            except TimeoutError:
                if not limit.has_fired:
                    raise
                raise TasksetError(f"setup_sandbox did not finish in {self._timeout:g} s") from None
