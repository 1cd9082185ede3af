"""Parts for driving the scheduler with no sockets."""

from collections import Counter

from msgspec.structs import replace

from envserver._broker.config import ServeConfig
from envserver._broker.scheduler import Scheduler
from envserver.protocol import messages as wire
from envserver.protocol.catalog import Catalog, Endpoint, TasksetInfo
from envserver.protocol.status import Outcome, Vitals

CATALOG = Catalog(
    {name: TasksetInfo(100, name == "grouped", "default", "subprocess", name) for name in ("a", "b", "grouped")},
    Endpoint("model", token_ids=True),
)


def serve_config(**broker_options):
    return ServeConfig.parse({"tasksets": dict.fromkeys(CATALOG.tasksets, "any"), "broker": broker_options})


def catalog(tasksets, code="", **concurrency):
    offered = {name: replace(CATALOG.tasksets[name], code=code) for name in tasksets}
    return Catalog(offered, CATALOG.endpoint, concurrency)


def new_scheduler(epoch=1, **broker_options):
    """Also returns the digest that its workers must show."""
    config = serve_config(**broker_options)
    return Scheduler(config, epoch), wire.digest(config.for_workers().to_json())


class Broker:
    def __init__(self, *capacities, **options):
        self.scheduler, self.digest = new_scheduler(**options)
        self.state = self.scheduler.state
        self.ids = Counter()
        self.joined = 0
        for capacity in capacities:
            self.join(capacity)
        self.sent()

    def join(self, capacity, catalog=CATALOG, digest=None, name=None, generation=None):
        name, self.joined = name or b"w%d" % self.joined, self.joined + 1
        self.scheduler.from_worker(name, wire.Join(1, capacity, catalog, digest or self.digest, [], generation))

    def ask(self, count=1, client=b"c", taskset="a", example_id=0, payload=b"", group=None, **fields):
        for _ in range(count):
            run = wire.Run(self.ids[client], taskset, example_id, group or client.decode(), **fields)
            self.ids[client] += 1
            self.scheduler.from_client(client, run, payload)

    def sent(self, kind=object):
        commands = self.scheduler.commands()
        self.state.check()
        return [command for command in commands if isinstance(getattr(command, "message", None), kind)]

    def finish(self, assigned, payload=b"", outcome=None, epoch=1):
        finished = wire.Finished(epoch, assigned.message.ticket, [outcome or Outcome(1.0)])
        self.scheduler.from_worker(assigned.peer, finished, payload)

    def pulse(self, peer=b"w0", capacity=0, **vitals):
        holding = list(self.state.workers[peer].jobs)
        self.scheduler.from_worker(peer, wire.Pulse(1, 0, holding, Vitals(**vitals), capacity=capacity))

    def seconds(self, count):
        for _ in range(count):
            self.scheduler.tick(1)
