"""Carries out an environment's commands, reads and writes in the worker's sandboxes."""

import asyncio
import base64
from contextlib import AsyncExitStack
from typing import Any

from envserver import Rollout, Runtime, Sandbox, WriteError

_LARGEST_FILE = 256 << 20


class Sandboxes:
    """Holds one rollout's sandboxes by name, and starts each on first use."""

    def __init__(self, rollout: Rollout, timeout: float) -> None:
        self._rollout = rollout
        self._timeout = timeout
        self._open: dict[str, tuple[asyncio.Task[Runtime], AsyncExitStack]] = {}

    async def do(self, what: str, name: str, sandbox: dict[str, Any], **arguments: Any) -> Any:
        """Return the result, or {"refused": why} for what a policy can cause. A broken sandbox raises a fault."""
        if name not in self._open:
            stack = AsyncExitStack()
            starting = stack.enter_async_context(self._rollout.fresh_sandbox(Sandbox(**sandbox)))
            self._open[name] = asyncio.create_task(starting), stack
        runtime = await asyncio.shield(self._open[name][0])
        try:
            if what == "run":
                result = await runtime.run(arguments["argv"], env=arguments["env"], timeout=self._timeout)
                return [result.exit_code, result.stdout, result.stderr]
            if what == "write":
                return await runtime.write(arguments["path"], base64.b64decode(arguments["data"]))
            data = await runtime.read(arguments["path"], arguments["limit"] or _LARGEST_FILE)
        except (FileNotFoundError, WriteError) as error:
            return {"refused": str(error)}
        if not arguments["limit"] and len(data) == _LARGEST_FILE:
            return {"refused": f"{arguments['path']} has over {_LARGEST_FILE >> 20} MiB"}
        return base64.b64encode(data).decode()

    async def release(self, name: str) -> None:
        if name in self._open:
            starting, stack = self._open[name]
            starting.cancel()
            await asyncio.gather(starting, return_exceptions=True)
            await stack.aclose()

    async def close(self) -> None:
        await asyncio.gather(*map(self.release, self._open))
