"""A model's files, from a folder or from the Hugging Face hub."""

from pathlib import Path
from typing import Any

import msgspec

from envserver.workers.errors import ConfigError
from envserver.workers.inference.tokenizer import model_file

REMEDY = "give --model the folder of a whole model, or use --inference-url"


class Rope(msgspec.Struct):
    rope_theta: float
    rope_type: str = "default"


class LlamaConfig(msgspec.Struct):
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    max_position_embeddings: int
    vocab_size: int
    rms_norm_eps: float
    eos_token_id: int | list[int]
    head_dim: int = 0
    tie_word_embeddings: bool = False
    rope_theta: float = 10_000.0
    rope_parameters: Rope | None = None  # where transformers 5 saves it

    def __post_init__(self) -> None:
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.rope_parameters:
            self.rope_theta = self.rope_parameters.rope_theta


class Checkpoint:
    def __init__(self, name: str) -> None:
        self.name = name
        try:
            config = msgspec.json.decode(self.path("config.json").read_bytes(), type=dict[str, Any])
            if (kind := config.get("model_type")) != "llama":
                raise ConfigError(f"{name} is a {kind!r} model, and only the Llama architecture runs")
            self.config = msgspec.convert(config, LlamaConfig)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ConfigError(f"the config.json of {name} cannot be read: {error}") from None
        rope = self.config.rope_parameters
        unsupported = [option for option in ("rope_scaling", "attention_bias", "mlp_bias") if config.get(option)]
        unsupported += [f"{rope.rope_type} rope"] if rope and rope.rope_type != "default" else []
        unsupported += [config["hidden_act"]] if config.get("hidden_act", "silu") != "silu" else []
        if unsupported:
            raise ConfigError(f"{name} uses {' and '.join(unsupported)}, and only the plain Llama architecture runs")

    def path(self, file: str) -> Path:
        return model_file(self.name, file, REMEDY)
