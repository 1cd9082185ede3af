"""The broker's answers to clients: admission, acknowledgement, cancellation and leases."""

from envserver._broker.config import BrokerOptions
from envserver._broker.state import BrokerState, Caller, ToClient
from envserver.protocol import messages as wire


class ClientHandler:
    def __init__(self, state: BrokerState, options: BrokerOptions) -> None:
        self._state = state
        self._options = options

    def receive(self, peer: bytes, message: wire.Run | wire.Ack | wire.Cancel | wire.Ping, payload: bytes) -> None:
        caller = self._state.callers.get(peer) or Caller(peer)
        caller.silent_for = 0.0
        if isinstance(message, wire.Run):
            self._admit(caller, message, payload)
        elif isinstance(message, wire.Ping):
            self._reconcile(caller, message)
        else:
            for id_ in message.ids:
                if job := caller.jobs.get(id_):
                    self._state.forget(job)

    def tick(self, elapsed: float) -> None:
        for caller in list(self._state.callers.values()):
            caller.silent_for += elapsed
            if caller.silent_for > self._options.client_lease:
                for job in list(caller.jobs.values()):
                    self._state.forget(job)

    def _admit(self, caller: Caller, run: wire.Run, payload: bytes) -> None:
        state = self._state
        if run.id in caller.jobs:
            return
        if error := wire.size_refusal(payload) or (state.info and wire.run_refusal(state.info, run)):
            state.commands.append(ToClient(caller.peer, wire.Refused(error.code, error.message, run.id)))
            return
        room, limit = self._room(caller)
        if run.n > room:
            state.commands.append(ToClient(caller.peer, wire.Refused("busy", limit, run.id)))
        else:
            state.accept(caller.peer, run, payload)

    def _room(self, caller: Caller) -> tuple[int, str]:
        """How many more rollouts this client may open, and what sets that limit."""
        state, options = self._state, self._options
        if state.info is None or state.draining:
            return 0, "the server is draining" if state.draining else "the server is starting"
        room = options.max_in_flight - caller.open
        if not caller.jobs:  # a newcomer always gets a request in, so a full queue cannot shut it out
            if len(state.callers) >= options.max_clients:
                return 0, "too many clients have open requests (broker.max-clients)"
            return room, ""
        shares, most_bytes = len(state.callers), options.max_queued_mb << 20
        if state.request_bytes >= most_bytes and caller.request_bytes >= most_bytes // shares:
            return 0, "the queue is full (broker.max-queued-mb)"
        shared_room = max(options.max_queued - state.open, options.max_queued // shares - caller.open)
        if shared_room < room:
            return shared_room, "the queue is full (broker.max-queued)"
        return room, "this client has too many rollouts open (broker.max-in-flight)"

    def _reconcile(self, caller: Caller, ping: wire.Ping) -> None:
        state, still_open = self._state, set(ping.open)
        seen = ping.seen if ping.epoch == state.epoch else 0
        for id_, job in list(caller.jobs.items()):
            if id_ not in still_open:
                if id_ < ping.next_id:
                    state.forget(job)
            elif job.ending and job.sent_at < seen:
                state.deliver(job)
        missing = [id_ for id_ in ping.open if id_ not in caller.jobs][: max(0, self._room(caller)[0])]
        state.mark += 1
        pong = wire.Pong(state.epoch, state.mark, state.capacity, missing, state.policy.version)
        state.commands.append(ToClient(caller.peer, pong))
