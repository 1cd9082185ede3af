"""The settings of `envserver serve`."""

import ipaddress
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from envserver.protocol.dialer import normalize
from envserver.protocol.messages import DEFAULT_ADDRESS
from envserver.workers.config import RolloutConfig, TasksetChoice
from envserver.workers.options import Options

Address = Annotated[str, AfterValidator(normalize)]
Folder = Annotated[Path, AfterValidator(Path.expanduser)]
"""No shell expands `~` in a TOML file, or after `--flag=`."""


class BrokerOptions(Options):
    max_in_flight: PositiveInt = 32_768
    """Rollouts that one client may have open."""
    max_queued: PositiveInt = 131_072
    """Open rollouts of all clients together. Past it, only clients below an even share are admitted."""
    max_queued_mb: PositiveInt = 1024
    """The same limit, for the bytes of those requests."""
    max_undelivered_mb: PositiveInt = 256
    """A client with this much of its results unacknowledged gets no more started."""
    max_clients: PositiveInt = 1024
    """Clients with open requests."""
    client_lease: float = Field(30, ge=2)
    """Seconds of silence after which a client's rollouts are cancelled. It sends them again if it returns."""
    poison_limit: PositiveInt = 3
    """Workers that a request may take down, running alone, before it ends as a WorkerLost error."""
    max_reruns: NonNegativeInt = 2
    """Times that a request runs again, on another worker, after a HostError or a fault before its first model call."""
    drain_wait: NonNegativeFloat = 600
    """Seconds that running rollouts get to finish after SIGTERM."""
    idle_worker_wait: NonNegativeFloat = 60
    """Seconds of spare capacity after which a worker above --workers is retired."""


class ServeConfig(RolloutConfig):
    taskset: TasksetChoice | None = None
    """What to serve: an installed name (see `envserver list`), a module or a .py file."""
    workers: NonNegativeInt = 2
    """Worker processes on this host. With 0, only remote workers serve."""
    max_workers: PositiveInt | None = None
    """Let the pool grow up to this many while requests wait."""
    bind: Address = DEFAULT_ADDRESS
    """Where trainers connect. Port 0 picks a free one."""
    worker_bind: Address | None = None
    """Where `envserver worker` connects."""
    metrics_bind: Address | None = None
    """HOST:PORT for /metrics, /healthz and /readyz."""
    keys: Folder | None = None
    """A folder made by `envserver keys`. Both sockets then encrypt, and admit only its allow-lists."""
    insecure: bool = False
    """Allow an address other than loopback without keys."""
    record: Folder | None = None
    """Save the rollouts that trainers get in this folder, for `envserver view`. A restarted server adds to it."""
    record_share: float = Field(1, ge=0, le=1)
    """The share of groups to record. Failed rollouts are recorded whatever their group."""
    record_max_mb: float = Field(10_240, gt=0, le=2**40)
    """The most that the recording may hold. The last tenth is kept for failures."""
    broker: BrokerOptions = Field(default_factory=BrokerOptions)

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        if self.taskset and self.tasksets:
            raise ValueError("give either --taskset or --tasksets.NAME, not both")
        if not self.tasksets and not (self.taskset and self.taskset.name):
            raise ValueError("name a taskset with --taskset; `envserver list` shows the installed ones")
        if self.max_workers is not None and self.max_workers < self.workers:
            raise ValueError(f"--max-workers is below --workers ({self.workers})")
        if not self.workers and not self.worker_bind:
            raise ValueError("--workers 0 needs --worker-bind, or no worker could ever join")
        if self.worker_bind and not is_local(self.worker_bind) and not self.inference_url:
            raise ValueError("workers on other hosts cannot reach the embedded model; give --inference-url")
        for address in filter(None, (self.bind, self.worker_bind)):
            if not (is_local(address) or self.keys or self.insecure):
                raise ValueError(f"{address} is not loopback: give --keys DIR (see `envserver keys`), or --insecure")
        return self

    def for_workers(self) -> RolloutConfig:
        named = {_label(self.taskset.name): self.taskset} if self.taskset else self.tasksets
        tasksets = {label: choice.model_copy(update={"name": choice.name or label}) for label, choice in named.items()}
        values = {name: getattr(self, name) for name in RolloutConfig.model_fields}
        return RolloutConfig(**values | {"tasksets": tasksets})


def is_local(address: str) -> bool:
    host = address.removeprefix("tcp://").rpartition(":")[0].strip("[]")
    try:
        return address.startswith("ipc://") or host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _label(name: str) -> str:
    """Returns the name that requests use for a taskset: `tasks/sums.py:Sums` is `sums`."""
    return Path(name.partition(":")[0]).name.removesuffix(".py")
