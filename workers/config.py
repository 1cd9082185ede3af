"""The settings that a broker hands to its workers."""

from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from envserver.workers.options import Options
from envserver.workers.retries import RetryPolicy


class Choice(Options):
    """A plugin's name and its own options, which are checked once a worker has loaded it."""

    model_config = ConfigDict(extra="allow")

    name: str = ""
    """An entry point, a module or a .py file."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra or {}


class TasksetChoice(Choice):
    """Its options may also hold its own limits, timeout, retries, floor-reward, concurrency and python."""

    harness: Choice | None = None
    """This taskset's harness, in place of the server's."""
    runtime: Choice | None = None
    """This taskset's runtime, in place of the server's."""


class Timeouts(Options):
    setup: PositiveFloat = 600
    """Seconds for a task's setup."""
    rollout: PositiveFloat = 3600
    """Seconds that the policy has. A rollout that overruns is stopped, and still scored."""
    model: PositiveFloat | None = None
    """Seconds for one try of one model call. By default 900, or three times timeout.rollout if that is less."""
    finalize: PositiveFloat = 600
    """Seconds for a task's finalize step."""
    teardown: PositiveFloat = 60
    """Seconds for each teardown method."""
    score: PositiveFloat = 600
    """Seconds for each reward or metric that sets no time-out of its own."""

    @property
    def model_call(self) -> float:
        """Seconds for one try. The default is above the rollout's, so a late generation is not taken for a hang."""
        return self.model or min(900.0, 3 * self.rollout)


class Limits(Options):
    max_turns: PositiveInt | None = None
    """Model calls in a rollout."""
    max_input_tokens: PositiveInt | None = None
    """Tokens that the model read and did not sample, each counted once per branch."""
    max_output_tokens: PositiveInt | None = None
    """Tokens sampled in a rollout."""
    max_total_tokens: PositiveInt | None = None
    """Input and output tokens together: the lengths of a rollout's branches, summed."""


class RolloutRetries(RetryPolicy):
    max_retries: int = Field(0, ge=0)
    """Tries after the first. Off by default: a fault that the policy provokes would bias what is kept."""


class Retries(Options):
    model: RetryPolicy = Field(default_factory=RetryPolicy)
    """A failed model call."""
    runtime: RetryPolicy = Field(default_factory=RetryPolicy)
    """A sandbox that fails to start."""
    rollout: RolloutRetries = Field(default_factory=RolloutRetries)
    """A whole rollout, from its setup."""


class InferenceConfig(Options):
    api_key_var: str = "OPENAI_API_KEY"
    """The environment variable, on each worker's host, that holds the inference server's key."""
    startup_wait: NonNegativeFloat = 5
    """Seconds to keep trying an inference server that is not up yet."""
    outage_wait: NonNegativeFloat = 600
    """Seconds to hold rollouts while the inference server is down. After that they fail with InferenceError."""
    health_wait: PositiveFloat = 20
    """Seconds that one of several replicas may generate nothing while another goes on, before its calls move."""
    client: Literal["auto", "chat", "tokens"] = "auto"
    """chat lets the engine render each prompt. tokens renders here, so that later turns extend the sampled ids.
    auto does that for multi-turn rollouts, if start-up shows that prompts come out as the engine's do."""
    tokenizer: str | None = None
    """For token-in: a hub id or a folder. By default, the base model that the inference server lists."""
    renderer: Choice = Field(default_factory=Choice)
    """For token-in: a renderer of the `renderers` package, and its options. By default, the model's."""
    routed_experts: bool = False
    """Return the experts that each token of a mixture-of-experts model was routed to. Every call takes token-in."""

    @model_validator(mode="after")
    def _needs_tokens_client(self) -> Self:
        rendering = self.tokenizer or self.renderer.name or self.renderer.options
        if self.client == "chat" and (rendering or self.routed_experts):
            raise ValueError("tokenizer, renderer and routed-experts need --inference.client tokens or auto")
        return self


def checked_url(url: str | None) -> str | None:
    if url is not None and not (urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname):
        raise ValueError(f"{url!r} is not an http:// or https:// URL")
    return url


