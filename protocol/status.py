"""Defines the status that a server reports to `Client.status`, `envserver status` and /metrics."""

from msgspec import Struct

from envserver.protocol.policy import PolicyState


class Outcome(Struct, array_like=True, gc=False):
    """The figures of one rollout that feed the metrics."""

    reward: float | None = None
    error: str | None = None
    truncated: bool = False
    sampled_tokens: int = 0
    setup: float = 0.0
    model: float = 0.0
    harness: float = 0.0
    """Seconds of the run stage that were not spent waiting for the model."""
    finalize: float = 0.0
    score: float = 0.0
    early: bool = False
    """It failed before its first model call."""
    message: str = ""
    """The start of the error's message."""
    floored: str | None = None
    """The type of the error, if the rollout got the floor reward for it."""


STAGES = ("setup", "model", "harness", "finalize", "score")


class Vitals(Struct):
    loop_lag: float = 0.0
    """Seconds by which the event loop was late, at worst, since the previous heartbeat."""
    cpu: float = 0.0
    """Share of one core."""
    memory_mb: float = 0.0
    model_calls: int = 0
    paused: bool = False
    """Whether the worker's inference server is down."""
    leaving: bool = False
    sick_replicas: dict[str, str] = {}
    """What is wrong with each inference replica that the worker avoids, by URL."""
    stages: dict[str, int] = {}
    """How many of its rollouts are in each of `STAGES` now."""


class RunningRollout(Struct, omit_defaults=True):
    """Where a rollout is at this moment."""

    id: str
    taskset: str
    example_id: int
    worker: str = ""
    age: float = 0.0
    """Seconds since this attempt began."""
    stage: str = "unknown"
    """setup, run, finalize, score or teardown; unknown if its worker did not answer."""
    turns: int = 0
    """Model calls that it has finished."""
    waits_for: str = ""
    so_far: bytes = b""
    """A result that holds its conversation so far, and no tokens. Only for a rollout that was asked for by its id."""


class Problem(Struct, frozen=True):
    """A part that is sick."""

    kind: str
    """worker, replica, taskset, pool or reload."""
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}: {self.reason}"


class WorkerStatus(Struct):
    name: str
    running: int
    capacity: int
    vitals: Vitals
    tasksets: list[str] = []
    code: str = "current"
    """current, old (it is finishing its work after a reload) or new (it is waiting for a reload to complete)."""


class Totals(Struct):
    """Sums over finished rollouts."""

    rollouts: int = 0
    scored: int = 0
    reward_sum: float = 0.0
    truncated: int = 0
    sampled_tokens: int = 0
    errors: dict[str, int] = {}
    """By type."""
    seconds: dict[str, float] = {}
    """By stage."""


class RecordingStatus(Struct):
    """What `serve --record` has done since the start."""

    folder: str
    saved: int = 0
    dropped: dict[str, int] = {}
    """Rollouts that were meant to be saved and were not, by cause."""
    size: int = 0
    """Bytes of results in the folder."""
    problem: str | None = None
    """Why rollouts are being dropped, while they are."""


class Status(Struct, kw_only=True):
    state: str
    """starting, serving, paused (the inference server is down) or draining."""
    policy: PolicyState = PolicyState()
    uptime: float
    clients: int
    queued: int
    running: int
    undelivered: int
    """Rollouts that are finished, and not yet acknowledged."""
    requeued: int
    workers_lost: int
    workers: list[WorkerStatus]
    tasksets: dict[str, Totals]
    """Since the start."""
    recent: Totals
    recent_seconds: float
    """The span that `recent` covers."""
    bottleneck: str
    """inference, environment or trainer."""
    diagnosis: str
    problems: list[Problem] = []
    models: dict[str, PolicyState] = {}
    """The models that have a pause or a version of their own."""
    recording: RecordingStatus | None = None
    reloads: int = 0
    """Those that have taken effect."""
