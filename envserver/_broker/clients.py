"""Handles clients' messages: admission, acknowledgement, cancellation and leases."""

from envserver._broker.config import BrokerOptions
from envserver._broker.state import BrokerState, ClientState, ToClient
from envserver.protocol import features
from envserver.protocol import messages as wire
from envserver.protocol.errors import RequestError


class ClientHandler:
    def __init__(self, state: BrokerState, options: BrokerOptions) -> None:
        self._state = state
        self._options = options

    def receive(self, peer: bytes, message: wire.Ack | wire.Cancel | wire.Ping) -> None:
        client = self._state.clients.get(peer) or ClientState(peer)
        client.silent_for = 0.0
        if isinstance(message, wire.Ping):
            self._reconcile(client, message)
        else:
            for id_ in message.ids:
                if job := client.jobs.get(id_):
                    self._state.forget(job)

    def tick(self, elapsed: float) -> None:
        for client in list(self._state.clients.values()):
            client.silent_for += elapsed
            if client.silent_for > self._options.client_lease:
                for job in list(client.jobs.values()):
                    self._state.forget(job)

    def admit(self, peer: bytes, run: wire.Run, payload: bytes) -> None:
        state = self._state
        client = state.clients.get(peer) or ClientState(peer)
        client.silent_for = 0.0
        if run.id in client.jobs:
            return
        if run.taskset in state.unloaded:
            state.commands.append(ToClient(client.peer, wire.Refused("busy", "no worker has loaded it yet", run.id)))
            return
        if error := wire.size_refusal(payload) or (state.info and refusal(state.info, run)):
            state.commands.append(ToClient(client.peer, wire.Refused(error.code, error.message, run.id)))
            return
        room, limit = self._room(client)
        if run.n > room:
            state.commands.append(ToClient(client.peer, wire.Refused("busy", limit, run.id)))
        else:
            state.accept(client.peer, run, payload)

    def _room(self, client: ClientState) -> tuple[int, str]:
        """Returns how many more rollouts this client may open, and what sets that limit."""
        state, options = self._state, self._options
        if state.info is None or state.draining:
            return 0, "the server is draining" if state.draining else "the server is starting"
        room = options.max_in_flight - client.open
        if not client.jobs:  # a newcomer always gets a request in, so a full queue cannot shut it out
            if len(state.clients) >= options.max_clients:
                return 0, "too many clients have open requests (broker.max-clients)"
            return room, ""
        shares, most_bytes = len(state.clients), options.max_queued_mb << 20
        if state.request_bytes >= most_bytes and client.request_bytes >= most_bytes // shares:
            return 0, "the queue is full (broker.max-queued-mb)"
        free, own_share = options.max_queued - state.open, options.max_queued // shares - client.open
        if free < room and own_share < room:
            return max(free, own_share), "the queue is full (broker.max-queued)"
        return room, "this client has too many rollouts open (broker.max-in-flight)"

    def _reconcile(self, client: ClientState, ping: wire.Ping) -> None:
        state, still_open = self._state, set(ping.open)
        seen = ping.seen if ping.epoch == state.epoch else 0
        for id_, job in list(client.jobs.items()):
            if id_ not in still_open:
                if id_ < ping.next_id:
                    state.forget(job)
            elif job.ending and job.sent_at < seen:
                state.deliver(job)
        missing = [id_ for id_ in ping.open if id_ not in client.jobs][: max(0, self._room(client)[0])]
        state.mark += 1
        pong = wire.Pong(
            state.epoch, state.mark, state.capacity, missing, state.policy.version, state.versions, state.holders
        )
        state.commands.append(ToClient(client.peer, pong))


def refusal(info: wire.ServerInfo, run: wire.Run) -> RequestError | None:
    return wire.run_refusal(info, run) or features.client_refusal(
        run.taskset, info.tasksets[run.taskset].needs, run.reads
    )
