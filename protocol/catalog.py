"""Describes the tasksets and the inference server that a server offers."""

from msgspec import Struct


class TasksetInfo(Struct, frozen=True):
    size: int
    scores_groups: bool
    """It has group rewards, so an example's rollouts run together, and n must be at least 2."""
    harness: str
    runtime: str
    fingerprint: str
    """A digest of its tasks. Every worker of a pool has the same."""
    code: str = ""
    """A digest of the code that scores it, which each of its results repeats."""
    needs: tuple[str, ...] = ()
    """The features that a client must know, to read its results correctly."""
    left_out: tuple[int, ...] = ()
    """The ids of bad rows, which keep their place so that other ids do not move. Their rollouts end in an error."""


class Endpoint(Struct, frozen=True):
    """Describes the inference server, as probed at start-up."""

    model: str
    token_ids: bool
    """Without them, rollouts have no branches, and are fit for evaluation only."""
    extended: bool = True
    """It accepts fields beyond OpenAI's, such as top_k."""
    max_model_len: int | None = None
    engine: str = "vllm"
    """Whose extensions it speaks, if any: vllm or sglang."""
    base_model: str = ""
    """What `model` adapts, if it is a LoRA adapter; otherwise `model`."""
    tokenizer: str = ""
    """Where the server says that it loaded the base model from: a hub id or a folder."""


class Catalog(Struct, frozen=True):
    tasksets: dict[str, TasksetInfo]
    endpoint: Endpoint
    code: str = ""
    """A digest of the files that define the tasksets' classes."""
