"""The iterators that `batches` returns, which differ only in how they wait."""

import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Self

from envserver.protocol import messages as wire
from envserver.protocol.batch_builder import Batch, BatchBuilder, CodeChange, ExampleIds
from envserver.protocol.errors import EnvServerError
from envserver.protocol.group_filter import Filter
from envserver.protocol.waker import AsyncWaker, Waker

StartBatches = Callable[[wire.ServerInfo, Callable[[], None]], BatchBuilder]


class _BaseBatches:
    _builder: BatchBuilder | None = None
    _closed = False
    _waker: Waker | AsyncWaker

    @property
    def dropped(self) -> dict[str, int]:
        """Counts the groups dropped so far, under "uniform", "filtered", "code_changed" or an error's type."""
        return dict(self._builder.dropped) if self._builder else {}

    @property
    def given_up(self) -> dict[tuple[str, int], str]:
        """Gives the last error of each example that keeps failing while others are scored, by taskset and id."""
        return (
            {(*pick,): error for pick, error in dict(self._builder.retries.given_up).items()} if self._builder else {}
        )

    @property
    def code_changes(self) -> list[CodeChange]:
        """Lists each change seen in the code that scores a taskset, as `(taskset, before, after)`."""
        return list(self._builder.code_changes) if self._builder else []

    def position(self) -> dict[str, Any]:
        """Returns JSON data for a checkpoint. A stream given it first runs again the examples that were in flight."""
        if self._builder is None:
            raise EnvServerError("the stream has not started, so it has no position yet")
        return self._builder.position()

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

    def __init__(self, start: StartBatches, info: Callable[[], wire.ServerInfo]) -> None:
        self._info = info  # which holds the client, and so keeps it open
        self._waker: Waker = Waker()
        self._builder: BatchBuilder = self._adopt(start(info(), self._waker.wake))

    def update(
        self,
        weights: Mapping[str, float] | None = None,
        *,
        examples: ExampleIds | None = None,
        exclude: ExampleIds | None = None,
        filter: Filter | None = None,
    ) -> None:
        """Changes what is drawn and kept from now on. Work in flight goes on, and `position()` saves the change.

        `examples` limits each taskset that it names to those ids, and `exclude` leaves ids out; each replaces that
        taskset's earlier list, and None clears it. `filter` is a function of a group, or bounds on a group's means,
        such as `{"reward": (0.1, 0.9)}`; `{}` clears it. An argument that is not given stays as it was.
        """
        if self._builder.lacks_taskset(weights, examples, exclude):
            self._builder.stream.add_tasksets(self._info())
        self._builder.update(weights, examples, exclude, filter)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        while not self._closed:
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

    async def update(
        self,
        weights: Mapping[str, float] | None = None,
        *,
        examples: ExampleIds | None = None,
        exclude: ExampleIds | None = None,
        filter: Filter | None = None,
    ) -> None:
        """As `Batches.update`."""
        builder = await self._started()
        if builder.lacks_taskset(weights, examples, exclude):
            builder.stream.add_tasksets(await self._info())
        builder.update(weights, examples, exclude, filter)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        builder = await self._started()
        while not self._closed:
            if batch := builder.take():
                return batch
            await self._waker.wait()
        raise StopAsyncIteration

    async def _started(self) -> BatchBuilder:
        if self._builder:
            return self._builder
        info = await self._info()
        return self._builder or self._adopt(self._start(info, self._waker.wake))  # another task may have been first
