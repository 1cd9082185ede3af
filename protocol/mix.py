"""An endless, weighted mix of tasksets' examples, with a position that can be saved."""

import math
import random
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal

import msgspec

from envserver.protocol import messages as wire
from envserver.protocol.errors import RequestError
from envserver.protocol.output import RolloutOutput
from envserver.protocol.stream import Pick


class _Cursor(msgspec.Struct):
    size: int
    drawn: int = 0
    credit: float = 0.0


class _Position(msgspec.Struct, forbid_unknown_fields=True):
    format_version: Literal[1]
    seed: int
    cursors: dict[str, _Cursor]
    pending: list[tuple[str, int]]
    """Drawn, and not yet handed over in a batch."""


class Mix:
    """Draws examples in proportion to their tasksets' weights, each taskset in a new order for each pass."""

    def __init__(
        self, weights: Mapping[str, float] | None, info: wire.ServerInfo, seed: int, saved: Mapping[str, Any] | None
    ) -> None:
        self._weights = _checked_weights(dict.fromkeys(info.tasksets, 1.0) if weights is None else weights, info)
        try:
            position = msgspec.convert(saved, _Position) if saved is not None else _Position(1, seed, {}, [])
        except msgspec.ValidationError as error:
            raise RequestError("invalid", f"this is not a saved position: {error}") from None
        self.tasksets = list(self._weights)
        self._seed, self._cursors = position.seed, position.cursors
        for name in self._weights:
            size = info.tasksets[name].size
            if (before := self._cursors.setdefault(name, _Cursor(size)).size) != size:
                raise RequestError("invalid", f"{name} had {before} examples when this was saved, and has {size}")
        self._to_repeat = deque(Pick(*pick) for pick in position.pending if pick[0] in self._weights)
        self._pending = Counter(self._to_repeat)

    def __iter__(self) -> Iterator[Pick]:
        while self._to_repeat:
            yield self._to_repeat.popleft()
        while True:
            for name, weight in self._weights.items():  # smooth weighted round robin: exact shares, evenly spread
                self._cursors[name].credit += weight
            name = max(self._weights, key=lambda name: self._cursors[name].credit)
            cursor = self._cursors[name]
            passes, index = divmod(cursor.drawn, cursor.size)
            cursor.credit -= 1
            cursor.drawn += 1
            pick = Pick(name, _shuffled(cursor.size, f"{self._seed}/{name}/{passes}")[index])
            self._pending[pick] += 1
            yield pick

    def done(self, group: list[RolloutOutput]) -> None:
        pick = Pick(group[0].task, group[0].example_id)
        self._pending[pick] -= 1
        if not self._pending[pick]:
            del self._pending[pick]

    def position(self) -> dict[str, Any]:
        position = _Position(1, self._seed, self._cursors, [(*pick,) for pick in self._pending.elements()])
        saved: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(position))
        return saved


@lru_cache(maxsize=64)
def _shuffled(size: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(size), size)


def _checked_weights(weights: Mapping[str, float], info: wire.ServerInfo) -> dict[str, float]:
    total = sum(weights.values())
    if not 0 < total < math.inf or min(weights.values()) < 0:
        raise RequestError("invalid", "weights must be finite and not negative, and one must be above 0")
    for name, weight in weights.items():
        if weight and (refusal := wire.run_refusal(info, wire.Run(0, name, 0, "", n=2))):
            raise refusal
    return {name: weight / total for name, weight in sorted(weights.items()) if weight}
