"""Puts a script, such as a taskset's `solve`, in the model's place."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from envserver.protocol.output import Message, Usage
from envserver.workers.authoring.player import Player
from envserver.workers.authoring.rollout import Rollout
from envserver.workers.authoring.taskset import Task
from envserver.workers.inference.calls import ContextOverflow, Earlier, Generation, ModelRequest
from envserver.workers.timing.time_limit import TimeLimit

Script = Callable[[Task, Player], Awaitable[None]]

_MOST_EMPTY_REPLIES = 100
"""A user who never gives up is cut off after these."""


class ScriptedModel:
    """A `Model` that answers each of one rollout's calls with its script's next move, and then with empty replies."""

    renders = False

    def __init__(self, script: Script, task: Task, rollout: Rollout) -> None:
        self._script = script
        self._task = task
        self._rollout = rollout
        self._playing: asyncio.Future[None] | None = None
        self._replies: asyncio.Queue[Message] = asyncio.Queue()
        self._prompts: asyncio.Queue[list[Message]] = asyncio.Queue()
        self._empty_replies = 0

    async def prepare(self, request: ModelRequest, earlier: Earlier | None = None) -> ModelRequest:
        return request

    async def generate(self, request: ModelRequest, limit: TimeLimit) -> Generation:
        if self._playing is None:
            player = Player(self._rollout, request.messages, self._exchange)
            self._playing = asyncio.ensure_future(self._script(self._task, player))
        else:
            self._prompts.put_nowait(request.messages)
        message = await self._next_move(self._playing)
        return Generation(message, "tool_calls" if "tool_calls" in message else "stop", Usage())

    async def close(self) -> None:
        """Stop the script, which waits for the answer to its last move."""
        if self._playing and self._playing.cancel():
            await asyncio.wait([self._playing])

    async def _exchange(self, reply: Message) -> list[Message]:
        self._replies.put_nowait(reply)
        return await self._prompts.get()

    async def _next_move(self, script: asyncio.Future[None]) -> Message:
        move: asyncio.Future[Any] = asyncio.ensure_future(self._replies.get())
        try:
            await asyncio.wait([move, script], return_when=asyncio.FIRST_COMPLETED)
            if move.done():
                return dict(move.result())
        finally:
            move.cancel()
        script.result()
        self._empty_replies += 1
        if self._empty_replies > _MOST_EMPTY_REPLIES:
            raise ContextOverflow
        return {"role": "assistant", "content": ""}
