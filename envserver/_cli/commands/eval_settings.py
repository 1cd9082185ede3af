"""The settings of `envserver eval`."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

import msgspec
from pydantic import Field, model_validator

from envserver._broker.config import Address, Folder, ServeConfig
from envserver._cli.commands import Key
from envserver._cli.commands.one_taskset import one_taskset
from envserver._evaluation.redaction import redact
from envserver.protocol.messages import MAX_N
from envserver.protocol.request import Sampling
from envserver.workers.config import TasksetChoice
from envserver.workers.options import Options

EMBEDDED_MAX_TOKENS = 64
WITHHELD = ("bind", "worker_bind", "metrics_bind", "keys", "insecure", "record", "record_share", "record_max_mb")
"""Options of `serve` that `eval` does not offer, since its server is private to it."""


class SamplingOptions(Options):
    temperature: float = 1.0
    """0 always takes the likeliest token."""
    top_p: float = 1.0
    """Sample from the likeliest tokens that together have this probability."""
    top_k: int = -1
    """Sample from this many of the likeliest tokens; -1 is all."""
    min_p: float = 0.0
    """Leave out tokens below this share of the likeliest one's probability."""
    repetition_penalty: float = 1.0
    """Above 1, discourages tokens that are in the prompt or the reply."""
    presence_penalty: float = 0.0
    """Above 0, discourages tokens that are in the reply."""
    frequency_penalty: float = 0.0
    """The same, by how often they are."""
    max_tokens: int | None = None
    """Tokens for each model call. By default, the room in the context, or 64 on the embedded model."""
    seed: int | None = None
    """A task's i-th rollout samples with seed + i."""
    stop: str | list[str] | None = None
    """Text that ends a reply. In a TOML file it may be a list."""
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """Further fields for the inference server, such as chat_template_kwargs."""
    top_logprobs: int = 0
    """Save this many of the likeliest tokens for each sampled one, with their logprobs."""
    sampling_mask: bool = False
    """Save the ids that each token was drawn from."""
    teacher: str | None = None
    """Save the logprobs that this one of the --teachers gives to the sampled tokens."""

    @model_validator(mode="after")
    def _in_range(self) -> Self:
        msgspec.convert(dict(self), Sampling)  # its error is a ValueError
        return self


class EvalSettings(ServeConfig):
    taskset: TasksetChoice | None = None
    """What to evaluate: an installed name (see `envserver list`), a module, a .py file, or its name on the --server."""
    num_tasks: int = Field(10, ge=-1)
    """How many tasks; -1 is all of them."""
    rollouts: int | None = Field(None, ge=1, le=MAX_N)
    """Rollouts of each task. By default 1, or 2 if the taskset scores groups."""
    shuffle: bool = False
    """Draw the tasks from the whole taskset, and not from its start."""
    seed: int = 0
    """Chooses the tasks that --shuffle draws."""
    state_columns: tuple[str, ...] = ()
    """Keys of each rollout's state to keep with its result."""
    pass_reward: float = 1.0
    """The reward from which a rollout counts as a pass, for pass@k."""
    output: Folder | None = None
    """A new folder for results.jsonl and metadata.json."""
    resume: bool = False
    """Finish the run in --output, or start it if there is none."""
    server: Address | None = None
    """Use this running server, and start none."""
    key: Path | None = None
    """A client key from `envserver keys`, if the --server has keys."""
    priority: int = Field(10, ge=-(2**62), le=2**62)
    """Requests with a higher priority start first on the --server. Training's is 0."""
    workers: int = Field(2, ge=1)
    """Worker processes."""
    sampling: SamplingOptions = Field(default_factory=SamplingOptions)

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        """Replaces the server's own check, which `serve_config` runs once it is known that there will be a server."""
        if self.resume and not self.output:
            raise ValueError("--resume needs --output DIR, the folder of the run to finish")
        return self

    @property
    def uses_embedded_model(self) -> bool:
        return not self.server and not self.inference_url

    @property
    def sampling_values(self) -> dict[str, Any]:
        values = self.sampling.model_dump()
        if self.uses_embedded_model and self.sampling.max_tokens is None:
            values["max_tokens"] = EMBEDDED_MAX_TOKENS
        return values

    def serve_config(self) -> ServeConfig:
        """Configures a server on a free port, which loads the one taskset, and no more of it than will be run."""
        values = {name: getattr(self, name) for name in ServeConfig.model_fields} | {"bind": "tcp://127.0.0.1:0"}
        label, options = one_taskset(self, "eval", -1 if self.shuffle else self.num_tasks)
        chosen = {"taskset": None, "tasksets": {label: options}} if self.tasksets else {"taskset": options}
        return ServeConfig.parse(values | chosen)

    def to_record(self) -> dict[str, Any]:
        """Returns the settings that had an effect, with secrets left out."""
        unused = {*WITHHELD, *(ServeConfig.model_fields.keys() - {"taskset", "model"} if self.server else ())}
        values = self.model_dump(mode="json", exclude=unused) | {"sampling": self.sampling_values}
        return {name: value if name == "key" else redact(value) for name, value in values.items()}


def why_unused(key: Key, given: Collection[Key]) -> str | None:
    if key == ("seed",) and ("shuffle",) not in given:
        return "has no effect without --shuffle; the model's seed is --sampling.seed"
    if ("server",) not in given:
        return "has no effect without --server" if key == ("key",) else None
    if key[0] in ServeConfig.model_fields and key not in (("taskset", "name"), ("model",)):
        return "has no effect with --server, whose own settings apply"
    return None
