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
    logprobs_mode: str = ""
    """It is "raw" if logprobs are from before the temperature, "processed" if after it, and empty if unknown."""
    obeys_seeds: bool | None = None
    weight_versions: bool | None = None
    """It says which weights sampled each token. None, here and above, is unknown."""
    token_in: str = ""
    """Which rollouts are sent as token ids: always, multi-turn, without tools, or never. Empty until one needs it."""
    why_chat: str = ""
    """What keeps multi-turn rollouts, or their calls with tools, on the chat route."""
    token_route: str = ""
    """The path to which token ids are sent."""
    ids_need_token_in: bool = False
    """Its chat route gives no ids, or it has none."""
    is_routed: bool = False
    """It is SGLang's router."""
    warnings: tuple[str, ...] = ()
    """What start-up found wrong with its prompts or its tool calls."""
    teachers: "tuple[tuple[str, Endpoint], ...]" = ()
    """The name and the server of each teacher that a request may name."""
    leaves_reasoning: bool = False
    """Its chat route leaves reasoning in a reply's text, so `auto` does on token-in too."""


class Catalog(Struct, frozen=True):
    """What one worker serves."""

    tasksets: dict[str, TasksetInfo]
    endpoint: Endpoint
    concurrency: dict[str, int] = {}
    """The most rollouts that the worker runs at once, for each taskset that has a limit of its own."""
