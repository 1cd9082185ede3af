"""Builds training batches from the first groups to finish. Slower groups count towards a later batch."""

import weakref
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, Self

from envserver.protocol import messages as wire
from envserver.protocol.errors import EnvServerError
from envserver.protocol.mix import Mix
from envserver.protocol.output import RolloutOutput
from envserver.protocol.stream import Stream
from envserver.protocol.waker import AsyncWaker, Waker

Batch = list[list[RolloutOutput]]

_LEAST_DROPS_TO_GIVE_UP = 1000


class BatchBuilder:
    """Collects finished groups into batches, and drops those that cannot be trained on."""

    def __init__(self, mix: Mix, stream: Stream, size: int, drop_uniform: bool) -> None:
        self.mix = mix
        self.stream = stream
        self.dropped: Counter[str] = Counter()
        self._size = size
        self._drop_uniform = drop_uniform
        self._batch: Batch = []
        self._drops_in_a_row = 0

    def take(self) -> Batch | None:
        """Returns the next full batch, or None when the caller must wait."""
        while len(self._batch) < self._size:
            if not (group := self.stream.take()):
                return None
            self._offer(group)
        batch, self._batch = self._batch, []
        for group in batch:
            self.mix.done(group)
        self.stream.refill()  # the trainer is about to be busy
        return batch

    def _offer(self, group: list[RolloutOutput]) -> None:
        scored = [output for output in group if output.reward is not None]
        error = next((output.error for output in group if output.error), None)
        if error and len(scored) < 2:
            self._drop(group, error.type, error.message)
        elif self._drop_uniform and len({output.reward for output in scored}) == 1:
            self._drop(group, "uniform", f"every reward was {scored[0].reward}")
        else:
            self._drops_in_a_row = 0
            self._batch.append(scored)

    def _drop(self, group: list[RolloutOutput], reason: str, detail: str) -> None:
        self.mix.done(group)
        self.dropped[reason] += 1
        self._drops_in_a_row += 1
        if self._drops_in_a_row >= max(_LEAST_DROPS_TO_GIVE_UP, 4 * self.stream.groups_in_flight):
            count, self._drops_in_a_row = self._drops_in_a_row, 0
            raise EnvServerError(f"{count} groups in a row were dropped; the last as {reason}: {detail}")


StartBatches = Callable[[wire.ServerInfo, Callable[[], None]], BatchBuilder]


class _BaseBatches:
    _builder: BatchBuilder | None = None
    _closed = False
    _waker: Waker | AsyncWaker

    @property
    def dropped(self) -> dict[str, int]:
        """Counts the groups dropped so far, under "uniform" or under an error's type."""
        return dict(self._builder.dropped) if self._builder else {}

    def position(self) -> dict[str, Any]:
        """Returns JSON data for a checkpoint. A stream given it first runs again the examples that were in flight."""
        if self._builder is None:
            raise EnvServerError("the stream has not started, so it has no position yet")
        return self._builder.mix.position()

    def close(self) -> None:
        """Cancels what is in flight. Dropping the stream does the same."""
        self._closed = True
        if self._builder:
            self._builder.stream.close()
        self._waker.wake()

    def _adopt(self, builder: BatchBuilder) -> BatchBuilder:
        self._builder = builder
        weakref.finalize(self, builder.stream.close)
        return builder


class Batches(_BaseBatches):
    """Yields training batches for ever. `Client.batches` makes it."""

    def __init__(self, start: StartBatches, info: wire.ServerInfo) -> None:
        self._start = start  # which holds the client, and so keeps it open
        self._waker: Waker = Waker()
        self._adopt(start(info, self._waker.wake))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        while self._builder and not self._closed:
            if batch := self._builder.take():
                return batch
            self._waker.wait()
        raise StopIteration


class AsyncBatches(_BaseBatches):
    """Yields training batches for ever. `AsyncClient.batches` makes it."""

    def __init__(self, start: StartBatches, info: Callable[[], Awaitable[wire.ServerInfo]]) -> None:
        self._start = start
        self._info = info
        self._waker: AsyncWaker = AsyncWaker()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        builder = self._builder or self._adopt(self._start(await self._info(), self._waker.wake))
        while not self._closed:
            if batch := builder.take():
                return batch
            await self._waker.wait()
        raise StopAsyncIteration
