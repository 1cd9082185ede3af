"""An endless, weighted mix of tasksets' examples, with a position that can be saved."""

import math
import random
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal

import msgspec
from msgspec import Struct

from envserver.protocol import messages as wire
from envserver.protocol.errors import RequestError
from envserver.protocol.stream import Pick

Bounds = dict[str, tuple[float | None, float | None]]
"""The lowest and highest mean that a group may have, for "reward", "reward/AGENT" or a metric."""


class _Cursor(Struct, omit_defaults=True):
    """How far the mix has come in one taskset, and which of its examples it may draw."""

    size: int
    drawn: int = 0
    credit: float = 0.0
    subset: set[int] | None = None
    rest_of_pass: list[int] = []
    """The subset's examples that this pass has yet to draw, last first."""
    subset_shuffles: int = 0
    excluded: set[int] = set()

    def allows(self, example: int) -> bool:
        return example not in self.excluded and (self.subset is None or example in self.subset)


class Position(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """What `batches.position()` saves."""

    format_version: Literal[1]
    seed: int
    cursors: dict[str, _Cursor]
    pending: list[tuple[str, int]]
    """Drawn, and not yet handed over in a batch."""
    weights: dict[str, float] | None = None
    """The shares that `update` set."""
    first_weights: dict[str, float] | None = None
    """The shares that they replaced."""
    filter: Bounds | Literal["function"] | None = None
    given_up: list[tuple[str, int, str]] = []
    code: dict[str, str] = {}
    """By taskset, the code that scored its latest group."""


def read_position(saved: Mapping[str, Any] | None, seed: int) -> Position:
    try:
        return msgspec.convert(saved, Position) if saved is not None else Position(1, seed, {}, [])
    except msgspec.ValidationError as error:
        raise RequestError("invalid", f"this is not a saved position: {error}") from None


def not_weights(weights: object) -> RequestError:
    return RequestError("invalid", f"weights maps tasksets to their shares, as in {{'gsm8k': 1}}, not {weights!r}")


class Mix:
    """Draws examples in proportion to their tasksets' weights, each taskset in a new order for each pass."""

    def __init__(self, weights: Mapping[str, float] | None, info: wire.ServerInfo, n: int, position: Position) -> None:
        self._n, self._seed, self._cursors = n, position.seed, position.cursors
        self._left_out: dict[str, set[int]] = {}
        """By taskset, the server's bad rows. They are not saved, since a row may be mended."""
        self._first_weights = self._shares(dict.fromkeys(info.tasksets, 1.0) if weights is None else weights, info)
        self._weights = self._first_weights
        # A restarted trainer passes the weights that it began with. Only other ones are meant to undo an update.
        if position.weights and (weights is None or self._first_weights == position.first_weights):
            self._weights = self._shares(position.weights, info)
            self._first_weights = position.first_weights or self._first_weights
        self._check_not_empty(self._weights, self._cursors)
        self._to_repeat = deque(Pick(*pick) for pick in position.pending)
        self._pending = Counter(self._to_repeat)
        self._to_retry: dict[str, deque[int]] = {}

    @property
    def tasksets(self) -> list[str]:
        return list(self._weights)

    def __iter__(self) -> Iterator[Pick]:
        while self._to_repeat:
            if (pick := self._to_repeat.popleft()).taskset not in self._weights:
                self.retry(pick)
            elif self._still_wanted(pick):
                yield pick
        while True:
            for name, weight in self._weights.items():  # smooth weighted round robin: exact shares, evenly spread
                self._cursors[name].credit += weight
            name = max(self._weights, key=lambda name: self._cursors[name].credit)
            self._cursors[name].credit -= 1
            yield self._draw(name)

    def done(self, pick: Pick) -> None:
        self._pending[pick] -= 1
        if not self._pending[pick]:
            del self._pending[pick]

    def retry(self, pick: Pick) -> None:
        """Draws a pending example again, in its taskset's next turn."""
        self._to_retry.setdefault(pick.taskset, deque()).append(pick.example_id)

    def update(
        self,
        info: wire.ServerInfo,
        weights: Mapping[str, float] | None,
        subsets: Mapping[str, set[int] | None],
        exclusions: Mapping[str, set[int] | None],
    ) -> None:
        """Changes what is drawn from now on. If it raises, nothing has changed."""
        shares = self._weights if weights is None else self._shares(weights, info)
        changed: dict[str, _Cursor] = {}
        for name in {*subsets, *exclusions, *shares}:
            old = self._cursor(name, info)
            subset, excluded = subsets.get(name, old.subset), exclusions.get(name, old.excluded) or set()
            if unknown := [id_ for id_ in (*(subset or ()), *excluded) if not 0 <= id_ < old.size]:
                message = f"unknown example {unknown[0]}; {name} has {old.size}, numbered from 0"
                raise RequestError("unknown_example", message)
            cursor = changed[name] = msgspec.structs.replace(old, subset=subset, excluded=excluded)
            if subset != old.subset:  # the pass goes on, with the newcomers, so that none is drawn twice in it
                drawn = (old.subset or set()) - set(old.rest_of_pass)
                self._shuffle_subset(name, cursor, (subset or set()) - drawn)
        self._check_not_empty(shares, changed)
        self._weights = shares
        self._cursors |= changed

    def position(self) -> Position:
        position = Position(1, self._seed, self._cursors, [(*pick,) for pick in self._pending.elements()])
        if self._weights != self._first_weights:
            position.weights, position.first_weights = self._weights, self._first_weights
        return position

    def _draw(self, name: str) -> Pick:
        while waiting := self._to_retry.get(name):
            if self._still_wanted(pick := Pick(name, waiting.popleft())):
                return pick
        cursor = self._cursors[name]
        while (example := self._advance(name, cursor)) in cursor.excluded or example in self._left_out[name]:
            pass
        self._pending[pick := Pick(name, example)] += 1
        return pick

    def _advance(self, name: str, cursor: _Cursor) -> int:
        if cursor.subset is None:
            passes, index = divmod(cursor.drawn, cursor.size)
            cursor.drawn += 1
            return _shuffled(cursor.size, f"{self._seed}/{name}/{passes}")[index]
        if not cursor.rest_of_pass:
            self._shuffle_subset(name, cursor, cursor.subset)
        return cursor.rest_of_pass.pop()

    def _shuffle_subset(self, name: str, cursor: _Cursor, examples: set[int]) -> None:
        cursor.subset_shuffles += 1
        order = random.Random(f"{self._seed}/{name}/subset/{cursor.subset_shuffles}")
        cursor.rest_of_pass = order.sample(sorted(examples), len(examples))

    def _still_wanted(self, pick: Pick) -> bool:
        """Returns whether a pending example may run again, and forgets it if not."""
        name, example = pick
        if not (allowed := self._cursors[name].allows(example) and example not in self._left_out[name]):
            self.done(pick)
        return allowed

    def _check_not_empty(self, shares: Mapping[str, float], cursors: Mapping[str, _Cursor]) -> None:
        for name in shares:
            cursor, barred = cursors[name], cursors[name].excluded | self._left_out[name]
            if len(barred) == cursor.size if cursor.subset is None else cursor.subset <= barred:
                raise RequestError("invalid", f"the subset and exclusions leave {name} no example; give it weight 0")

    def _cursor(self, name: str, info: wire.ServerInfo) -> _Cursor:
        if name not in info.tasksets and (refusal := wire.run_refusal(info, wire.Run(0, name, 0, ""))):
            raise refusal
        size, self._left_out[name] = info.tasksets[name].size, set(info.tasksets[name].left_out)
        if (cursor := self._cursors.setdefault(name, _Cursor(size))).size != size:
            raise RequestError("invalid", f"{name} had {cursor.size} examples when this was saved, and has {size}")
        return cursor

    def _shares(self, weights: Mapping[str, float], info: wire.ServerInfo) -> dict[str, float]:
        if not isinstance(weights, Mapping):
            raise not_weights(weights)
        total = sum(weights.values())
        if not 0 < total < math.inf or min(weights.values()) < 0:
            raise RequestError("invalid", "weights must be finite and not negative, and one must be above 0")
        shares = {name: float(weight / total) for name, weight in sorted(weights.items()) if weight}
        for name in shares:
            if refusal := wire.run_refusal(info, wire.Run(0, name, 0, "", self._n)):
                raise refusal
            self._cursor(name, info)
        return shares


@lru_cache(maxsize=64)
def _shuffled(size: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(size), size)
