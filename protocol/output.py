"""Defines `RolloutOutput`, the result that a trainer gets for each rollout, and its parts."""

import operator
import sys
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field
from msgspec.structs import replace

if TYPE_CHECKING:
    from numpy.typing import NDArray

if sys.byteorder != "little":
    raise ImportError("envserver reads little-endian token arrays in place, so it needs a little-endian machine")

Message = dict[str, Any]
"""One chat message, in OpenAI's form."""
POLICY = "policy"
"""The name of a taskset's one trained agent, unless it names its agents."""


class RoutedExperts(Struct, gc=False):
    """The engine's own bytes: `numpy.frombuffer(data, dtype).reshape(shape)` has a row for each token but the last."""

    data: bytearray
    dtype: str
    shape: list[int]


class Rows(Struct, gc=False):
    """A named array's values for a run of tokens, from `start` on. The first axis of `shape` counts those tokens."""

    name: str
    start: int
    data: bytes
    dtype: str
    shape: list[int]


class Branch(Struct, omit_defaults=True, gc=False):
    """One training sequence: three arrays of equal length, which `numpy.asarray` takes without a copy."""

    _token_ids: bytearray = field(name="token_ids", default_factory=bytearray)
    _loss_mask: bytearray = field(name="loss_mask", default_factory=bytearray)
    _logprobs: bytearray = field(name="logprobs", default_factory=bytearray)
    routed_experts: RoutedExperts | None = None
    """With `--inference.routed-experts`."""
    _version_spans: list[tuple[int, int, int]] = field(name="version_spans", default_factory=list)
    agent: str = POLICY
    """Who sampled its tokens."""
    reward: float | None = None
    """That agent's reward. It is not sent: `RolloutOutput` fills it in."""
    _rows: list[Rows] | None = field(name="rows", default=None)

    @property
    def token_ids(self) -> "memoryview[int]":
        """int32: the ids that the engine read and sampled."""
        return memoryview(self._token_ids).cast("i")

    @property
    def loss_mask(self) -> "memoryview[int]":
        """uint8: 1 on the tokens that were sampled in this branch."""
        return memoryview(self._loss_mask)

    @property
    def logprobs(self) -> "memoryview[float]":
        """float32: the engine's logprob where the mask is 1, and 0 elsewhere."""
        return memoryview(self._logprobs).cast("f")

    @property
    def policy_versions(self) -> "memoryview[int]":
        """int32: the version of the policy that sampled each token where the mask is 1, and 0 elsewhere."""
        versions = bytearray(len(self._token_ids))
        for version, start, end in self._version_spans:
            versions[4 * start : 4 * end] = version.to_bytes(4, "little") * (end - start)
        return memoryview(versions).cast("i")

    @property
    def arrays(self) -> "dict[str, NDArray[Any]]":
        """Builds its further arrays, by name, each with a row for every token: empty cells hold -1 or 0."""
        import numpy as np  # a trainer that asks for none need not load it

        pieces = list(self._rows or ())
        if experts := self.routed_experts:
            pieces.append(Rows("routed_experts", 0, bytes(experts.data), experts.dtype, experts.shape))
        arrays = {}
        for name in dict.fromkeys(piece.name for piece in pieces):
            own = [piece for piece in pieces if piece.name == name]
            shape = len(self), *max(piece.shape[1:] for piece in own)
            array = arrays[name] = np.full(shape, padding_of(own[0].dtype), own[0].dtype)
            for piece in own:
                cells = slice(piece.start, piece.start + piece.shape[0]), *map(slice, piece.shape[1:])
                array[cells] = np.frombuffer(piece.data, piece.dtype).reshape(piece.shape)
        return arrays

    def __len__(self) -> int:
        return len(self._loss_mask)

    def __repr__(self) -> str:
        return f"Branch({len(self)} tokens, {self._loss_mask.count(1)} sampled)"


# Workers build branches with these. They are not methods, since every method of `Branch` is public API.


def branch_leads_to(branch: Branch, prompt_ids: bytes) -> bool:
    """Returns whether the prompt starts with all of the branch's tokens."""
    return prompt_ids.startswith(branch._token_ids)


