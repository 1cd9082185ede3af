"""The trainer's side: `Client` and `AsyncClient`, which differ only in how they wait."""

import asyncio
import contextlib
import math
import operator
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, Generic, Self, TypeVar

from envserver.protocol import features
from envserver.protocol import messages as wire
from envserver.protocol.batch_builder import BatchBuilder
from envserver.protocol.batches import AsyncBatches, Batches, StartBatches
from envserver.protocol.connection import Connection
from envserver.protocol.dialer import normalize
from envserver.protocol.errors import RequestError
from envserver.protocol.holds import OnAnswer
from envserver.protocol.keys import KeyFile
from envserver.protocol.ledger import Ledger, Query
from envserver.protocol.mix import Mix, not_weights, read_position
from envserver.protocol.output import RolloutOutput
from envserver.protocol.status import Status
from envserver.protocol.stream import Example, Order, Stream, convert
from envserver.protocol.waker import AsyncWaker, Waker

Rollouts = TypeVar("Rollouts")
Groups = TypeVar("Groups")
BatchesT = TypeVar("BatchesT")


class _BaseClient(ABC, Generic[Rollouts, Groups, BatchesT]):
    def __init__(
        self,
        address: str = wire.DEFAULT_ADDRESS,
        *,
        key: str | os.PathLike[str] | None = None,
        connect_timeout: float | None = 5.0,
        reconnect_timeout: float | None = 300.0,
    ) -> None:
        """`key` is a file from `envserver keys`.

        A call raises `ServerUnavailable` after `connect_timeout` seconds if no server has ever answered, and after
        `reconnect_timeout` if the server has gone away or has no worker. None waits for ever.
        """
        key_file = KeyFile.read(key) if key is not None else None
        waits = (math.inf if wait is None else float(wait) for wait in (connect_timeout, reconnect_timeout))
        self._connection = Connection(normalize(address), key_file, *waits)
        self._close = weakref.finalize(self, self._connection.close)  # also at exit

    def rollouts(
        self,
        examples: Iterable[Example],
        n: int = 1,
        *,
        taskset: str | None = None,
        model: str | None = None,
        sampling: Mapping[str, Any] | None = None,
        state_columns: Sequence[str] = (),
        priority: int = 0,
        timeout: float | None = None,
        max_in_flight: int | None = None,
        max_staleness: int | None = None,
    ) -> Rollouts:
        """Yields `n` rollouts of each example, in order of completion. Leaving the iterator cancels the rest.

        An example is an id, or a dict of a task's fields, whose `example_id` is then its position. `examples` is read
        as results are taken, so it may be endless: at most `max_in_flight` rollouts are running or waiting to be
        taken, by default twice what the server can run and at least 1,024. A higher `priority` starts first. A
        rollout with no result `timeout` seconds after it was sent ends as a `DeadlineExceeded` error, and one
        with tokens more than `max_staleness` policy versions old as `StaleRollout`. Both keep the turns that they have.
        """
        limits = timeout, max_in_flight, max_staleness
        return self._rollouts(Order(examples, n, taskset, model, sampling, state_columns, priority, *limits, False))

    def groups(
        self,
        examples: Iterable[Example],
        n: int = 1,
        *,
        taskset: str | None = None,
        model: str | None = None,
        sampling: Mapping[str, Any] | None = None,
        state_columns: Sequence[str] = (),
        priority: int = 0,
        timeout: float | None = None,
        max_in_flight: int | None = None,
        max_staleness: int | None = None,
    ) -> Groups:
        """As `rollouts`, but yields each example's `n` rollouts together, the failed ones included."""
        limits = timeout, max_in_flight, max_staleness
        return self._groups(Order(examples, n, taskset, model, sampling, state_columns, priority, *limits, True))

    def batches(
        self,
        weights: Mapping[str, float] | None = None,
        *,
        size: int,
        n: int,
        in_flight: int | None = None,
        drop_uniform: bool = False,
        window: int | None = None,
        seed: int = 0,
        position: Mapping[str, Any] | None = None,
        model: str | None = None,
        sampling: Mapping[str, Any] | None = None,
        state_columns: Sequence[str] = (),
        timeout: float | None = None,
        max_staleness: int | None = None,
    ) -> BatchesT:
        """Yields lists of `size` groups for ever: the first to finish, from tasksets mixed by `weights`.

        `in_flight` groups, by default twice `size`, are kept going, and stragglers count towards a later batch. With
        neither it nor `max_staleness`, up to as many again may be in their set-up. Groups hold scored rollouts only.
        One that failures leave with fewer than two is dropped and replaced, and so, with `drop_uniform`, is one whose
        rewards are all equal. With `window`, a finished group waits while one that started more than that many groups
        before it is running. `position` is what an earlier `position()` gave.
        """
        size, n = operator.index(size), operator.index(n)
        if window is not None and operator.index(window) < 0:
            raise RequestError("invalid", "window must be 0 or more")
        if not isinstance(weights, Mapping | None):
            raise not_weights(weights)
        if size < 1 or (drop_uniform and n < 2):
            raise RequestError("invalid", "size must be at least 1, and drop_uniform needs n of at least 2")
        limits = timeout, n * (2 * size if in_flight is None else in_flight), max_staleness
        stretches = in_flight is None and max_staleness is None

        def start(info: wire.ServerInfo, wake: Callable[[], None]) -> BatchBuilder:
            saved = read_position(position, seed)
            mix = Mix(weights, info, n, saved)
            order = Order(mix, n, mix.tasksets[0], model, sampling, state_columns, 0, *limits, True)
            stream = Stream(order, info, self._connection, wake)
            return BatchBuilder(mix, stream, saved, size, drop_uniform, window, stretches)

        return self._batches(start)

    @abstractmethod
    def _batches(self, start: StartBatches) -> BatchesT: ...

    @abstractmethod
    def _rollouts(self, order: Order) -> Rollouts: ...

    @abstractmethod
    def _groups(self, order: Order) -> Groups: ...

    def _ask(self, query: Query) -> Future[Any]:
        return self._request(lambda ledger, on_answer: ledger.ask(query, on_answer))

    def _set_policy(
        self, model: str | None, version: int | None = None, paused: bool | None = None, drain: bool = False
    ) -> Future[Any]:
        version = convert({"revision": 0, "version": version, "model": model}, wire.SetPolicy).version

        def send(ledger: Ledger, on_answer: OnAnswer) -> None:
            ledger.set_policy(on_answer, version, paused, bool(drain), model)

        def check_and_send(ledger: Ledger, on_answer: OnAnswer) -> None:
            def on_info(info: wire.ServerInfo | Exception) -> None:
                if isinstance(info, Exception):
                    on_answer(info)
                    return
                try:
                    features.require(info.features, "models", "model=")  # an older server would apply it to all
                except RequestError as error:
                    on_answer(error)
                else:
                    send(ledger, on_answer)

            ledger.ask(wire.GetInfo(), on_info)

        return self._request(send if model is None else check_and_send)

    def _request(self, action: Callable[[Ledger, OnAnswer], None]) -> Future[Any]:
        future: Future[Any] = Future()

        def settle(answer: Any) -> None:
            with contextlib.suppress(InvalidStateError):  # the caller was cancelled
                if isinstance(answer, Exception):
                    future.set_exception(answer)
                else:
                    future.set_result(answer)

        self._connection.post(lambda ledger: action(ledger, settle))
        return future

    def _stream(self, order: Order, info: wire.ServerInfo, wake: Callable[[], None]) -> contextlib.closing[Stream]:
        return contextlib.closing(Stream(order, info, self._connection, wake))


