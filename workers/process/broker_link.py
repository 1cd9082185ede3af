"""A worker's side of its link to the broker: takes assignments, returns results, and says what it holds."""

import asyncio
import contextlib
import os
import signal
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import msgspec
import structlog

from envserver.protocol import framing
from envserver.protocol import messages as wire
from envserver.protocol.catalog import Catalog
from envserver.protocol.dialer import Dialer
from envserver.protocol.errors import EnvServerError, RequestError
from envserver.protocol.keys import KeyFile
from envserver.protocol.output import RolloutError, RolloutOutput
from envserver.protocol.policy import Holder, PolicyState
from envserver.protocol.request import RunSpec
from envserver.protocol.status import Outcome, Vitals
from envserver.workers import user_code
from envserver.workers.errors import InternalError, RolloutFault
from envserver.workers.process.gc_timer import GcTimer
from envserver.workers.process.parent_link import ParentLink, exit_unless_called_again
from envserver.workers.process.slots import Host, Slots
from envserver.workers.process.vitals import VitalsMeter
from envserver.workers.running.environment import Environment
from envserver.workers.running.lifecycle import Job, RolloutRun, run_job
from envserver.workers.running.outputs import SELF_CANCELLED, as_error, encode_outputs
from envserver.workers.running.services import Services
from envserver.workers.runtimes import host_health

log = structlog.get_logger()

_STUCK_THREAD_LIMIT = 10.0
_MESSAGE_CHARS = 200
_LONELY_BEATS = 5
"""A worker that is leaving, and holds nothing, waits this many heartbeats for the broker's `Stop`, and then goes."""

_spec_decoder = msgspec.msgpack.Decoder(RunSpec)


class _Attempt(NamedTuple):
    assign: wire.Assign
    task: asyncio.Task[None]
    members: list[RolloutRun]


