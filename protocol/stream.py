"""Runs one call of a client: sends its examples as requests, a window at a time, and decodes the results."""

import contextlib
import difflib
import operator
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, SupportsIndex, TypeVar

import msgspec
from msgspec.structs import replace

from envserver.protocol import features, framing
from envserver.protocol import messages as wire
from envserver.protocol.connection import Connection
from envserver.protocol.errors import EnvServerError, RequestError
from envserver.protocol.ledger import Ending, Ledger
from envserver.protocol.output import Prefix, RolloutError, RolloutOutput, void
from envserver.protocol.policy import staleness_message
from envserver.protocol.request import ARRAY_FIELDS, RunSpec, Sampling

Example = SupportsIndex | Mapping[str, Any] | Prefix
T = TypeVar("T")

_LEAST_WINDOW = 1024
_WINDOW_BYTES = 64 << 20
_outputs = msgspec.msgpack.Decoder(list[RolloutOutput])


class Pick(NamedTuple):
    """An example that names its own taskset."""

    taskset: str
    example_id: int


@dataclass(frozen=True)
class Order:
    """The arguments of one call to `rollouts`, `groups` or `batches`."""

    examples: Iterable[Example | Pick]
    n: int
    taskset: str | None
    model: str | None
    sampling: Mapping[str, Any] | None
    state_columns: Sequence[str]
    priority: int
    timeout: float | None
    max_in_flight: int | None
    max_staleness: int | None
    whole_groups: bool


