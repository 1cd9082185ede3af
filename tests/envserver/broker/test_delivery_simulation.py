"""The real scheduler and the real client ledger, over links that drop, repeat and reorder, between restarts.

The workers serve unlike tasksets, and are replaced by reloads.
"""

from collections import Counter, defaultdict

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from envserver import PauseLapsed
from envserver._broker.state import Remember, ToClient, ToWorker
from envserver.protocol import framing
from envserver.protocol import messages as wire
from envserver.protocol.ledger import Ledger
from envserver.protocol.policy import PolicyState
from envserver.protocol.status import Outcome, Vitals
from tests.support.scheduling import catalog, new_scheduler, serve_config

CLIENTS = (b"first", b"second")
ACCEPTED = {
    "from client": framing.Unpacker(wire.FromClient),
    "to client": framing.Unpacker(wire.ToClient),
    "from worker": framing.Unpacker(wire.FromWorker),
    "to worker": framing.Unpacker(wire.ToWorker),
}
MODELS = (None, "a", "b")
FAULTS = (None, Outcome(error="HostError"), Outcome(error="SandboxError", early=True), Outcome(error="ScoringError"))
KINDS = (catalog(["a", "grouped"]), catalog("ab", b=2), catalog("b"))
some = st.integers(0, 1000)


class SimulatedWorker:
    """Follows the worker's side of docs/reference/wire.md. Its result repeats the request, so that a mix-up shows."""

    def __init__(self, name, digest, catalog, generation):
        self.name, self.digest, self.catalog, self.generation = name, digest, catalog, generation
        self.has_stopped = False
        self.epoch = self.seen = 0
        self.jobs = {}
        self.fault = None
        self.capacity = 3
        self.policy, self.models = PolicyState(), {}

    def receive(self, message, payload):
        if isinstance(message, wire.Rejoin):
            if message.epoch != self.epoch:
                self.epoch, self.seen, self.jobs = message.epoch, 0, {}
                self.policy, self.models = PolicyState(), {}
            return wire.Join(self.epoch, self.capacity, self.catalog, self.digest, [], self.generation)
        if isinstance(message, wire.Stop | wire.Refused):
            self.has_stopped = True
        elif message.epoch == self.epoch:
            if isinstance(message, wire.Assign | wire.Beat) and message.policy.revision > self.policy.revision:
                self.policy, self.models = message.policy, message.models
            if isinstance(message, wire.Assign):
                assert message.run.taskset in self.catalog.tasksets
                self.jobs[message.ticket] = payload
            elif isinstance(message, wire.Beat):
                self.seen = message.last_ticket
            else:
                self.jobs = {ticket: job for ticket, job in self.jobs.items() if ticket not in message.tickets}
        return None

    def finish(self, ticket):
        return wire.Finished(self.epoch, ticket, [self.fault or Outcome(1.0)]), b"result of " + self.jobs.pop(ticket)

    def pulse(self):
        return wire.Pulse(self.epoch, self.seen, list(self.jobs), Vitals(), self.policy.revision, [], self.capacity)


