"""Every message between clients, the broker and workers. docs/reference/wire.md specifies them.

Any message may be lost. Each link heals by itself, because once a second one side lists what it is waiting for, and
the other answers for what it does not have.
"""

import hashlib
from typing import Annotated, ClassVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from envserver.protocol.catalog import Catalog, Endpoint, TasksetInfo
from envserver.protocol.errors import RequestError
from envserver.protocol.output import RolloutError, RolloutOutput
from envserver.protocol.policy import Holder, ModelName, PolicyState, Version
from envserver.protocol.status import Outcome, RunningRollout, Status, Vitals

VERSION = 1
DEFAULT_ADDRESS = "tcp://127.0.0.1:5000"
HEARTBEAT = 1.0
"""Seconds between heartbeats, on every link."""
MAX_REQUEST_BYTES = 16 << 20
MAX_RESULT_BYTES = 512 << 20
MAX_NESTING = 64
MAX_N = 1024

_Id = Annotated[int, Meta(ge=0, le=2**62)]
_Integer = Annotated[int, Meta(ge=-(2**62), le=2**62)]
_Name = Annotated[str, Meta(max_length=256)]


class WireMessage(Struct, tag=str.lower, omit_defaults=True, gc=False):
    has_payload: ClassVar[bool] = False
    """Whether the message takes the next payload frame of its envelope."""


class ServerInfo(Struct, frozen=True):
    """Describes a server: its protocol version, its tasksets and its inference server."""

    version: int
    tasksets: dict[str, TasksetInfo]
    endpoint: Endpoint
    max_in_flight: int
    """Most rollouts that one client may have open."""
    features: tuple[str, ...] = ()
    """What it can do beyond the first release."""


def digest(config: str) -> str:
    return hashlib.sha256(config.encode()).hexdigest()


def run_refusal(info: ServerInfo, run: "Run") -> RequestError | None:
    """Returns the error for a request that this server can never run. The client checks, and the broker again."""
    taskset = info.tasksets.get(run.taskset)
    if taskset is None:
        known = ", ".join(info.tasksets)
        return RequestError("unknown_taskset", f"unknown taskset {run.taskset!r}; the server has {known}")
    if not 1 <= run.n <= MAX_N or run.n > info.max_in_flight:
        return RequestError("bad_n", f"n is {run.n}, and must be from 1 to {min(MAX_N, info.max_in_flight)}")
    if taskset.scores_groups and run.n < 2:
        return RequestError("bad_n", f"{run.taskset} has group rewards, so n must be at least 2")
    if not run.inline and run.fingerprint not in (None, taskset.fingerprint):
        return RequestError("tasks_changed", f"the server has restarted or reloaded with other tasks in {run.taskset}")
    if not run.inline and not 0 <= run.example_id < taskset.size:
        message = f"unknown example {run.example_id}; {run.taskset} has {taskset.size}, numbered from 0"
        return RequestError("unknown_example", message)
    return None


def deadline_error(timeout: float, where: str, stage: str = "delivery") -> RolloutError:
    return RolloutError("DeadlineExceeded", f"no result within {timeout:g} s; {where}", stage)


def size_refusal(payload: bytes) -> RequestError | None:
    if len(payload) <= MAX_REQUEST_BYTES:
        return None
    return RequestError("too_large", f"the request is {len(payload):,} bytes, and the limit is {MAX_REQUEST_BYTES:,}")


# A client to the broker


class Run(WireMessage):
    """Asks for rollouts `first` to `first + n - 1` of a group. The payload is a `RunSpec`."""

    has_payload = True
    id: _Id
    """Counts up from 0 for each client. Sending a request again is harmless."""
    taskset: _Name
    example_id: _Integer
    group: _Name
    n: _Integer = 1
    first: _Id = 0
    priority: _Integer = 0
    inline: bool = False
    """The payload carries the task, and `example_id` only labels it."""
    fingerprint: _Name | None = None
    """The taskset's fingerprint as the client knows it. After a restart, the same id may name another example."""
    reads: tuple[_Name, ...] = ()
    """The features of results that the client knows. Every request says so, since a restarted broker remembers none."""

    def blank_outputs(self, attempt: int) -> list[RolloutOutput]:
        return [
            RolloutOutput(
                rollout_id=f"{self.group}-{index}",
                group_id=self.group,
                example_id=self.example_id,
                task=self.taskset,
                attempt=attempt,
            )
            for index in range(self.first, self.first + self.n)
        ]

    def failed_outputs(self, attempt: int, error: RolloutError) -> list[RolloutOutput]:
        return [replace(output, errors=[error]) for output in self.blank_outputs(attempt)]


class Ack(WireMessage):
    """These results arrived, so the broker may forget them."""

    ids: list[_Id]


class Cancel(WireMessage):
    ids: list[_Id]
    overdue: list[tuple[_Id, float]] = []
    """Requests that have met their timeout, each with its seconds. They are to end now, with what they have."""


class Ping(WireMessage):
    """Renews the client's lease. Any request below `next_id` that is not in `open` is dropped."""

    open: list[_Id] = []
    next_id: _Id = 0
    epoch: _Id = 0
    seen: _Id = 0
    """`epoch` and `mark` of the latest `Pong`. A result sent before it, and still open, was lost."""
    holders: Annotated[list[Holder], Meta(max_length=1 << 16)] = []
    """From that `Pong` too, so that a restarted broker knows whom to wait for."""