class SideModel(Options):
    """A model that takes part in a rollout and is never trained."""

    model: str | None = None
    """By default, the server's own."""
    inference_url: str | None = None
    """An OpenAI-style base URL, ending in /v1. By default, the server's own."""
    api_key_var: str | None = None
    """The environment variable that holds its key. The server's own key goes to the server's own URL alone."""
    temperature: NonNegativeFloat | None = None
    """By default, the endpoint's."""
    max_tokens: PositiveInt | None = None
    """The longest reply. By default, the endpoint's limit."""

    _inference_url = field_validator("inference_url")(checked_url)

    @model_validator(mode="after")
    def _named(self) -> Self:
        if self.inference_url and not self.model:
            raise ValueError("an inference-url needs a model beside it")
        return self


class TeacherConfig(Options):
    inference_url: str
    """The base URL of its vLLM or SGLang server, or several replicas as a,b."""
    model: str | None = None
    """By default, the one that its server lists."""
    api_key_var: str = ""
    """The environment variable that holds its server's key. By default, none is sent."""
    tokenizer: str | None = None
    """A hub id or a folder, whose vocabulary has to include the policy's. By default, what its server lists."""

    @field_validator("inference_url")
    @classmethod
    def _base_urls(cls, given: str) -> str:
        return ",".join(_base_url(url.strip()) for url in given.split(","))


class WorkerOptions(Options):
    concurrency: PositiveInt = 256
    """Rollouts that one worker runs at once. If it is not set, up to 768 more may be in set-up or grading."""
    graders: PositiveInt = 32
    """Most processes that one worker forks for plain (not async) reward functions. If not set, up to 256."""
    max_memory_mb: PositiveInt | None = None
    """A worker that grows past this finishes its rollouts and is replaced."""
    dead_after: float = Field(15, ge=2)
    """Seconds without a connection after which a worker's rollouts are requeued."""
    wedged_after: float = Field(120, ge=2)
    """Seconds that a worker's event loop may stay blocked before the worker is replaced."""


class RolloutConfig(Options):
    tasksets: dict[str, TasksetChoice] = Field(default_factory=dict)
    """Several tasksets, each under the name that requests use: --tasksets.NAME gsm8k --tasksets.NAME.data FILE."""
    harness: Choice = Field(default_factory=Choice)
    """The program that drives the model. By default, the taskset's choice."""
    runtime: Choice = Field(default_factory=Choice)
    """Where commands run. By default, the taskset's choice."""
    inference_url: str | None = None
    """An OpenAI-style base URL, ending in /v1, or several replicas as a,b. Without it, a small CPU model is used."""
    model: str | None = None
    """The model to sample from. By default, the one that the inference server lists."""
    models: dict[str, SideModel] = Field(default_factory=dict)
    """Models for untrained agents, each under the name that a harness uses: --models.NAME.model."""
    inference: InferenceConfig = Field(default_factory=InferenceConfig)
    teachers: dict[str, TeacherConfig] = Field(default_factory=dict)
    """Models whose logprobs of the sampled tokens a request may ask for: --teachers.NAME.inference-url URL."""
    timeout: Timeouts = Field(default_factory=Timeouts)
    limits: Limits = Field(default_factory=Limits)
    floor_reward: FiniteFloat | None = None
    """The reward after a late fault that the policy may have caused, such as a reward that raises. By default, none."""
    retries: Retries = Field(default_factory=Retries)
    worker: WorkerOptions = Field(default_factory=WorkerOptions)

    @field_validator("inference_url", mode="before")
    @classmethod
    def _base_urls(cls, given: Any) -> Any:
        urls = given.split(",") if isinstance(given, str) else given
        return ",".join(dict.fromkeys(_base_url(str(url).strip()) for url in urls)) if isinstance(urls, list) else urls

    def to_json(self) -> str:
        """Encode the settings for a worker. The limits that may be passed unless they were set are left out if not."""
        unset = {
            "timeout": {"rollout"} - self.timeout.model_fields_set,
            "worker": {"concurrency", "graders"} - self.worker.model_fields_set,
        }
        return self.model_dump_json(exclude=unset)

    @property
    def inference_urls(self) -> list[str]:
        return self.inference_url.split(",") if self.inference_url else []


def _base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{url!r} is not a URL such as http://127.0.0.1:8000/v1")
    return url.rstrip("/") if parts.path.strip("/") else url.rstrip("/") + "/v1"
