"""One model call and its result, whatever the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from envserver.protocol.output import Message, RoutedExperts, Usage
from envserver.protocol.request import Sampling
from envserver.workers.errors import InferenceError
from envserver.workers.inference.ids import IdsText
from envserver.workers.inference.versions import Labels, Span

Tools = list[dict[str, Any]] | None

_NO_ENGINE_YET = Labels()


class ContextOverflow(Exception):
    """The prompt, with the tokens asked for, does not fit the model's context."""


class Aborted(InferenceError):
    """The engine gave a generation up, as it does at a weight update."""


class Tokens(NamedTuple):
    """Little-endian int32, int32 and float32."""

    prompt_ids: bytes
    sampled_ids: bytes
    logprobs: bytes


class Earlier(NamedTuple):
    """The turn that a call's messages continue."""

    ids: bytes
    """What it read, then what it sampled."""
    start: int
    """How many of those it read."""
    later: int
    """How many of the call's messages follow its reply."""


@dataclass(slots=True, eq=False)
class ModelCall:
    model: str
    messages: list[Message]
    sampling: Sampling
    tools: Tools = None
    options: dict[str, Any] | None = None
    """What an agent may choose, in OpenAI chat's words: stop, tool_choice, parallel_tool_calls, response_format."""
    session_id: str = ""
    """Lets a router keep related calls on one replica, for its prefix cache."""
    ids_text: IdsText = field(default_factory=IdsText)
    """Shared by a rollout's calls."""
    prompt_ids: bytes | None = None
    """Set by `Inference.prepare`, where they can be known before the call."""
    inherited: int = 0
    """How many of `prompt_ids` are an earlier turn's."""
    last_try_began: float = 0.0
    """Set by the client, in `time.monotonic()`. Any time before it went on failures and pauses."""
    version: int = 0
    """Set by the client: the policy's, when the last try began."""
    labels: Labels = _NO_ENGINE_YET
    oldest_version: int | None = None
    """Of the rollout's tokens so far."""
    max_staleness: int | None = None
    begun: Tokens | None = None
    """What the engine had sampled when it aborted. The next try goes on from there."""
    begun_versions: Sequence[Span] = ()


@dataclass(slots=True)
class Generation:
    message: Message
    """`content` is always text. `reasoning_content` and `tool_calls` are there when the model gave them."""
    finish_reason: str
    """stop, length or tool_calls."""
    usage: Usage
    tokens: Tokens | None = None
    experts: RoutedExperts | None = None
    """The rows that no earlier turn has."""
    versions: Sequence[Span] = ()
