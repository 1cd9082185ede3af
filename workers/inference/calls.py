"""One model call and its result, whatever the engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from msgspec import Struct, field

from envserver.protocol.output import Message, RoutedExperts, Rows, Usage
from envserver.protocol.request import Sampling
from envserver.workers.errors import InferenceError
from envserver.workers.inference.ids import IdsText
from envserver.workers.inference.versions import Labels, Span
from envserver.workers.timing.time_limit import TimeLimit

Tools = list[dict[str, Any]] | None

AGENT_OPTIONS = ("stop", "tool_choice", "parallel_tool_calls", "response_format")
"""The fields of a chat request that an agent may choose. The rest are the trainer's."""


class ContextOverflow(Exception):
    """The prompt, with the tokens asked for, does not fit the model's context."""


class RenderingRefused(InferenceError):
    """The tokens client's renderer cannot turn these messages into ids."""


class Aborted(InferenceError):
    """The engine gave a generation up, as it does at a weight update."""


class Tokens(NamedTuple):
    """The ids that a call read and sampled, as little-endian int32, and the logprobs, as float32."""

    prompt_ids: bytes
    sampled_ids: bytes
    logprobs: bytes


class Earlier(NamedTuple):
    """The turn that a request's messages continue."""

    ids: bytes
    """The ids that it read, then those that it sampled."""
    start: int
    """How many of those it read."""
    later: int
    """How many of the request's messages follow its reply."""


class ModelRequest(Struct, frozen=True, eq=False):
    """What one model call asks for."""

    model: str
    messages: list[Message]
    sampling: Sampling
    tools: Tools = None
    options: dict[str, Any] | None = None
    """Values for `AGENT_OPTIONS`. An untrained request may also have a temperature."""
    session_id: str = ""
    """Lets a router keep related calls on one replica, for its prefix cache."""
    ids_text: IdsText = field(default_factory=IdsText)
    """A cache that a session's calls share."""
    oldest_version: int | None = None
    """The oldest policy version among the rollout's tokens so far."""
    max_staleness: int | None = None
    prompt_ids: bytes | None = None
    """Filled in by `Model.prepare`, where they can be known before the call."""
    inherited: int = 0
    """How many of `prompt_ids` are an earlier turn's."""
    is_rendered: bool = False
    """`prompt_ids` were rendered here, and are what will be sent."""
    needs_count: bool = True
    """If false, `prepare` need not ask the engine for the ids of a call that takes the chat route."""
    trained: bool = True
    """If false, no ids are asked for, and of `sampling` only `max_tokens` is sent."""
    api_key: str | None = None
    """Sent in place of the server's own."""


@dataclass(slots=True)
class Generation:
    """What one model call gave."""

    message: Message
    """`content` is always text. `reasoning_content` and `tool_calls` are there when the model gave them."""
    finish_reason: str
    """stop, length or tool_calls."""
    usage: Usage
    tokens: Tokens | None = None
    experts: RoutedExperts | None = None
    """The rows that no earlier turn has."""
    versions: Sequence[Span] = ()
    arrays: Sequence[Rows] = ()
    """Further values for each sampled token. Their `start` counts from the first of those."""
    is_constrained: bool = False


class Begun(NamedTuple):
    """What the engine had sampled when it aborted a generation."""

    tokens: Tokens
    versions: Sequence[Span]
    arrays: Sequence[Rows]


class Attempt(NamedTuple):
    """One try of a request, on one replica."""

    request: ModelRequest
    """With the policy version's cache salt in its sampling."""
    version: int
    """The policy's version when the try began."""
    labels: Labels
    begun: Begun | None = None
    """Where the try goes on from."""


class AbortedMidway(Aborted):
    """The engine aborted a generation, and sent the tokens that the next try can go on from."""

    def __init__(self, begun: Begun) -> None:
        super().__init__("the generation did not finish: its finish reason is 'abort'")
        self.begun = begun


class Model(Protocol):
    """What answers a session: an inference server, or a script in its place."""

    @property
    def renders(self) -> bool:
        """Whether prompts are tokenized here, so that every request has to be prepared."""

    async def prepare(self, request: ModelRequest, earlier: Earlier | None = None) -> ModelRequest:
        """Return the request with its `prompt_ids`, unless only the call itself can tell them."""

    async def generate(self, request: ModelRequest, limit: TimeLimit) -> Generation:
        """Make the call. Pauses, outages and failed tries are not charged to the caller's `limit`."""


class Route(Protocol):
    """How a request is put to an engine, and how its reply is read."""

    def url(self, base_url: str, attempt: Attempt) -> str: ...

    def body(self, attempt: Attempt, max_tokens: int | None) -> dict[str, Any]: ...

    async def read(self, response: bytes, attempt: Attempt) -> Generation: ...