class BrokerLink:
    def __init__(
        self,
        environments: dict[str, Environment],
        services: Services,
        config_digest: str,
        generation: int | None,
        parent: ParentLink,
    ) -> None:
        self._environments = environments
        self._services = services
        self._config_digest = config_digest
        self._generation = generation
        self._parent = parent
        self._options = services.config.worker
        self._gates = services.inference.gates
        self._meter = VitalsMeter()
        self._slots = Slots(self._options, Host())
        self._gc_timer = GcTimer()
        self._loop = asyncio.get_running_loop()
        self._stopped: asyncio.Future[None] = self._loop.create_future()
        self._jobs: dict[int, _Attempt] = {}
        self._cancelled: set[asyncio.Task[None]] = set()
        self._epoch = 0
        self._seen = 0
        self._holders: list[Holder] = []
        self._joined = False
        self._leaving = False
        self._ended = 0

    async def serve(self, name: str, address: str, key: KeyFile | None) -> None:
        self._dialer: Dialer[wire.ToWorker] = Dialer(
            address, key, wire.ToWorker, self._receive, self._pulse, self._stop, name.encode()
        )
        self._parent.on_cut = lambda: self._loop.call_soon_threadsafe(self._stop)
        self._loop.add_signal_handler(signal.SIGTERM, self._terminate)
        host_health.watch_signals()
        self._services.inference.replicas.on_change = self._gates.on_drained = self._pulse
        chores = [asyncio.create_task(self._beat()), asyncio.create_task(self._meter.watch_loop())]
        try:
            await self._stopped
        finally:
            for chore in chores:
                chore.cancel()
            self._dialer.close(linger=0.5)
            self._abort(list(self._jobs))
            if self._cancelled:
                await asyncio.wait(self._cancelled)

    def _receive(self, message: wire.ToWorker, payload: bytes) -> None:
        match message:
            case wire.Assign() if message.epoch == self._epoch and message.ticket not in self._jobs:
                self._obey(message)
                members: list[RolloutRun] = []
                task = self._loop.create_task(self._work(message, payload, members))
                self._jobs[message.ticket] = _Attempt(message, task, members)
            case wire.Abort() if message.epoch == self._epoch:
                self._abort(message.tickets)
            case wire.Expire() if message.epoch == self._epoch and message.ticket in self._jobs:
                self._expire(self._jobs[message.ticket], message.timeout)
            case wire.Inspect() if message.epoch == self._epoch:
                self._inspect(message)
            case wire.Beat() if message.epoch == self._epoch:
                self._seen, self._holders = message.last_ticket, message.holders
                self._obey(message)
                if not self._joined:
                    self._joined = True
                    self._parent.report_ready()
            case wire.Rejoin():
                self._join(message.epoch)
            case wire.Stop() | wire.Refused(code="stale_config"):  # the pool starts a fresh worker, if it wants one
                self._stop()
            case wire.Refused():
                self._stop(RequestError(message.code, message.message))

    def _obey(self, message: wire.Assign | wire.Beat) -> None:
        if message.policy.revision > self._gates.revision:
            self._gates.obey(message.policy, message.models)
            self._loop.call_soon(self._pulse)  # the trainer is waiting to hear it

    def _join(self, epoch: int) -> None:
        if self._leaving:
            self._stop()
            return
        if epoch != self._epoch:
            self._abort(list(self._jobs))
            self._epoch, self._seen = epoch, 0
            self._gates.obey(PolicyState(), {})
        tasksets = {name: environment.info for name, environment in self._environments.items()}
        limits = {name: each.concurrency for name, each in self._environments.items() if each.concurrency}
        catalog = Catalog(tasksets, self._services.inference.endpoint, limits)
        self._dialer.send(
            wire.Join(epoch, self._slots.rollouts, catalog, self._config_digest, self._holders, self._generation)
        )

    async def _work(self, assign: wire.Assign, payload: bytes, members: list[RolloutRun]) -> None:
        run = assign.run
        try:
            with user_code.Blame(InternalError, "envserver"):
                outputs = await self._outputs(assign, payload, members)
                result = encode_outputs(outputs)
        except RolloutFault as fault:
            log.exception("a request failed inside envserver")
            outputs = run.failed_outputs(assign.attempt, as_error(fault, "delivery"))
            result = encode_outputs(outputs)
        except asyncio.CancelledError:
            if not self._is_wanted(assign):
                raise
            outputs = run.failed_outputs(assign.attempt, as_error(SELF_CANCELLED, "run"))
            result = encode_outputs(outputs)
        if self._is_wanted(assign):
            del self._jobs[assign.ticket]
            self._ended += run.n
            if any(output.errors for output in outputs):
                self._gc_timer.soon()
            self._dialer.send(wire.Finished(assign.epoch, assign.ticket, [_outcome(out) for out in outputs]), result)

    def _is_wanted(self, assign: wire.Assign) -> bool:
        attempt = self._jobs.get(assign.ticket)
        return attempt is not None and attempt.assign is assign

    def _expire(self, attempt: _Attempt, timeout: float) -> None:
        """Returns the turns so far at once, and then cancels the rollouts, whose teardowns may take long."""
        assign, outputs = attempt.assign, []
        for member in attempt.members:
            place, output = member.whereabouts(), member.so_far()
            where = f"it was in {place.stage}, with {place.turns} turns, waiting for {place.waits_for}"
            stage = "score" if place.stage == "teardown" else place.stage
            output.errors = [wire.deadline_error(timeout, where, stage)]
            output.code = self._environments[output.task].code
            outputs.append(output)
        outputs = outputs or assign.run.failed_outputs(
            assign.attempt, wire.deadline_error(timeout, "it had just begun")
        )
        result = encode_outputs(outputs)
        self._abort([assign.ticket])
        self._dialer.send(wire.Finished(assign.epoch, assign.ticket, [_outcome(out) for out in outputs]), result)

    def _inspect(self, inspect: wire.Inspect) -> None:
        found = []
        for member in self._members():
            place = member.whereabouts()
            if place.id == inspect.rollout:
                place.so_far = encode_outputs([msgspec.structs.replace(member.so_far(), branches=[])])
            if inspect.rollout in (None, place.id):
                found.append(place)
        self._dialer.send(wire.Inspected(inspect.epoch, inspect.inquiry, found))

    def _members(self) -> list[RolloutRun]:
        return [member for attempt in self._jobs.values() for member in attempt.members]

    async def _outputs(self, assign: wire.Assign, payload: bytes, members: list[RolloutRun]) -> list[RolloutOutput]:
        run = assign.run
        try:
            spec = _read_spec(payload) if run.inline else _read_shared_spec(payload)
            if run.inline != (spec.task is not None):
                raise RequestError("malformed", "a request carries a task if, and only if, it is marked inline")
        except RequestError as error:
            return run.failed_outputs(assign.attempt, RolloutError("InvalidRequest", error.message, "request"))
        environment = self._environments[run.taskset]
        outputs = await run_job(Job(run, spec, assign.attempt, environment, self._services), members)
        for output in outputs:
            output.code = environment.code
        return outputs

    def _abort(self, tickets: list[int]) -> None:
        for ticket in tickets:
            if attempt := self._jobs.pop(ticket, None):
                task = attempt.task
                task.cancel()
                self._gc_timer.soon()
                self._cancelled.add(task)  # it may have a sandbox to destroy
                task.add_done_callback(self._cancelled.discard)

    async def _beat(self) -> None:
        idle_beats = 0
        while idle_beats < _LONELY_BEATS:
            exit_unless_called_again(self._options.wedged_after + wire.HEARTBEAT)
            await asyncio.sleep(wire.HEARTBEAT)
            self._pulse(is_beat=True)
            idle_beats = idle_beats + 1 if self._leaving and not self._jobs else 0
        self._stop()

    def _pulse(self, is_beat: bool = False) -> None:
        vitals, calls = self._meter.read(), self._gates.calls_open()
        most_memory = self._options.max_memory_mb
        # A worker that has done nothing yet stays, or too low a limit would keep all work from starting.
        if most_memory and vitals.memory_mb > most_memory and self._ended:
            self._leave(f"it uses {vitals.memory_mb:.0f} MB")
        if user_code.longest_stuck() > _STUCK_THREAD_LIMIT:
            self._leave("a thread of a taskset's code cannot be stopped")
        vitals.model_calls, vitals.leaving = sum(calls.values()), self._leaving
        vitals.paused = self._services.inference.replicas.holding
        vitals.stages = dict(Counter(member.time_goes_to for member in self._members()))
        vitals.sick_replicas = self._services.inference.replicas.sick()
        if is_beat:
            self._resize(vitals)
        held, capacity = list(self._jobs), self._slots.rollouts
        self._dialer.send(wire.Pulse(self._epoch, self._seen, held, vitals, self._gates.revision, [*calls], capacity))

    def _resize(self, vitals: Vitals) -> None:
        graders, has_sandboxes = (
            self._services.graders,
            any(each.sandboxes.in_use for each in self._environments.values()),
        )
        self._slots.beat(vitals, self._ended, sum(os.times()[:4]) + graders.cpu_seconds, has_sandboxes)
        graders.resize(self._slots.graders)

    def _terminate(self) -> None:
        host_health.note_stop_signal()
        self._leave("it was asked to")

    def _leave(self, reason: str) -> None:
        if not self._leaving:
            log.info("this worker finishes its rollouts and leaves", reason=reason)
            self._leaving = True
            self._parent.report_leaving()
            self._loop.call_soon(self._pulse)

    def _stop(self, error: EnvServerError | None = None) -> None:
        with contextlib.suppress(asyncio.InvalidStateError):
            self._stopped.set_exception(error) if error else self._stopped.set_result(None)


def _read_spec(payload: bytes) -> RunSpec:
    spec: RunSpec = framing.decode(_spec_decoder, payload, "payload")
    framing.check_nesting([spec.task, spec.sampling.extra_body], "payload")
    return spec


_read_shared_spec = lru_cache(maxsize=8)(_read_spec)
"""Every request of one call has the same payload."""


def _outcome(output: RolloutOutput) -> Outcome:
    timing, error = output.timing, output.error
    fault = error or output.floored
    return Outcome(
        output.reward,
        error.type if error else None,
        output.is_truncated,
        sum(turn.usage.completion_tokens for turn in output.trajectory),
        timing.setup,
        timing.model,
        max(0.0, timing.run - timing.model),
        timing.finalize,
        timing.score,
        error is not None and error.stage in ("setup", "run") and not output.trajectory,
        " ".join(fault.message[:_MESSAGE_CHARS].split()) if fault else "",
        output.floored.type if output.floored else None,
    )