class Delivery(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.epoch = 0
        self.holders_file = []
        self.calls_waiting, self.pauses, self.broken_pauses, self.excused = set(), set(), set(), set()
        self.workers, self.workers_started = [], 0
        self.restart_broker()
        self.ledgers = {peer: Ledger() for peer in CLIENTS}
        self.workers += [self.new_worker(kind, None) for kind in KINDS]
        self.in_transit = []
        self.endings = defaultdict(list)
        self.requests = {}
        self.cancelled = {}
        for _ in range(2):
            self.good_second()

    def new_worker(self, kind, generation):
        self.workers_started += 1
        return SimulatedWorker(b"worker-%d" % self.workers_started, self.digest, kind, generation)

    def post(self, direction, peer, message, payload=b""):
        [frames] = framing.pack([(message, payload)])
        self.in_transit.append((direction, peer, frames))

    def collect(self):
        for peer, ledger in self.ledgers.items():
            for letter in ledger.take_outbox():
                self.post("from client", peer, *letter)
        for command in self.scheduler.commands():
            if isinstance(command, ToClient | ToWorker):
                way = "to client" if isinstance(command, ToClient) else "to worker"
                self.post(way, command.peer, command.message, command.payload)
            elif isinstance(command, Remember):
                self.holders_file = command.holders
        state = self.scheduler.state
        self.broken_pauses |= {key for key in self.pauses if not state.models.get(key[1], state.policy).paused}

    def arrive(self, direction, peer, frames):
        [(message, payload)] = ACCEPTED[direction](frames)
        if direction == "from client":
            self.scheduler.from_client(peer, message, payload)
        elif direction == "from worker":
            self.scheduler.from_worker(peer, message, payload)
        elif direction == "to client":
            self.ledgers[peer].receive(message, payload)
        elif worker := next((worker for worker in self.workers if worker.name == peer), None):
            if answer := worker.receive(message, payload):
                self.post("from worker", peer, answer)
            if worker.has_stopped:
                self.end_worker(worker, noticed=True)
        else:
            self.scheduler.worker_unreachable(peer)
        self.collect()

    @rule(peer=st.sampled_from(CLIENTS), taskset=st.sampled_from("ab"), n=st.integers(1, 4), count=st.integers(1, 4))
    def submit(self, peer, taskset, n, count):
        for _ in range(count):
            name = b"request %d" % len(self.requests)

            def recipient(run, ending, name=name):
                self.endings[name].append(ending)

            self.requests[name] = peer, recipient
            self.ledgers[peer].submit(
                wire.Run(0, taskset, 0, f"group {len(self.requests) // 3}", n, priority=n % 2), name, recipient
            )
        self.collect()

    @rule(peer=st.sampled_from(CLIENTS), model=st.sampled_from(MODELS), version=st.none() | st.integers(0, 3))
    def pause_or_resume(self, peer, model, version):
        if (key := (peer, model)) in self.calls_waiting:
            return
        pausing = key not in self.pauses
        self.pauses.discard(key)
        self.calls_waiting.add(key)

        def on_answer(error):
            self.calls_waiting.remove(key)
            assert isinstance(error, PauseLapsed) or key not in self.broken_pauses - self.excused
            self.broken_pauses.discard(key)
            if pausing:
                self.pauses.add(key)
            else:
                self.excused.discard(key)

        self.ledgers[peer].set_policy(on_answer, version, pausing, False, model)
        self.collect()

    @rule(which=some, fault=st.sampled_from(FAULTS))
    def change_a_workers_health(self, which, fault):
        self.workers[which % len(self.workers)].fault = fault

    @rule(which=some, capacity=st.integers(3, 6))
    def change_a_workers_capacity(self, which, capacity):
        self.workers[which % len(self.workers)].capacity = capacity

    @rule(which=some)
    def cancel(self, which):
        if self.requests:
            name = list(self.requests)[which % len(self.requests)]
            peer, recipient = self.requests[name]
            self.ledgers[peer].cancel(recipient)
            self.cancelled.setdefault(name, len(self.endings[name]))
            self.collect()

    @rule(count=st.integers(1, 20))
    def deliver_in_order(self, count):
        for _ in range(count):
            if self.in_transit:
                self.arrive(*self.in_transit.pop(0))

    @rule(which=some, fate=st.sampled_from(["overtakes", "repeats", "is lost"]))
    def disturb(self, which, fate):
        if self.in_transit:
            index = which % len(self.in_transit)
            letter = self.in_transit[index] if fate == "repeats" else self.in_transit.pop(index)
            if fate != "is lost":
                self.arrive(*letter)

    @rule()
    def cut_every_link(self):
        self.in_transit.clear()

    @rule()
    def finish_work(self):
        for worker in self.workers:
            for ticket in list(worker.jobs):
                self.post("from worker", worker.name, *worker.finish(ticket))

    @rule(which=some, noticed=st.booleans())
    def kill_worker(self, which, noticed):
        self.end_worker(self.workers[which % len(self.workers)], noticed)
        self.collect()

    def end_worker(self, worker, noticed):
        """A pool replaces it, unless a reload has retired that pool. Another host's always does."""
        if noticed:
            self.scheduler.worker_exited(worker.name, "it is gone")
        self.workers.remove(worker)
        if worker.generation in (None, self.scheduler.state.generation, self.loading):
            self.workers.append(self.new_worker(worker.catalog, worker.generation))

    @rule(succeeds=st.booleans())
    def begin_or_end_a_reload(self, succeeds):
        generations, joined = self.scheduler.generations, self.scheduler.state.workers
        if self.loading is None:
            self.loading = generations.begin(serve_config())
            self.workers += [self.new_worker(kind, self.loading) for kind in KINDS]
            for _ in range(succeeds):
                self.heartbeat()
                self.deliver_in_order(100)
            return
        has_loaded = all(worker.name in joined for worker in self.workers if worker.generation == self.loading)
        generations.commit(self.loading) if succeeds and has_loaded else generations.abandon(self.loading)
        self.loading = None
        self.collect()

    @rule()
    def restart_broker(self):
        self.epoch, self.loading = self.epoch + 1, None
        self.workers = [worker for worker in self.workers if worker.generation is None]  # its own go with it
        self.scheduler, self.digest = new_scheduler(self.epoch, max_in_flight=8, max_queued=12, client_lease=3)
        self.scheduler.await_holders(self.holders_file)
        # A lapse that the last broker did not live to report may be lost with it.
        self.excused |= self.broken_pauses | self.calls_waiting

    @rule()
    def heartbeat(self):
        self.scheduler.tick(1)
        for ledger in self.ledgers.values():
            ledger.tick(1)
        for worker in self.workers:
            self.post("from worker", worker.name, worker.pulse())
        self.collect()

    @rule()
    def clients_stand_still_past_their_lease(self):
        for _ in range(4):
            self.scheduler.tick(1)
        self.collect()

    def good_second(self):
        self.heartbeat()
        for _ in range(10):
            self.finish_work()
            while self.in_transit:
                self.arrive(*self.in_transit.pop(0))

    @invariant()
    def nothing_ends_twice_or_wrongly(self):
        state = self.scheduler.state
        state.check()
        assert all(len(job.failed_on) <= 2 for client in state.clients.values() for job in client.jobs.values())
        for worker in self.workers:
            if (worker.epoch, worker.policy.revision) == (state.epoch, state.policy.revision):
                assert (worker.policy, worker.models) == (state.policy, state.models)
        for name, endings in self.endings.items():
            assert len(endings) <= self.cancelled.get(name, 1)
            for ending in endings:
                assert ending == b"result of " + name or ending.error.type == "WorkerLost"

    def teardown(self):
        """Once the faults stop, everything ends, and nothing is left anywhere."""
        for worker in self.workers:
            worker.fault = None
        if self.loading:
            self.begin_or_end_a_reload(succeeds=False)
        for _ in range(40):
            self.good_second()
        self.nothing_ends_twice_or_wrongly()
        wanted = self.requests.keys() - self.cancelled.keys()
        assert {name: len(self.endings[name]) for name in wanted} == Counter(wanted)
        state = self.scheduler.state
        assert not (state.clients or state.lanes or state.suspects or state.open or state.request_bytes or state.pinned)
        assert sorted(state.workers) == sorted(worker.name for worker in self.workers)
        assert {worker.generation for worker in state.workers.values()} == {state.generation}
        assert not self.calls_waiting
        paused = {model for _, model in self.pauses}
        for worker in self.workers:
            for model in MODELS:
                assert worker.models.get(model, worker.policy).paused == bool(paused & {None, model})


TestDelivery = Delivery.TestCase
TestDelivery.settings = settings(max_examples=150, stateful_step_count=60)