class SetPolicy(WireMessage):
    """Sets the policy version and the pause.

    It is repeated with every heartbeat and before any requests, so that a restarted broker learns it first.
    """

    revision: _Id
    version: Version | None = None
    """None leaves it as it is."""
    paused: bool = False
    drain: bool = False
    """Confirm only once no model call is open."""
    model: ModelName | None = None
    """None is the whole server."""
    updates: _Id = 0
    """Counts the times that the client has set `version`, since the same number may name new weights."""
    restores: bool = False
    """A broker has confirmed this version before, so it must not replace one that was set since."""
    paused_in: _Id = 0
    """The epoch in which the client's pause was last confirmed, until its end is confirmed too."""
    leaving: bool = False


class GetInfo(WireMessage, frozen=True):  # type: ignore[misc]
    pass


class GetStatus(WireMessage, frozen=True):  # type: ignore[misc]
    pass


class GetRunning(WireMessage, frozen=True):  # type: ignore[misc]
    """Asks where the running rollouts are, or for one of them with its conversation."""

    rollout: Annotated[str, Meta(max_length=512)] | None = None


# The broker to a client


class Result(WireMessage):
    """Delivers a request's rollouts. The payload is a list of `RolloutOutput`."""

    has_payload = True
    id: _Id


class Failed(WireMessage):
    """Reports a request that ended without a result from any worker."""

    id: _Id
    attempt: int
    error: RolloutError


class Refused(WireMessage):
    """Refuses one request or, with no `id`, the peer."""

    code: str
    message: str
    id: _Id | None = None


class Pong(WireMessage):
    """Answers a `Ping`, and asks for the requests that were lost."""

    epoch: _Id
    mark: _Id
    capacity: int
    """Rollouts that the pool can run at once."""
    missing: list[_Id] = []
    """Open requests that the broker does not have, and has room for."""
    policy_version: Version = 0
    versions: dict[str, Version] = {}
    """Of the models that have their own."""
    holders: list[Holder] = []


class PolicySet(WireMessage):
    """Every worker now obeys that `SetPolicy`."""

    revision: _Id
    model: str | None = None
    epoch: _Id = 0
    lapse: _Id = 0
    """If not 0, a pause of this client has lapsed. Each lapse has its own number."""


class InfoReply(WireMessage):
    info: ServerInfo | None = None
    """None while the first worker is loading."""


class StatusReply(WireMessage):
    status: Status


class RunningReply(WireMessage):
    """Answers `GetRunning`, oldest first."""

    rollouts: list[RunningRollout]
    rollout: str | None = None


# A worker to the broker


class Hello(WireMessage):
    """Asks for the configuration."""

    generation: _Id | None = None
    """Which reload the worker was started for. None, from another host, is whichever is serving."""


class Join(WireMessage):
    """Offers a worker that has loaded its tasksets to the pool."""

    epoch: _Id
    capacity: Annotated[int, Meta(ge=1)]
    catalog: Catalog
    config_digest: str
    holders: list[Holder] = []
    """From the latest `Beat`, which may be an earlier broker's."""
    generation: _Id | None = None


class Pulse(WireMessage):
    """A worker's heartbeat. A ticket up to `seen` that is not in `holding` was lost, in one direction or the other."""

    epoch: _Id
    seen: _Id
    holding: list[_Id]
    vitals: Vitals
    policy_seen: _Id = 0
    """The revision of the policy that the worker obeys."""
    generating: list[str] = []
    """The models to which it has calls open."""
    capacity: _Id = 0
    """The rollouts that it takes now. 0 leaves that as it was."""


class Finished(WireMessage):
    """Returns a job's rollouts. The payload is a list of `RolloutOutput`, and `outcomes` sums it up for metrics."""

    has_payload = True
    epoch: _Id
    ticket: _Id
    outcomes: list[Outcome]


class Inspected(WireMessage):
    """Answers `Inspect`."""

    epoch: _Id
    inquiry: _Id
    rollouts: list[RunningRollout]


# The broker to a worker


class Welcome(WireMessage):
    """Answers `Hello`."""

    config: str
    """The workers' configuration, as JSON."""
    endpoint: Endpoint | None = None


class Rejoin(WireMessage):
    """The broker does not know this worker. Work from another epoch is to be dropped."""

    epoch: _Id


class Beat(WireMessage):
    """The broker's heartbeat to a worker."""

    epoch: _Id
    last_ticket: _Id
    policy: PolicyState = PolicyState()
    models: dict[str, PolicyState] = {}
    """The models whose state is not `policy`. Its revision counts their changes too."""
    holders: list[Holder] = []


class Assign(WireMessage):
    """Starts one attempt at a request, under a ticket of its own. The payload is the client's."""

    has_payload = True
    epoch: _Id
    ticket: _Id
    attempt: int
    run: Run
    policy: PolicyState = PolicyState()
    models: dict[str, PolicyState] = {}
    """As in `Beat`, but left out once the worker has reported that it obeys this revision."""


class Abort(WireMessage):
    """Cancels these attempts."""

    epoch: _Id
    tickets: list[_Id]


class Expire(WireMessage):
    """Ends an attempt that has met its trainer's timeout. The worker returns the turns that it has."""

    epoch: _Id
    ticket: _Id
    timeout: float


class Inspect(WireMessage):
    """Passes a `GetRunning` on."""

    epoch: _Id
    inquiry: _Id
    rollout: str | None = None


class Stop(WireMessage):
    """The worker has no work left with the broker, and is to exit."""


FromClient = Run | Ack | Cancel | Ping | SetPolicy | GetInfo | GetStatus | GetRunning
ToClient = Result | Failed | Refused | Pong | PolicySet | InfoReply | StatusReply | RunningReply
FromWorker = Hello | Join | Pulse | Finished | Inspected
ToWorker = Welcome | Rejoin | Beat | Assign | Abort | Expire | Inspect | Stop | Refused
