"""Builds training batches from the first groups to finish. Slower groups count towards a later batch."""

import logging
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, SupportsIndex

import msgspec

from envserver.protocol.errors import EnvServerError, RequestError
from envserver.protocol.group_filter import Filter, GroupFilter
from envserver.protocol.mix import Mix, Position
from envserver.protocol.output import RolloutOutput
from envserver.protocol.overtaking import OvertakingWindow
from envserver.protocol.retries import Retries
from envserver.protocol.stream import Pick, Stream, example_id

Group = list[RolloutOutput]
Batch = list[Group]
ExampleIds = Mapping[str, Iterable[SupportsIndex] | None]

_LEAST_DROPS_TO_GIVE_UP = 1000
_MOST_STRETCH = 1.0
_MEMORY = 0.99
"""The weight that earlier groups keep in the mean time of a set-up, as each further group ends."""

log = logging.getLogger("envserver")


class CodeChange(NamedTuple):
    taskset: str
    before: str
    after: str


class BatchBuilder:
    """Collects finished groups into batches, and drops those that cannot be trained on. Any thread may call it."""

    def __init__(
        self,
        mix: Mix,
        stream: Stream,
        position: Position,
        size: int,
        drop_uniform: bool,
        window: int | None,
        stretches: bool,
    ) -> None:
        """One that `stretches` keeps more in flight, by as many rollouts as are likely to be in their set-up."""
        self.stream = stream
        self.dropped: Counter[str] = Counter()
        self.retries = Retries(mix, {Pick(name, id_): error for name, id_, error in position.given_up})
        self.code_changes: list[CodeChange] = []
        self._mix = mix
        self._size = size
        self._drop_uniform = drop_uniform
        self._window = None if window is None else OvertakingWindow(window)
        self._filter = None if isinstance(position.filter, str) else GroupFilter(position.filter or {})
        """None until a resumed stream is given its function again."""
        self._code = {name: (0.0, code) for name, code in position.code.items()}
        """By taskset, when the latest rollout started, and the code that scored it."""
        self._stretches = stretches
        self._setup_seconds = self._later_seconds = 0.0
        self._batch: Batch = []
        self._drops_in_a_row = 0
        self._lock = threading.RLock()

    def take(self) -> Batch | None:
        """Returns the next full batch, or None when the caller must wait."""
        self.stream.refuse_fork()  # before the lock, which another of the parent's threads may have held
        with self._lock:
            if self._filter is None:
                raise RequestError("invalid", "a function filtered the saved stream; give it to update(filter=) again")
            while len(self._batch) < self._size:
                if not (group := self._next_group()):
                    return None
                self._offer(group, self._filter)
            batch, self._batch = self._batch, []
            for group in batch:
                self._mix.done(_pick(group))
            self.stream.refill()  # the trainer is about to be busy
            return batch

    def lacks_taskset(self, *by_taskset: object) -> bool:
        """Returns whether these arguments name a taskset that the server did not have when last asked."""
        return any(isinstance(one, Mapping) and one.keys() - self.stream.info.tasksets.keys() for one in by_taskset)

    def update(
        self,
        weights: Mapping[str, float] | None,
        examples: ExampleIds | None,
        exclude: ExampleIds | None,
        rule: Filter | None,
    ) -> None:
        self.stream.refuse_fork()
        with self._lock:
            group_filter = self._filter if rule is None else GroupFilter(rule)
            self._mix.update(self.stream.info, weights, _id_sets(examples, "examples"), _id_sets(exclude, "exclude"))
            self._filter = group_filter

    def position(self) -> dict[str, Any]:
        self.stream.refuse_fork()
        with self._lock:
            position = self._mix.position()
            position.filter = self._filter.saved if self._filter else "function"
            position.given_up = [(*pick, error) for pick, error in self.retries.given_up.items()]
            position.code = {name: code for name, (_, code) in self._code.items()}
            saved: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(position, order="deterministic"))
            return saved

    def _next_group(self) -> Group | None:
        if self._window is None:
            return self.stream.take()
        while not (group := self._window.release()):
            if not (finished := self.stream.take()):
                return None
            self._window.add(finished)
            self.stream.held += len(finished)
        self.stream.held -= len(group)
        self.stream.void_stale(group)
        return group

    def _offer(self, group: Group, group_filter: GroupFilter) -> None:
        pick, scored = _pick(group), [output for output in group if output.reward is not None]
        error = next((output.error for output in group if output.error), None)
        self._notice_code(scored)
        if self._stretches:
            self._notice_setup(scored)
        if error and len(scored) < 2:
            self.retries.failed(pick, f"{error.type}: {error.message}")
            return self._drop(error.type, error.message)
        if len({output.code for output in scored}) > 1:  # its rewards cannot be compared with each other
            self._mix.retry(pick)
            return self._drop("code_changed", "two versions of the code scored it")
        self.retries.scored(pick)
        if self._drop_uniform and _is_uniform(scored):
            self._mix.done(pick)
            return self._drop("uniform", f"every reward was {' and '.join(map(str, scored[0].rewards.values()))}")
        if not group_filter.keeps(scored):
            self._mix.done(pick)
            return self._drop("filtered", "the filter refused it")
        self._drops_in_a_row = 0
        return self._batch.append(scored)

    def _notice_code(self, outputs: Group) -> None:
        for output in outputs:
            started, before = self._code.get(output.task, (0.0, output.code))
            if not output.code or output.timing.start < started:  # a straggler may still end on the old code
                continue
            self._code[output.task] = output.timing.start, output.code
            if output.code != before:
                self.code_changes.append(CodeChange(output.task, before, output.code))
                log.warning("the code that scores %s has changed, from %s to %s", output.task, before, output.code)

    def _notice_setup(self, outputs: Group) -> None:
        """A rollout in set-up has no tokens that could age, so it need not count towards the bound on their age."""
        setup, total = sum(each.timing.setup for each in outputs), sum(each.timing.total for each in outputs)
        self._setup_seconds = _MEMORY * self._setup_seconds + setup
        self._later_seconds = _MEMORY * self._later_seconds + total - setup
        if self._later_seconds > 0:
            self.stream.stretch = min(_MOST_STRETCH, self._setup_seconds / self._later_seconds)

    def _drop(self, reason: str, detail: str) -> None:
        self.dropped[reason] += 1
        self._drops_in_a_row += 1
        if self._drops_in_a_row >= max(_LEAST_DROPS_TO_GIVE_UP, 4 * self.stream.groups_in_flight):
            count, self._drops_in_a_row = self._drops_in_a_row, 0
            raise EnvServerError(f"{count} groups in a row were dropped; the last as {reason}: {detail}")


def _pick(group: Group) -> Pick:
    return Pick(group[0].task, group[0].example_id)


def _is_uniform(group: Group) -> bool:
    """Returns whether each agent got one reward throughout the group, which leaves none of them an advantage."""
    first: dict[str, float] = {}
    return all(first.setdefault(agent, got) == got for output in group for agent, got in output.rewards.items())


def _id_sets(by_taskset: ExampleIds | None, name: str) -> dict[str, set[int] | None]:
    if by_taskset is None:
        return {}
    if not isinstance(by_taskset, Mapping) or not all(isinstance(ids, Iterable | None) for ids in by_taskset.values()):
        raise RequestError("invalid", f"{name} maps tasksets to lists of ids, as in {{'gsm8k': [0, 5]}}")
    return {taskset: None if ids is None else set(map(example_id, ids)) for taskset, ids in by_taskset.items()}
