"""Replicas of a scripted engine. Its policy is always right, and each reply names the weights that sampled it."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import Awaitable, Callable

from tests.support.engine import Say, StandIn

Spoiler = Callable[[], Awaitable[object]]
"""Runs before a reply. What it returns, unless that is None, is sent instead."""


class Weights:
    """What the trainers have loaded, and which models they are changing now. None stands for every model."""

    def __init__(self) -> None:
        self.versions: Counter[str | None] = Counter()
        self.loading: set[str | None] = set()
        self.calls_in_a_pause = 0


class Replica:
    def __init__(self, stack: contextlib.ExitStack, weights: Weights) -> None:
        self._weights = weights
        self.spoiler: Spoiler | None = None
        self.engine = stack.enter_context(StandIn(self._answer))
        self.engine.calls = deque(maxlen=1)

    async def _answer(self, body: dict) -> object:
        weights, model, messages = self._weights, body["model"], body["messages"]
        weights.calls_in_a_pause += bool(weights.loading & {None, model})
        await asyncio.sleep(0.02)  # so that pauses have calls to wait for
        if self.spoiler and (spoiled := await self.spoiler()):
            return spoiled
        version = weights.versions[model if model in weights.versions else None]
        number = next(message["content"] for message in messages if message["role"] == "user")
        results = [message["content"] for message in messages if message["role"] == "tool"]
        if len(results) == 2:
            return f"{version} {results[-1]}"
        # The sleep is there for signals to land in.
        command = "read n < note && echo $n" if results else f"sleep 0.05 && echo {number} > note"
        return Say(str(version), [("bash", {"command": command})])
