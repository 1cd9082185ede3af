"""The broker's sockets and its clock. It decides nothing: events go to the scheduler, and commands come back."""

import asyncio
import secrets
import time
from collections.abc import Callable

import structlog
import zmq

from envserver._broker.access import Authenticator
from envserver._broker.binding import bind
from envserver._broker.config import ServeConfig
from envserver._broker.holders_file import HoldersFile
from envserver._broker.scheduler import Scheduler
from envserver._broker.state import Ended, Notice, Remember, ToClient, ToWorker
from envserver.protocol import messages as wire
from envserver.protocol.channel import Channel
from envserver.protocol.errors import RequestError

log = structlog.get_logger()

_LARGEST_CLIENT_FRAME = 4 * wire.MAX_REQUEST_BYTES
"""Up to here an oversized request is told so. Past it, libzmq hangs up without a word."""


class Shell:
    def __init__(self, config: ServeConfig, pool_address: str, on_evict: Callable[[bytes], None]) -> None:
        self.scheduler = Scheduler(config, epoch=1 + secrets.randbits(52))
        self.on_ended: Callable[[wire.Run, bytes, bytes | wire.Failed, bool], None] = lambda *_: None
        self._on_evict = on_evict
        self._loop = asyncio.get_running_loop()
        self._acting = False
        self._context = zmq.Context()
        self._authenticator: Authenticator | None = None
        try:
            self._authenticator = Authenticator(self._context, config.keys) if config.keys else None
            clients, workers = self._client_socket(), self._worker_socket(config.worker.dead_after)
            self.address = self._listen(clients, config.bind, "clients", "--bind")
            bind(workers, pool_address, "the pool")  # in a private folder, and bound before any keys apply
            remote = config.worker_bind
            self.worker_address = self._listen(workers, remote, "workers", "--worker-bind") if remote else None
        except BaseException:
            if self._authenticator:
                self._authenticator.close()
            self._context.destroy(linger=0)
            raise
        self._clients = Channel[wire.FromClient](clients, wire.FromClient, self._from_client, self._refuse_client)
        self._workers = Channel[wire.FromWorker](
            workers,
            wire.FromWorker,
            self._from_worker,
            self._refuse_worker,
            self.scheduler.worker_unreachable,
            forwards=True,
        )
        self._holders_file = HoldersFile(self.address)
        if (holders := self._holders_file.read()) and not config.bind.endswith(":0"):
            log.info("model calls wait for the last broker's trainers", at_most=config.broker.client_lease)
            self.scheduler.await_holders(holders)
        self._timer = self._loop.call_later(wire.HEARTBEAT, self._tick, time.monotonic())

    def worker_exited(self, peer: bytes, reason: str) -> None:
        self.scheduler.worker_exited(peer, reason)
        self._act_soon()

    def close(self) -> None:
        self._timer.cancel()
        self._clients.close(linger=1)
        self._workers.close()
        if self._authenticator:
            self._authenticator.close()
        self._context.term()

    def _router(self) -> zmq.Socket[bytes]:
        socket = self._context.socket(zmq.ROUTER)
        socket.router_mandatory = 1  # or it drops messages silently
        socket.router_handover = 1  # or a peer that reconnects is ignored
        socket.backlog = 1024
        return socket

    def _client_socket(self) -> zmq.Socket[bytes]:
        socket = self._router()
        socket.maxmsgsize = _LARGEST_CLIENT_FRAME
        socket.rcvhwm = 64
        socket.tcp_keepalive = 1
        return socket

    def _worker_socket(self, dead_after: float) -> zmq.Socket[bytes]:
        socket = self._router()
        socket.rcvhwm = 0  # bounded by the credits; at a limit, heartbeats would stall and cut a healthy link
        # libzmq's own thread answers these, so they go on while a worker holds the GIL, and stop when it is frozen.
        socket.heartbeat_ivl = int(dead_after * 1000 / 8)
        socket.heartbeat_timeout = int(dead_after * 1000 * 3 / 8)
        return socket

    def _listen(self, socket: zmq.Socket[bytes], address: str, allow_list: str, flag: str) -> str:
        if self._authenticator:
            self._authenticator.guard(socket, allow_list)
        return bind(socket, address, flag)

    def _from_client(self, peer: bytes, message: wire.FromClient, payload: bytes) -> None:
        self.scheduler.from_client(peer, message, payload)
        self._act_soon()

    def _from_worker(self, peer: bytes, message: wire.FromWorker, payload: bytes) -> None:
        self.scheduler.from_worker(peer, message, payload)
        self._act_soon()

    def _refuse_client(self, peer: bytes, error: RequestError) -> None:
        self._clients.send(wire.Refused(error.code, error.message), peer=peer)

    def _refuse_worker(self, peer: bytes, error: RequestError) -> None:
        self._workers.send(wire.Refused(error.code, f"{error.message} (this address is for workers)"), peer=peer)

    def _tick(self, previous: float) -> None:
        now = time.monotonic()
        self._timer = self._loop.call_later(wire.HEARTBEAT, self._tick, now)
        self.scheduler.tick(now - previous)
        self._holders_file.keep_fresh()
        self._act_soon()

    def _act_soon(self) -> None:
        if not self._acting:
            self._acting = True
            self._loop.call_soon(self._act)

    def _act(self) -> None:
        self._acting = False
        for command in self.scheduler.commands():
            if isinstance(command, ToClient):
                self._clients.send(command.message, command.payload, command.peer)
            elif isinstance(command, ToWorker):
                self._workers.send(command.message, command.payload, command.peer)
            elif isinstance(command, Ended):
                self.on_ended(command.run, command.request, command.result, command.failed)
            elif isinstance(command, Remember):
                self._holders_file.write(command.holders)
            elif isinstance(command, Notice):
                problem = command.problem
                if command.is_over:
                    log.info("a problem is over", kind=problem.kind, name=problem.name)
                else:
                    log.warning("found a problem", kind=problem.kind, name=problem.name, reason=problem.reason)
            else:
                log.warning("gave a worker up", worker=command.peer.decode(errors="replace"), reason=command.reason)
                self._on_evict(command.peer)
