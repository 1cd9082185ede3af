"""A safetensors file, read by hand, since the safetensors package cannot give numpy a bfloat16."""

import math
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from envserver.workers.errors import ConfigError

Floats = NDArray[np.float32]

_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


class WeightFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                length = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
                header = msgspec.json.decode(file.read(length), type=dict[str, object])
            header.pop("__metadata__", None)
            self.entries = msgspec.convert(header, dict[str, _Entry])
        except (OSError, ValueError) as error:
            raise ConfigError(f"{path} is not a readable safetensors file: {error}") from None
        self._start = 8 + length

    def tensor(self, name: str) -> Floats:
        """Reads a tensor as float32, which holds each of the stored types exactly."""
        entry = self.entries.get(name)
        if entry is None or entry.dtype not in _STORED_AS:
            raise ConfigError(f"{self.path} has no {name} of type {' or '.join(_STORED_AS)}")
        count = math.prod(entry.shape)
        stored = np.fromfile(self.path, _STORED_AS[entry.dtype], count, offset=self._start + entry.data_offsets[0])
        if len(stored) != count:
            raise ConfigError(f"{self.path} is cut short in {name}")
        if entry.dtype == "BF16":  # the top half of a float32
            stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        return stored.astype(np.float32, copy=False).reshape(entry.shape)


def read_update(folder: Path, current: dict[str, Floats]) -> dict[str, Floats]:
    """Reads every tensor in the folder's safetensors files, and checks that all of them fit `current`."""
    update: dict[str, Floats] = {}
    for file in map(WeightFile, sorted(folder.glob("*.safetensors"))):
        for name, entry in file.entries.items():
            if name not in current:
                raise ConfigError(f"{file.path} holds {name}, which the model does not have")
            if name in update:
                raise ConfigError(f"{name} is in more than one file of {folder}")
            if tuple(entry.shape) != current[name].shape:
                raise ConfigError(f"{name} has shape {tuple(entry.shape)}, and the model's has {current[name].shape}")
            update[name] = file.tensor(name)
            if not np.isfinite(update[name]).all():
                raise ConfigError(f"{name} holds NaN or infinity")
    if not update:
        raise ConfigError(f"{folder} is not a folder with tensors in .safetensors files")
    head, embeddings = "lm_head.weight", "model.embed_tokens.weight"
    is_tied = current[head] is current[embeddings]
    if is_tied and head in update and not np.array_equal(update[head], update.get(embeddings, current[embeddings])):
        raise ConfigError(f"the model ties {head} to {embeddings}, and they differ")
    return update
