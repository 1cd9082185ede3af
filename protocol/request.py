"""The payload of a request: what the worker needs, and the broker never reads."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from envserver.protocol.output import Prefix

_Finite = Annotated[float, Meta(ge=-1e6, le=1e6)]

FIXED_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("n", "best_of", "beam_width"), 1),
    **dict.fromkeys(("stream", "echo", "use_beam_search", "continue_final_message"), False),
    **dict.fromkeys(("logprobs", "return_logprob", "return_token_ids", "include_reasoning"), True),
    "add_generation_prompt": True,
    **dict.fromkeys(("model", "lora_path", "messages", "tools", "prompt", "text", "input_ids", "sampling_params")),
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_embeds", "input_embeds", "session_params", "stream_options")),
    **dict.fromkeys(("logprob_start_len", "routed_experts_prompt_start", "routed_experts_start_len")),
}
"""Engine fields on which exact tokens rest, each with the only value that `extra_body` may give it."""
_ALIASES = {
    **dict.fromkeys(("max_completion_tokens", "max_new_tokens", "max_output_tokens"), "max_tokens"),
    "min_new_tokens": "extra_body['min_tokens']",
    "sampling_seed": "seed",
}


class Sampling(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The defaults leave the model's distribution as it is. Every value is sent, so the engine's own never apply."""

    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] = -1
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=1e6)] = 1.0
    presence_penalty: _Finite = 0.0
    frequency_penalty: _Finite = 0.0
    max_tokens: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    """Per model call. None leaves it to the room in the context."""
    seed: Annotated[int, Meta(ge=0, le=2**62)] | None = None
    """The i-th rollout of a group samples with `seed + i`."""
    stop: str | list[str] | None = None
    extra_body: dict[str, Any] = {}
    """Further fields for the engine, such as `chat_template_kwargs`."""
    top_logprobs: Annotated[int, Meta(ge=0, le=1024)] = 0
    """Adds the arrays `top_ids` and `top_logprobs`, with this many of the likeliest tokens for each sampled one."""
    sampling_mask: bool = False
    """Adds the array `sampling_mask`: the ids that top-k, top-p and min-p left to be drawn from."""
    teacher: Annotated[str, Meta(max_length=256)] | None = None
    """Adds the array `teacher_logprobs`, from the server's teacher of this name."""


ARRAY_FIELDS = ("top_logprobs", "sampling_mask", "teacher")
SAMPLING_FIELDS = frozenset(Sampling.__struct_fields__).difference(ARRAY_FIELDS)
"""The fields of `Sampling` that an engine knows by the same name."""


class RunSpec(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    model: str | None = None
    sampling: Sampling = Sampling()
    state_columns: list[str] = []
    max_staleness: Annotated[int, Meta(ge=0, le=2**31)] | None = None
    task: dict[str, Any] | None = None
    """A task's fields, for a request that does not name one of the server's examples."""
    prefix: Prefix | None = None
    """The start of an earlier rollout of the same task, to be replayed first."""

    def __post_init__(self) -> None:
        for name, value in self.sampling.extra_body.items():
            if name in _ALIASES or (name in SAMPLING_FIELDS and value != getattr(self.sampling, name)):
                raise ValueError(f"extra_body cannot set {name!r}: use the sampling's {_ALIASES.get(name, name)}")
            if name in FIXED_FIELDS and value not in (None, FIXED_FIELDS[name]):
                raise ValueError(f"extra_body cannot set {name!r} to {value!r}: the tokens would not be exact")
