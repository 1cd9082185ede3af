"""The gateway's socket. A request is `[id, method, msgpack]`, and an answer `[id, "delta" or "reply", msgpack]`."""

import asyncio
import contextlib
from functools import partial
from typing import Any

import msgspec
import structlog
import zmq

from envserver._broker.binding import bind
from envserver._verifiers.gateway import requests, trace
from envserver._verifiers.gateway.trace import Record
from envserver.protocol.channel import FrameReader
from envserver.protocol.client import AsyncClient
from envserver.protocol.errors import EnvServerError, RequestError, ServerUnavailable

log = structlog.get_logger()

_MOST_OPEN = 32_768
_LARGEST_REQUEST = 1 << 20
_HEALTH_WAIT = 5.0
_LINGER = 2.0

Caller = tuple[bytes, bytes]
"""A connection, and one of its request ids."""


class Gateway:
    def __init__(self, client: AsyncClient, address: str) -> None:
        self.is_draining = False
        self._client = client
        self._open: dict[Caller, asyncio.Task[Record | None]] = {}
        self._socket: zmq.Socket[bytes] = zmq.Context().socket(zmq.ROUTER)
        self._socket.sndhwm = 4 * _MOST_OPEN  # past it, a trainer has stopped reading, and its answers are dropped
        self._socket.maxmsgsize = 16 * _LARGEST_REQUEST  # up to here, an oversized request is told so
        self.address = bind(self._socket, address, "--listen")
        self._reader = FrameReader(self._socket, self._receive)

    def is_idle(self) -> bool:
        return not self._open

    async def close(self) -> None:
        """Answers what is still open, since their client would wait for ever."""
        self.is_draining = True
        while self._open:
            for task in self._open.values():
                task.cancel()
            await asyncio.wait(self._open.values())
        self._reader.close(_LINGER)
        self._socket.context.term()

    def _receive(self, frames: list[bytes]) -> None:
        if len(frames) != 4:
            log.warning("dropped a message that is not [id, method, payload]; is the client verifiers 0.4.0?")
            return
        peer, request_id, method, payload = frames
        caller = peer, request_id
        if caller in self._open:  # a repeat, which the first one's answer serves
            return
        if method != b"cancel" and (self.is_draining or len(self._open) >= _MOST_OPEN):
            if method != b"health":  # whose only way to say no is silence
                reason = "is shutting down" if self.is_draining else f"has {_MOST_OPEN} requests open"
                self._send(caller, b"reply", _failure(f"the gateway {reason}"))
            return
        task = self._open[caller] = asyncio.create_task(self._answer(caller, method, payload))
        task.add_done_callback(partial(self._reply, caller))

    async def _answer(self, caller: Caller, method: bytes, payload: bytes) -> Record | None:
        if len(payload) > _LARGEST_REQUEST:
            raise RequestError("too_large", f"a request may have {_LARGEST_REQUEST} bytes, and this has {len(payload)}")
        match method:
            case b"run":
                return await self._run(caller, msgspec.msgpack.decode(payload, type=requests.RunRequest))
            case b"cancel":
                target = msgspec.msgpack.decode(payload, type=requests.CancelRequest).request_id
                running = self._open.get((caller[0], target.encode()))
                return {"cancelled": bool(running and running.cancel())}
            case b"health":
                return {} if await self._is_healthy() else None  # their client raises on a no, and polls on silence
            case b"describe":
                request = msgspec.msgpack.decode(payload, type=requests.Describe)
                return requests.describe(request, await self._client.info())
        raise RequestError("invalid", f"unknown method {method[:40]!r}")

    async def _is_healthy(self) -> bool:
        with contextlib.suppress(ServerUnavailable, TimeoutError):
            async with asyncio.timeout(_HEALTH_WAIT):
                return (await self._client.status()).state == "serving"
        return False

    async def _run(self, caller: Caller, run: requests.RunRequest) -> Record:
        example, task = requests.example_of(run, await self._client.info()), requests.task_of(run)
        sampling = requests.sampling_of(run)
        rollouts = self._client.rollouts(
            [example.example_id], taskset=example.taskset, model=run.model, sampling=sampling
        )
        async with contextlib.aclosing(rollouts):
            output = await anext(rollouts)
        traces = []
        for delta in trace.deltas(output, task, run.model, run.sampling):
            self._send(caller, b"delta", delta)
            traces.append({"id": delta["trace"], "nodes": len(delta["nodes"]), "calls": len(delta["calls"])})
        return {"head": trace.head(output, task), "traces": traces}

    def _reply(self, caller: Caller, task: asyncio.Task[Record | None]) -> None:
        del self._open[caller]
        if task.cancelled():
            self._send(caller, b"reply", _failure("Cancelled: by the trainer, or because the gateway shut down"))
        elif error := task.exception():
            expected = isinstance(error, EnvServerError | msgspec.DecodeError)
            log.warning("a request failed", error=str(error), exc_info=None if expected else error)
            self._send(caller, b"reply", _failure(f"{type(error).__name__}: {error}"))
        elif (answer := task.result()) is not None:
            self._send(caller, b"reply", {"success": True} | answer)

    def _send(self, caller: Caller, kind: bytes, body: Any) -> None:
        self._socket.send_multipart([*caller, kind, msgspec.msgpack.encode(body)], zmq.DONTWAIT)
        self._reader.recheck()


def _failure(message: str) -> Record:
    return {"success": False, "error": message}
