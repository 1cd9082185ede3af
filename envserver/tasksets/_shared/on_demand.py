"""Makes tasks only when they are asked for."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class OnDemand(Sequence[T]):
    """Builds each task when it is indexed. With a list, start-up would read every task and pull every image."""

    def __init__(self, size: int, task: Callable[[int], T], fingerprint: str) -> None:
        self._size = size
        self._task = task
        self.fingerprint = fingerprint

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self._size)[index]
        return [self._task(one) for one in chosen] if isinstance(chosen, range) else self._task(chosen)
