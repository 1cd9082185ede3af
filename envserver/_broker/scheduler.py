"""The broker's logic: events in, commands out. It has no I/O and no clock."""

from collections.abc import Callable

from msgspec.structs import replace

from envserver._broker import diagnosis, health, problems
from envserver._broker.clients import ClientHandler
from envserver._broker.config import ServeConfig
from envserver._broker.dispatch import Dispatcher
from envserver._broker.generations import Generations
from envserver._broker.inquiries import Inquiries
from envserver._broker.policy import PolicyHandler
from envserver._broker.state import BrokerState, Command, Notice, ToClient
from envserver._broker.tally import Tally
from envserver._broker.workers import WorkerHandler
from envserver.protocol import messages as wire
from envserver.protocol.policy import Holder
from envserver.protocol.status import Problem, RecordingStatus, Status

_ABOUT_REQUESTS = (wire.Ack, wire.Cancel, wire.Ping)


class Scheduler:
    def __init__(self, config: ServeConfig, epoch: int) -> None:
        self.state = BrokerState(epoch)
        self.recording: RecordingStatus | None = None
        """Kept up to date by the recorder's feed."""
        self.generations = Generations(self.state, config)
        self.pool_problems: Callable[[], list[Problem]] = list
        """Lists what is wrong with this host's worker processes."""
        self._tally = Tally()
        self._clients = ClientHandler(self.state, config.broker)
        self._workers = WorkerHandler(self.state, self._tally, self.generations, config)
        self._policy = PolicyHandler(self.state, config.broker.client_lease, bool(config.worker_bind))
        self._inquiries = Inquiries(self.state)
        self._dispatcher = Dispatcher(self.state, config.broker.max_undelivered_mb << 20)
        self._reported: dict[tuple[str, str], Problem] = {}

    def from_client(self, peer: bytes, message: wire.FromClient, payload: bytes = b"") -> None:
        if isinstance(message, wire.Run):
            self._clients.admit(peer, message, payload)
        elif isinstance(message, _ABOUT_REQUESTS):
            if isinstance(message, wire.Ping) and message.epoch != self.state.epoch:
                self.await_holders(message.holders)
            elif isinstance(message, wire.Cancel):
                for id_, timeout in message.overdue:
                    self._workers.expire(peer, id_, timeout)
            self._clients.receive(peer, message)
        elif isinstance(message, wire.GetInfo):
            self.state.commands.append(ToClient(peer, wire.InfoReply(self.state.info)))
        elif isinstance(message, wire.GetStatus):
            self.state.commands.append(ToClient(peer, wire.StatusReply(self.status())))
        elif isinstance(message, wire.GetRunning):
            self._inquiries.ask(peer, message.rollout)
        else:
            self._policy.receive(peer, message)

    def from_worker(self, peer: bytes, message: wire.FromWorker, payload: bytes = b"") -> None:
        if isinstance(message, wire.Finished):
            self._workers.finished(peer, message, payload)
            return
        if isinstance(message, wire.Join):
            self.await_holders(message.holders)
        elif isinstance(message, wire.Inspected):
            self._inquiries.receive(peer, message)
        self._workers.receive(peer, message)

    def await_holders(self, holders: list[Holder]) -> None:
        """Takes word of an earlier broker's holders, from a client, a worker or the file that it left."""
        self._policy.await_holders(holders)

    def worker_unreachable(self, peer: bytes) -> None:
        self._workers.unreachable(peer)

    def worker_exited(self, peer: bytes, reason: str) -> None:
        self._workers.lose(peer, reason)

    def tick(self, elapsed: float) -> None:
        self._tally.tick(elapsed)
        elapsed = min(elapsed, 2 * wire.HEARTBEAT)  # a longer gap was the broker standing still, not its peers
        self.state.now += elapsed
        self._clients.tick(elapsed)
        self._policy.tick(elapsed)
        self._workers.tick(elapsed)
        self.generations.tick()
        self._inquiries.tick()
        health.forget_cured(self.state)
        self._report_problems()

    def _problems(self) -> list[Problem]:
        return [*problems.find(self.state, self._tally), *self._workers.refusals(), *self.pool_problems()]

    def _report_problems(self) -> None:
        before = self._reported
        self._reported = now = {(found.kind, found.name): found for found in self._problems()}
        self.state.commands += [Notice(problem) for part, problem in now.items() if part not in before]
        self.state.commands += [Notice(problem, is_over=True) for part, problem in before.items() if part not in now]

    def drain(self) -> None:
        """Starts nothing more. Clients still hold the queued requests, and send them to the next broker."""
        self.state.draining = True

    @property
    def drained(self) -> bool:
        return self.state.draining and not self.state.running and not self.state.undelivered

    def commands(self) -> list[Command]:
        """Returns the commands for the events so far. Call it once per batch of events, so dispatch sees them all."""
        self._dispatcher.dispatch()
        self._policy.confirm()
        commands, self.state.commands = self.state.commands, []
        return commands

    def status(self) -> Status:
        status = diagnosis.status(self.state, self._tally)
        return replace(status, problems=self._problems(), recording=self.recording, reloads=self.generations.reloads)
