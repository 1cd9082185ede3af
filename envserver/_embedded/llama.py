"""The Llama forward pass in float32, over several sequences at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from envserver._embedded.checkpoint import Checkpoint, LlamaConfig
from envserver._embedded.weights import Floats, WeightFile

_GROWTH = 64  # tokens by which a cache grows


class KVCache:
    """The keys and values of the tokens that one sequence has been fed."""

    def __init__(self, config: LlamaConfig) -> None:
        self.tokens: list[int] = []
        self.kv = np.empty((config.num_hidden_layers, 2, config.num_key_value_heads, 0, config.head_dim), np.float32)

    @staticmethod
    def capacity_for(tokens: int) -> int:
        return -(-tokens // _GROWTH) * _GROWTH

    @property
    def capacity(self) -> int:
        return int(self.kv.shape[3])

    def reserve(self, tokens: int) -> None:
        if tokens > self.capacity:
            old, filled = self.kv, len(self.tokens)
            self.kv = np.empty((*old.shape[:3], self.capacity_for(tokens), old.shape[4]), np.float32)
            self.kv[:, :, :, :filled] = old[:, :, :, :filled]

    def shared_prefix(self, tokens: list[int]) -> int:
        differences = (i for i, (ours, theirs) in enumerate(zip(self.tokens, tokens, strict=False)) if ours != theirs)
        return next(differences, min(len(self.tokens), len(tokens)))

    def copy_prefix(self, source: "KVCache", length: int) -> None:
        self.reserve(length)
        self.kv[:, :, :, :length] = source.kv[:, :, :, :length]
        self.tokens = source.tokens[:length]


@dataclass(frozen=True)
class _Layer:
    attention_norm: Floats
    qkv: Floats
    attention_out: Floats
    mlp_norm: Floats
    gate_up: Floats
    down: Floats


class Llama:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = config = checkpoint.config
        self.bytes_per_token = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 4
        load = _Loader(WeightFile(checkpoint.path("model.safetensors")))
        self._layers = [load.layer(f"model.layers.{i}") for i in range(config.num_hidden_layers)]
        self._norm = load.vector("model.norm")
        embeddings = load.matrix("model.embed_tokens")
        self._embeddings = embeddings.T
        self._head = embeddings if config.tie_word_embeddings else load.matrix("lm_head")
        self.weights = {"lm_head.weight": load.views["model.embed_tokens.weight"]} | load.views
        """By their names and shapes in a checkpoint. They are views, so writing to one changes the model."""
        exponents = np.arange(0, config.head_dim, 2) / config.head_dim
        self._frequencies = 1 / (config.rope_theta**exponents).astype(np.float32)

    def forward(self, batch: Sequence[tuple[KVCache, list[int]]]) -> list[Floats]:
        """Appends each list of tokens to its cache, and returns their final hidden states."""
        heads, kv_heads = self.config.num_attention_heads, self.config.num_key_value_heads
        ends = np.cumsum([len(tokens) for _, tokens in batch]).tolist()
        rows = [slice(end - len(tokens), end) for end, (_, tokens) in zip(ends, batch, strict=True)]
        positions = [len(cache.tokens) + i for cache, tokens in batch for i in range(len(tokens))]
        angles = np.array(positions, np.float32)[:, None, None] * self._frequencies
        cos, sin = np.cos(angles), np.sin(angles)
        for cache, tokens in batch:
            cache.reserve(len(cache.tokens) + len(tokens))
            cache.tokens += tokens

        x = np.ascontiguousarray(self._embeddings[[token for _, tokens in batch for token in tokens]])
        for depth, layer in enumerate(self._layers):
            qkv = (self._normalize(x, layer.attention_norm) @ layer.qkv).reshape(len(x), heads + 2 * kv_heads, -1)
            _rotate(qkv[:, : heads + kv_heads], cos, sin)
            queries = qkv[:, :heads] * self.config.head_dim**-0.5
            new_kv = qkv[:, heads:].reshape(len(x), 2, kv_heads, -1).transpose(1, 2, 0, 3)
            for (cache, tokens), own in zip(batch, rows, strict=True):
                kv = cache.kv[depth, :, :, : len(cache.tokens)]
                kv[:, :, -len(tokens) :] = new_kv[:, :, own]
                queries[own] = _attend(queries[own], kv[0], kv[1])
            x += queries.reshape(len(x), -1) @ layer.attention_out
            gate, up = np.split(self._normalize(x, layer.mlp_norm) @ layer.gate_up, 2, axis=1)
            x += (_silu(gate) * up) @ layer.down
        x = self._normalize(x, self._norm)
        return [x[own] for own in rows]

    def logits(self, hidden: Floats) -> Floats:
        return hidden @ self._head

    def _normalize(self, x: Floats, weight: Floats) -> Floats:
        scale: Floats = (np.vecdot(x, x) / x.shape[1] + self.config.rms_norm_eps) ** -0.5
        return x * scale[:, None] * weight


class _Loader:
    def __init__(self, file: WeightFile) -> None:
        self._file = file
        self.views: dict[str, Floats] = {}

    def layer(self, prefix: str) -> _Layer:
        return _Layer(
            attention_norm=self.vector(f"{prefix}.input_layernorm"),
            qkv=self.matrix(*(f"{prefix}.self_attn.{part}_proj" for part in "qkv")),
            attention_out=self.matrix(f"{prefix}.self_attn.o_proj"),
            mlp_norm=self.vector(f"{prefix}.post_attention_layernorm"),
            gate_up=self.matrix(f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj"),
            down=self.matrix(f"{prefix}.mlp.down_proj"),
        )

    def vector(self, name: str) -> Floats:
        self.views[f"{name}.weight"] = vector = self._file.tensor(f"{name}.weight")
        return vector

    def matrix(self, *names: str) -> Floats:
        """Joins linear maps into one matrix of inputs by outputs, which BLAS multiplies faster on small batches."""
        parts = {f"{name}.weight": self._file.tensor(f"{name}.weight") for name in names}
        matrix = np.ascontiguousarray(np.concatenate(list(parts.values())).T)
        ends = np.cumsum([len(part) for part in parts.values()])
        self.views |= zip(parts, np.split(matrix.T, ends[:-1]), strict=True)
        return matrix


def _rotate(x: Floats, cos: Floats, sin: Floats) -> None:
    first, second = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin


def _silu(x: Floats) -> Floats:
    with np.errstate(over="ignore"):  # x / inf is the right limit
        gated: Floats = x / (1 + np.exp(-x))
    return gated


def _attend(queries: Floats, keys: Floats, values: Floats) -> Floats:
    """Causal attention of a sequence's last tokens. Queries are (token, head, dim); the rest (kv head, token, dim)."""
    count, heads, dim = queries.shape
    scores = queries.transpose(1, 0, 2).reshape(len(keys), -1, dim) @ keys.transpose(0, 2, 1)
    if count > 1:
        scores.reshape(heads, count, -1)[:, :, -count:] += np.triu(np.full((count, count), -np.inf, np.float32), 1)
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(scores, out=scores)
    mixed: Floats = scores @ values / scores.sum(axis=-1, keepdims=True)
    return mixed.reshape(heads, count, dim).transpose(1, 0, 2)
