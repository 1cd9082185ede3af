"""The broker's logic: events in, commands out. It has no I/O and no clock."""

from envserver._broker import diagnosis
from envserver._broker.board import Board, Command, ToClient
from envserver._broker.client_desk import ClientDesk
from envserver._broker.dispatch import dispatch
from envserver._broker.policy_desk import PolicyDesk
from envserver._broker.tally import Tally
from envserver._broker.worker_desk import WorkerDesk
from envserver._config import ServeConfig
from envserver.protocol import messages as wire
from envserver.protocol.status import Status

_ABOUT_REQUESTS = (wire.Run, wire.Ack, wire.Cancel, wire.Ping)


class Scheduler:
    def __init__(self, config: ServeConfig, epoch: int) -> None:
        self.board = Board(epoch)
        self._tally = Tally()
        self._clients = ClientDesk(self.board, config.broker)
        self._workers = WorkerDesk(self.board, self._tally, config)
        self._policy = PolicyDesk(self.board, config.broker.client_lease)
        self._max_undelivered_bytes = config.broker.max_undelivered_mb << 20

    def from_client(self, peer: bytes, message: wire.FromClient, payload: bytes = b"") -> None:
        if isinstance(message, _ABOUT_REQUESTS):
            self._clients.receive(peer, message, payload)
        elif isinstance(message, wire.GetInfo):
            self.board.commands.append(ToClient(peer, wire.InfoReply(self.board.info)))
        elif isinstance(message, wire.GetStatus):
            self.board.commands.append(ToClient(peer, wire.StatusReply(self.status())))
        else:
            self._policy.receive(peer, message)

    def from_worker(self, peer: bytes, message: wire.FromWorker, payload: bytes = b"") -> None:
        self._workers.receive(peer, message, payload)

    def worker_unreachable(self, peer: bytes) -> None:
        self._workers.unreachable(peer)

    def worker_exited(self, peer: bytes, reason: str) -> None:
        self._workers.lose(peer, reason)

    def tick(self, elapsed: float) -> None:
        self._tally.tick(elapsed)
        elapsed = min(elapsed, 2 * wire.HEARTBEAT)  # a longer gap was the broker standing still, not its peers
        self._clients.tick(elapsed)
        self._policy.tick(elapsed)
        self._workers.tick(elapsed)

    def drain(self) -> None:
        """Starts nothing more. Clients still hold the queued requests, and send them to the next broker."""
        self.board.draining = True

    @property
    def drained(self) -> bool:
        return self.board.draining and not self.board.running and not self.board.undelivered

    def commands(self) -> list[Command]:
        """What to do about the events so far. Asking once per batch of events lets dispatch see all of them."""
        dispatch(self.board, self._max_undelivered_bytes)
        self._policy.confirm()
        commands, self.board.commands = self.board.commands, []
        return commands

    def status(self) -> Status:
        return diagnosis.status(self.board, self._tally)