class Client(_BaseClient[Generator[RolloutOutput, None, None], Generator[list[RolloutOutput], None, None], Batches]):
    """Requests rollouts from a server, and blocks while it waits for them.

    It is safe to share between threads. Results keep arriving, and nothing expires, while the caller is busy.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels whatever is still open."""
        self._close()

    def info(self) -> wire.ServerInfo:
        """Returns the tasksets, their sizes, the model and the protocol version. Waits while the server loads."""
        info: wire.ServerInfo = self._ask(wire.GetInfo()).result()
        return info

    def status(self) -> Status:
        status: Status = self._ask(wire.GetStatus()).result()
        return status

    def pause(self, *, drain: bool = True, model: str | None = None) -> None:
        """Holds every rollout of the server, or of one `model`, before its next model call, with its clock stopped.

        Returns once no call is open; or, without `drain`, once no more can start, for a trainer that then has the
        engine abort or freeze the open ones. The pause ends by this client's `resume`, or when this client goes.
        If it lapses because this client was silent for too long, the next of these three calls raises `PauseLapsed`.
        """
        self._set_policy(model, paused=True, drain=drain).result()

    def resume(self, *, model: str | None = None) -> None:
        """Ends this client's pause of the server, or of one `model`. Other pauses go on."""
        self._set_policy(model, paused=False).result()

    def set_policy_version(self, version: int, *, model: str | None = None) -> None:
        """Labels the tokens of later model calls, and keeps them off the prefix cache of earlier weights."""
        self._set_policy(model, version).result()

    def _batches(self, start: StartBatches) -> Batches:
        return Batches(start, self.info)

    def _rollouts(self, order: Order) -> Generator[RolloutOutput, None, None]:
        with contextlib.closing(self._groups(order)) as batches:
            for outputs in batches:
                yield from outputs

    def _groups(self, order: Order) -> Generator[list[RolloutOutput], None, None]:
        waker = Waker()
        with self._stream(order, self.info(), waker.wake) as stream:
            while (outputs := stream.take()) is not None:
                if outputs:
                    yield outputs
                else:
                    waker.wait()


class AsyncClient(
    _BaseClient[AsyncGenerator[RolloutOutput, None], AsyncGenerator[list[RolloutOutput], None], AsyncBatches]
):
    """`Client` for asyncio. Its socket has a thread of its own too, so a blocked event loop loses nothing."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    async def info(self) -> wire.ServerInfo:
        info: wire.ServerInfo = await asyncio.wrap_future(self._ask(wire.GetInfo()))
        return info

    async def status(self) -> Status:
        status: Status = await asyncio.wrap_future(self._ask(wire.GetStatus()))
        return status

    async def pause(self, *, drain: bool = True, model: str | None = None) -> None:
        await asyncio.wrap_future(self._set_policy(model, paused=True, drain=drain))

    async def resume(self, *, model: str | None = None) -> None:
        await asyncio.wrap_future(self._set_policy(model, paused=False))

    async def set_policy_version(self, version: int, *, model: str | None = None) -> None:
        await asyncio.wrap_future(self._set_policy(model, version))

    def _batches(self, start: StartBatches) -> AsyncBatches:
        return AsyncBatches(start, self.info)

    async def _rollouts(self, order: Order) -> AsyncGenerator[RolloutOutput, None]:
        async with contextlib.aclosing(self._groups(order)) as batches:
            async for outputs in batches:
                for output in outputs:
                    yield output

    async def _groups(self, order: Order) -> AsyncGenerator[list[RolloutOutput], None]:
        waker = AsyncWaker()
        with self._stream(order, await self.info(), waker.wake) as stream:
            while (outputs := stream.take()) is not None:
                if outputs:
                    yield outputs
                else:
                    await waker.wait()
