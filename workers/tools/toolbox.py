"""All of one rollout's tools, wherever they run. Harnesses call it in process, or through MCP."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from envserver.workers.authoring.content import Result
from envserver.workers.authoring.state import InvalidState, StateGuard
from envserver.workers.errors import InternalError, RolloutFault
from envserver.workers.options import nearest
from envserver.workers.timing.time_limit import TimeLimit
from envserver.workers.tools.hosts import Call, Host
from envserver.workers.tools.methods import Tool
from envserver.workers.user_code import Blame

_MOST_AT_ONCE = 16  # a plain tool takes a thread, and one reply can hold hundreds of calls
_LONGEST_NAME = 100

OVER = Result.error("the rollout is over")


@dataclass(frozen=True)
class _Entry:
    tool: Tool
    call: Call
    timeout: float | None
    max_output: int


class Toolbox:
    def __init__(self, state: StateGuard, on_fault: Callable[[RolloutFault], None]) -> None:
        self.schemas: list[dict[str, Any]] = []
        """The tools as OpenAI's chat API takes them."""
        self._state = state
        self._on_fault = on_fault
        self._entries: dict[str, _Entry] = {}
        self._slots = asyncio.Semaphore(_MOST_AT_ONCE)
        self._running: set[asyncio.Task[Result]] = set()
        self._closed = False

    @property
    def running(self) -> list[str]:
        """The names of the tools that are being called."""
        return sorted({task.get_name() for task in self._running})

    async def call(self, name: str, arguments: dict[str, Any]) -> Result:
        """Call a tool. What the model got wrong is an error result. A fault ends the rollout, whoever catches it."""
        if self._closed:
            return OVER
        if name not in self._entries:
            name = name[:_LONGEST_NAME]
            return Result.error(f"unknown tool {name!r}; {nearest(name, self._entries)}")
        task = asyncio.create_task(self._run(self._entries[name], arguments), name=name)
        self._running.add(task)
        # Awaiting the task itself would keep a cancelled caller waiting for it, and `asyncio.wait` costs more.
        ended = task.get_loop().create_future()

        def end(task: asyncio.Task[Result]) -> None:
            self._running.discard(task)
            if not ended.done():
                ended.set_result(None)

        task.add_done_callback(end)
        try:
            await ended
        finally:
            task.cancel()
        return OVER if task.cancelled() else task.result()

    async def _run(self, entry: _Entry, arguments: dict[str, Any]) -> Result:
        try:
            with Blame(InternalError, f"calling {entry.tool.name}"):
                return (await self._in_turn(entry, arguments)).capped(entry.max_output)
        except RolloutFault as fault:
            self._on_fault(fault)
            raise

    async def _in_turn(self, entry: _Entry, arguments: dict[str, Any]) -> Result:
        turn = self._state.update() if entry.tool.takes_rollout else nullcontext()
        try:
            async with turn, self._slots, TimeLimit(entry.timeout):
                return await entry.call(entry.tool.name, arguments)
        except TimeoutError:
            return Result.error(f"{entry.tool.name} did not finish in {entry.timeout:g} s")
        except InvalidState as refusal:
            return Result.error(str(refusal))

    def add(self, host: Host, call: Call, max_output: int) -> None:
        for tool in host.tools:
            self._entries[tool.name] = _Entry(tool, call, host.timeout, max_output)
            function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
            self.schemas.append({"type": "function", "function": function})

    async def close(self) -> None:
        """Cancel the running calls and refuse new ones, so that none changes the state while it is scored."""
        self._closed = True
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running)