class Stream:
    """Keeps a window of requests open, and hands over their outputs.

    It runs in the caller's thread, except for `_arrive`. `wake` is called when there may be something to take.
    """

    def __init__(self, order: Order, info: wire.ServerInfo, connection: Connection, wake: Callable[[], None]) -> None:
        self._order = order
        self._info = info
        self._connection = connection
        self._wake = wake
        self._taskset = next(iter(info.tasksets)) if order.taskset is None else order.taskset
        self._is_ambiguous = order.taskset is None and len(info.tasksets) > 1
        self._spec = _spec(order)
        for name in ARRAY_FIELDS:
            if getattr(self._spec.sampling, name):
                features.require(info.features, "arrays", name)
        self._payload = _encode(self._spec)
        self._template = _template(order, self._taskset)
        # This checks all but the example's id.
        if not self._is_ambiguous and (refusal := wire.run_refusal(info, replace(self._template, inline=True))):
            raise refusal
        self._examples: Iterator[tuple[int, Example | Pick]] | None = enumerate(order.examples)
        self._name = os.urandom(6).hex()
        self._arrived: deque[tuple[wire.Run, Ending]] = deque()
        self._asleep = False
        self._partial: dict[str, list[tuple[int, list[RolloutOutput]]]] = {}
        self._own_payloads: dict[str, tuple[int, dict[str, Any] | None]] = {}
        """The size and the inline task of each open request that does not have the shared payload."""
        self._own_bytes = 0
        self._in_flight = 0
        self._window = 0
        self._has_begun = False
        self._error: Exception | None = None
        self._singles: deque[RolloutOutput] = deque()
        self._pid = os.getpid()
        self.held = 0
        """Rollouts that the caller has taken and is holding back. They still count towards the window."""
        self.stretch = 0.0
        """The share of the window that may be started beyond it, while no result is waiting to be taken."""

    def take(self) -> list[RolloutOutput] | None:
        """Returns the next outputs, an empty list when the caller must wait for `wake`, or None at the end."""
        self.refuse_fork()
        while not self._singles:
            # While results are waiting, refill only once an eighth of the window is free, so requests go together.
            if not self._arrived or self._in_flight <= self._window - self._window // 8:
                self.refill()
            if not self._in_flight:
                if self._error:
                    raise self._error
                return None
            self._asleep = True
            if not self._arrived:
                return []
            self._asleep = False
            if outputs := self._open(*self._arrived.popleft()):
                self.void_stale(outputs)
                if self._order.whole_groups or len(outputs) == 1:
                    return outputs
                self._singles += outputs
        return [self._singles.popleft()]

    def refuse_fork(self) -> None:
        """Raises in a forked child, which would get its parent's results again, and then wait for ever."""
        if os.getpid() != self._pid:
            raise EnvServerError("an iterator does not survive a fork; make a client in each process")

    def add_tasksets(self, info: wire.ServerInfo) -> None:
        """Learns of tasksets that the server has gained. The known ones keep their fingerprints."""
        self._info = replace(self._info, tasksets=info.tasksets | self._info.tasksets)

    @property
    def info(self) -> wire.ServerInfo:
        return self._info

    @property
    def groups_in_flight(self) -> int:
        return self._window // self._order.n

    def close(self) -> None:
        if self._in_flight:
            with contextlib.suppress(EnvServerError):  # a closed client has cancelled everything
                self._connection.post(lambda ledger: ledger.cancel(self._arrive))

    def _arrive(self, run: wire.Run, ending: Ending) -> None:
        self._arrived.append((run, ending))
        if self._asleep:
            self._asleep = False
            self._wake()

    def refill(self) -> None:
        if self._examples is None:
            return
        order = self._order
        window = order.max_in_flight or max(_LEAST_WINDOW, 2 * self._connection.ledger.capacity)
        if not self._arrived:
            window += int(window * self.stretch)
        window = self._window = min(window, self._info.max_in_flight)
        requests: list[tuple[wire.Run, bytes]] = []
        room = window - self.held
        try:
            while not self._in_flight or (self._in_flight + order.n <= room and self._own_bytes < _WINDOW_BYTES):
                requests += self._requests(*next(self._examples))
                self._in_flight += order.n
        except StopIteration:
            self._examples = None
        except Exception as error:
            if not self._has_begun:
                self._in_flight = 0
                raise
            self._examples, self._error = None, error  # what has begun is delivered first
        if requests:
            self._has_begun = True
            self._connection.post(lambda ledger: self._submit(ledger, requests))

    def _submit(self, ledger: Ledger, requests: list[tuple[wire.Run, bytes]]) -> None:
        awaits_turns = "overdue" in self._info.features
        for run, payload in requests:
            ledger.submit(run, payload, self._arrive, self._order.timeout, awaits_turns)

    def _requests(self, position: int, example: Example | Pick) -> list[tuple[wire.Run, bytes]]:
        group, payload = f"{self._name}-{position}", self._payload
        task = None
        if isinstance(example, Prefix):
            features.require(self._info.features, "replay", "an example from prefix()")
            parent, task = example.rollout, example.rollout.inline_task
            run = replace(
                self._template, group=group, taskset=parent.task, example_id=parent.example_id, inline=task is not None
            )
            sent = replace(example, rollout=replace(parent, inline_task=None))
            payload = _encode(replace(self._spec, task=task, prefix=sent))
        elif self._is_ambiguous:
            raise RequestError("unknown_taskset", f"say which taskset: the server has {', '.join(self._info.tasksets)}")
        elif isinstance(example, Pick):
            run = replace(self._template, group=group, taskset=example.taskset, example_id=example.example_id)
        elif not isinstance(example, int) and isinstance(example, Mapping):
            run = replace(self._template, group=group, example_id=position, inline=True)
            payload = _encode(replace(self._spec, task=(task := dict(example))))
        else:
            run = replace(self._template, group=group, example_id=example_id(example))
        if refusal := wire.run_refusal(self._info, run):
            raise refusal
        taskset = self._info.tasksets[run.taskset]
        run.fingerprint, together = taskset.fingerprint, run.n == 1 or taskset.scores_groups
        runs = [run] if together else [replace(run, n=1, first=index) for index in range(run.n)]
        if payload is not self._payload:
            self._own_payloads |= {f"{group}-{run.first}": (len(payload), task) for run in runs}
            self._own_bytes += len(payload) * len(runs)
        return [(run, payload) for run in runs]

    def _open(self, run: wire.Run, ending: Ending) -> list[RolloutOutput]:
        self._in_flight -= run.n
        size, task = self._own_payloads.pop(f"{run.group}-{run.first}", (0, None)) if self._own_payloads else (0, None)
        self._own_bytes -= size
        if isinstance(ending, EnvServerError):
            self._examples, self._error = None, self._error or ending
            return []
        outputs = read_result(run, ending)
        for output in outputs if task is not None else ():
            output.inline_task = task
        if not self._order.whole_groups or run.n == self._order.n:
            return outputs
        members = self._partial.setdefault(run.group, [])
        members.append((run.first, outputs))
        if len(members) < self._order.n:
            return []
        group = [member[0] for _, member in sorted(self._partial.pop(run.group), key=operator.itemgetter(0))]
        _void_old_code(group)
        return group

    def void_stale(self, outputs: list[RolloutOutput]) -> None:
        """Turns stale rollouts into errors. Workers check too, but the policy may have moved on since."""
        if self._order.max_staleness is None:
            return
        current = self._connection.ledger.policy_version(self._order.model or self._info.endpoint.model)
        for output in outputs:
            message = staleness_message(output.policy_version, current, self._order.max_staleness)
            if message and not output.errors and not all(turn.replayed for turn in output.trajectory):
                void(output, RolloutError("StaleRollout", message, "delivery"))


