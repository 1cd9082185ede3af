"""Parts for driving the scheduler with no sockets."""

from envserver._broker.config import ServeConfig
from envserver._broker.scheduler import Scheduler
from envserver.protocol import messages as wire
from envserver.protocol.catalog import Catalog, Endpoint, TasksetInfo

CATALOG = Catalog(
    {name: TasksetInfo(100, name == "grouped", "default", "subprocess", name) for name in ("a", "b", "grouped")},
    Endpoint("model", token_ids=True),
)


def new_scheduler(epoch=1, **broker_options):
    """Also returns the digest that its workers must show."""
    config = ServeConfig.parse({"taskset": "any", "broker": broker_options})
    return Scheduler(config, epoch), wire.digest(config.for_workers().model_dump_json())