def extend_branch(
    branch: Branch, prompt_ids: bytes, sampled_ids: bytes, logprobs: bytes, has_loss: bool = True
) -> None:
    """Appends the part of `prompt_ids` that follows the branch, then the sampled tokens."""
    unseen = memoryview(prompt_ids)[len(branch._token_ids) :]
    branch._token_ids += unseen
    branch._token_ids += sampled_ids
    branch._loss_mask += bytes(len(unseen) // 4) + (b"\1" if has_loss else b"\0") * (len(sampled_ids) // 4)
    branch._logprobs += bytes(len(unseen)) + logprobs


def add_rows(branch: Branch, rows: Rows, offset: int) -> None:
    """Adds values whose `start` counts from the token at `offset`."""
    branch._rows = branch._rows or []
    branch._rows.append(Rows(rows.name, offset + rows.start, rows.data, rows.dtype, rows.shape))


def padding_of(dtype: str) -> int:
    """Returns what a named array holds where it has no value: -1 for signed integers, such as ids, and otherwise 0."""
    return -1 if dtype[1] == "i" else 0


def label_branch(branch: Branch, version: int, start: int, end: int) -> None:
    """Records that this version of the policy sampled the tokens `[start:end]`."""
    branch._version_spans.append((version, start, end))


class Usage(Struct, gc=False):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Turn(Struct, omit_defaults=True, gc=False):
    """One model call. It read `branches[branch].token_ids[:start]` and sampled `[start:end]`."""

    finish_reason: str
    usage: Usage
    message: int
    """The reply's index in `prompt + completion`."""
    branch: int | None = None
    start: int = 0
    end: int = 0
    agent: str = POLICY
    credit: float = 0.0
    """The part of its agent's reward that was given for this turn."""
    after: int = 0
    """For an untrained agent: how many trained turns came before it, and one more if the rollout had ended."""
    replayed: bool = False
    """It was copied from an earlier rollout and not sampled, so its tokens have no loss."""
    constrained: bool = False
    """A grammar masked the tokens that it could sample, so its logprobs are not the model's own."""


class Transcript(Struct, omit_defaults=True):
    """What an untrained agent, such as a judge or a simulated user, read and said."""

    model: str
    messages: list[Message]
    parents: list[int]
    """The index of the message before each, or -1."""
    turns: list[Turn]
    """Each one's `message` is an index into `messages`."""


class RolloutError(Struct, gc=False):
    type: str
    message: str
    stage: str
    """request, setup, run, finalize, score or delivery."""


class Timing(Struct, gc=False):
    """Seconds spent in each stage. `model` is the part of `run` spent waiting for the inference server."""

    start: float = 0.0
    """Unix time on the worker."""
    setup: float = 0.0
    run: float = 0.0
    model: float = 0.0
    finalize: float = 0.0
    score: float = 0.0
    total: float = 0.0


class RolloutOutput(Struct, kw_only=True, omit_defaults=True):
    rollout_id: str
    group_id: str
    """Shared by the n rollouts of one example in one call."""
    example_id: int
    task: str
    """The taskset's name."""
    attempt: int = 1
    """Which execution made this result: more than 1 after a lost worker or a rollout retry."""
    policy_version: int = 0
    """The oldest that sampled any of its tokens."""
    prompt: list[Message] = []
    completion: list[Message] = []
    """Every later message, once each, in the order in which it was first seen."""
    parents: list[int] | None = None
    """When the conversation forked: the index of the message before each of `prompt + completion`, or -1."""
    reward: float | None = None
    """None when a fault that was not the policy's kept the rollout from being scored; `error` then says which.

    With several trained agents it is their mean, which is nothing to train on: see `rewards`.
    """
    metrics: dict[str, float] = {}
    timing: Timing = field(default_factory=Timing)
    is_completed: bool = False
    is_truncated: bool = False
    stop_condition: str | None = None
    branches: list[Branch] = []
    trajectory: list[Turn] = []
    answer: Any = None
    info: dict[str, Any] = {}
    state: dict[str, Any] = {}
    """The state columns that the request named."""
    oai_tools: list[dict[str, Any]] | None = None
    errors: list[RolloutError] = []
    _rewards: dict[str, float] = field(name="rewards", default_factory=dict)
    floored: RolloutError | None = None
    """The fault in whose place this rollout got `--floor-reward`."""
    untrained: dict[str, Transcript] = {}
    """The agents that have no loss, by name: "judge", "user", and any that the harness made."""
    logprobs_mode: str = ""
    """What its logprobs mean, as in `info().endpoint`: "raw", "processed", or empty if that is unknown."""
    code: str = ""
    """A digest of the code that scored it: the taskset's and the harness's files, and envserver's version."""

    inline_task: dict[str, Any] | None = None
    """The task's fields, if its request carried them. It is not sent back: the client fills it in."""

    def __post_init__(self) -> None:
        if self.reward is not None:
            for branch in self.branches:
                branch.reward = self._rewards.get(branch.agent, self.reward)

    @property
    def rewards(self) -> dict[str, float]:
        """Each trained agent's reward. Empty if the rollout was not scored."""
        return {} if self.reward is None else self._rewards or {POLICY: self.reward}

    @property
    def error(self) -> RolloutError | None:
        return self.errors[-1] if self.errors else None

    def prefix(self, turns: int | None = None, *, allow_divergence: bool = False) -> "Prefix":
        """Returns an example whose rollouts go on from this one's first `turns` turns, or from all that it has.

        Those turns are replayed, with their tools. If the environment then answers differently, a rollout ends as
        `ReplayDiverged`, unless that is allowed.
        """
        turns = len(self.trajectory) if turns is None else operator.index(turns)
        if not 0 <= turns <= len(self.trajectory):
            raise ValueError(f"turns is {turns}, and this rollout has {len(self.trajectory)}")
        ends = {turn.branch: turn.end for turn in self.trajectory[:turns]}
        branches = [
            Branch(branch._token_ids[: 4 * ends[index]], routed_experts=branch.routed_experts)
            if index in ends
            else Branch()
            for index, branch in enumerate(self.branches)
        ]
        return Prefix(
            replace(self, branches=branches, reward=None, answer=None, info={}, state={}), turns, allow_divergence
        )


class Prefix(Struct, frozen=True, omit_defaults=True):
    """The start of an earlier rollout, as an example to go on from."""

    rollout: RolloutOutput
    turns: int
    allow_divergence: bool = False
    replay_only: bool = False
    """End where the earlier rollout did, and sample nothing. That scores it again."""
    reuse_verdicts: bool = False
    """Give a judge's recorded answer to the same question, in place of asking it."""


def set_rewards(output: RolloutOutput, rewards: dict[str, float]) -> None:
    """Gives an output its agents' rewards."""
    output.is_completed = True
    if len(rewards) == 1 and POLICY in rewards:
        output.reward = rewards[POLICY]
    else:
        output.reward, output._rewards = sum(reward / len(rewards) for reward in rewards.values()), rewards


def void(output: RolloutOutput, error: RolloutError) -> None:
    """Takes an output's rewards away, and gives it an error in their place."""
    output.reward, output._rewards, output.is_completed, output.errors = None, {}, False, [error]
    for branch in output.branches:
        branch.reward = None