def _void_old_code(group: list[RolloutOutput]) -> None:
    """Keeps a group from mixing two codes, as it may after a restart, or if the old workers die during a reload."""
    scored = [output for output in group if output.reward is not None]
    if len({output.code for output in scored}) > 1:
        latest = max(scored, key=lambda output: output.timing.start).code
        for output in scored:
            if output.code != latest:
                message = f"it was scored by the code {output.code}, and the rest of its group by {latest}"
                void(output, RolloutError("StaleRollout", message, "delivery"))


def start_order(output: RolloutOutput) -> int:
    """Returns how many groups the output's stream started before the output's own."""
    return int(output.group_id.rpartition("-")[2])


def read_result(run: wire.Run, result: bytes | wire.Failed) -> list[RolloutOutput]:
    if isinstance(result, wire.Failed):
        return run.failed_outputs(result.attempt, result.error)
    try:
        outputs: list[RolloutOutput] = framing.decode(_outputs, result, "result")
    except RequestError as error:  # one odd rollout must not end the stream
        return run.failed_outputs(1, RolloutError("InternalError", error.message, "delivery"))
    return outputs


def example_id(example: Any) -> int:
    if isinstance(example, bool) or not hasattr(example, "__index__"):
        raise RequestError("invalid", f"an example is an integer id or a dict of task fields, not {example!r:.80}")
    return operator.index(example)


def _template(order: Order, taskset: str) -> wire.Run:
    if isinstance(order.examples, str | Mapping) or not isinstance(order.examples, Iterable):
        raise RequestError("invalid", "examples is an iterable of ids or of dicts; put a single one in a list")
    for name in ("timeout", "max_in_flight"):
        if (limit := getattr(order, name)) is not None and not (isinstance(limit, Real) and float(limit) > 0):
            raise RequestError("invalid", f"{name} must be a number above 0, not {limit!r}")
    fields = {"id": 0, "taskset": taskset, "example_id": 0, "group": "", "n": order.n, "priority": order.priority}
    return convert(fields, wire.Run)


def _spec(order: Order) -> RunSpec:
    sampling = {name: value for name, value in (order.sampling or {}).items() if value is not None}
    for name in sampling.keys() - set(Sampling.__struct_fields__):
        close = difflib.get_close_matches(str(name), Sampling.__struct_fields__, n=1)
        hint = f"did you mean {close[0]!r}?" if close else "an engine's own fields go in 'extra_body'"
        raise RequestError("invalid", f"unknown sampling key {name!r}; {hint}")
    fields = {name: getattr(order, name) for name in ("model", "state_columns", "max_staleness")}
    return convert(fields | {"sampling": sampling}, RunSpec)


def convert(fields: dict[str, Any], kind: type[T]) -> T:
    framing.check_nesting(fields, "request")
    try:
        return msgspec.convert(msgspec.to_builtins(fields, enc_hook=_from_array), kind)
    except (ValueError, TypeError) as error:
        raise RequestError("invalid", str(error).replace("$.", "")) from None


def _from_array(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # numpy's and torch's scalars and arrays
        raise TypeError(f"a {type(value).__name__} cannot be sent")
    return value.tolist()


def _encode(spec: RunSpec) -> bytes:
    framing.check_nesting(spec.task, "task")
    try:
        payload = msgspec.msgpack.encode(spec, enc_hook=_from_array)
    except (TypeError, ValueError, OverflowError) as error:
        raise RequestError("invalid", f"the request cannot be encoded: {error}") from None
    if refusal := wire.size_refusal(payload):
        raise refusal
    return payload
