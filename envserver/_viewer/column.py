"""An array that grows without being copied each time, and that threads may share."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Column:
    """The first `length` items of a buffer. Those never change; only the newest column of a buffer may be extended."""

    buffer: NDArray[Any]
    length: int = 0

    @property
    def items(self) -> NDArray[Any]:
        return self.buffer[: self.length]

    def extended(self, items: list[Any]) -> "Column":
        buffer, end = self.buffer, self.length + len(items)
        if end > len(buffer):
            buffer = np.empty(end + end // 2, buffer.dtype)
            buffer[: self.length] = self.items
        buffer[self.length : end] = np.array(items, buffer.dtype)
        return Column(buffer, end)
