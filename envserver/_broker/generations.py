"""Decides which workers belong to the pool, and hands the work over to new ones at a reload.

A generation is one configuration and one state of the tasksets' code. Its first worker for each taskset sets what the
others must match. A job runs only on workers of its own generation, so no group mixes two.
"""

from collections import defaultdict

from envserver._broker.clients import refusal
from envserver._broker.config import ServeConfig
from envserver._broker.state import BrokerState, Job, Worker
from envserver.protocol import features
from envserver.protocol import messages as wire
from envserver.protocol.catalog import Endpoint, TasksetInfo
from envserver.protocol.output import RolloutError


class _Generation:
    def __init__(self, config: ServeConfig) -> None:
        for_workers = config.for_workers()
        self.config = for_workers.to_json()
        self.digest = wire.digest(self.config)
        self.names = list(for_workers.tasksets)
        self.tasksets: dict[str, TasksetInfo] = {}
        self.endpoint: Endpoint | None = None


class Generations:
    def __init__(self, state: BrokerState, config: ServeConfig) -> None:
        self.reloads = 0
        self._state = state
        self._config = config
        self._open = {state.generation: _Generation(config)}
        """Those that workers may join: the current one, and one that is loading."""
        self._latest = state.generation

    def welcome(self, hello: wire.Hello) -> wire.Welcome:
        generation = self._open.get(self.number(hello)) or self._open[self._state.generation]
        return wire.Welcome(generation.config, generation.endpoint)

    def number(self, message: wire.Hello | wire.Join) -> int:
        return self._state.generation if message.generation is None else message.generation

    def admit(self, join: wire.Join) -> wire.Refused | None:
        """Takes in what a worker serves, or returns why it may not join."""
        generation = self._open.get(self.number(join))
        if generation is None or join.config_digest != generation.digest:
            return wire.Refused("stale_config", "the broker's configuration has changed")
        for name, theirs in join.catalog.tasksets.items():
            if difference := _difference(name, generation.tasksets.get(name, theirs), theirs):
                return wire.Refused("tasks_differ", difference)
        generation.tasksets |= join.catalog.tasksets
        generation.endpoint = generation.endpoint or join.catalog.endpoint
        self._publish()
        return None

    def begin(self, config: ServeConfig) -> int:
        """Opens a generation, and returns its number. Its workers get no work until `commit`."""
        self._latest += 1
        self._open[self._latest] = _Generation(config)
        return self._latest

    def abandon(self, number: int) -> None:
        del self._open[number]

    def commit(self, number: int) -> None:
        """Gives a generation all the groups that have not begun."""
        state, old = self._state, self._state.generation
        del self._open[old]
        state.generation, self.reloads = number, self.reloads + 1
        self._publish()
        for client in state.clients.values():
            groups = defaultdict(list)
            for job in client.jobs.values():
                if job.generation == old:
                    groups[job.run.group].append(job)
            for group, jobs in groups.items():
                # A group's requests start in order, so if the first is gone, it has been delivered.
                has_begun = any(job.attempts or job.ending for job in jobs) or all(job.run.first for job in jobs)
                if has_begun or any(map(self._refusal, jobs)):
                    state.pinned[client.peer, group] = old
                else:
                    for job in jobs:
                        state.renew(job)

    def is_done_with(self, worker: Worker) -> bool:
        """Returns whether a worker's generation is over, and has no work left for it."""
        if worker.generation in self._open or worker.jobs:
            return False
        return not any(worker.serves(job.run.taskset, job.generation) for job in self._left_behind())

    def tick(self) -> None:
        """Moves on the jobs whose old workers are gone. A client voids the rest of such a group."""
        state = self._state
        if not (state.pinned or (state.queued and self.reloads)):
            return
        served = {(name, w.generation) for w in state.workers.values() if not w.vitals.leaving for name in w.tasksets}
        living = {generation for _, generation in served}
        state.pinned = {group: generation for group, generation in state.pinned.items() if generation in living}
        for job in self._left_behind():
            if (job.run.taskset, job.generation) in served:
                continue
            if error := self._refusal(job):
                state.finish(job, wire.Failed(job.run.id, max(1, job.attempts), error))
            else:
                state.renew(job)

    def _left_behind(self) -> list[Job]:
        state = self._state
        jobs = [job for lane in state.lanes.values() if lane.generation != state.generation for job in lane.jobs]
        return jobs + [job for job in state.suspects if job.generation != state.generation]

    def _refusal(self, job: Job) -> RolloutError | None:
        error = self._state.info and refusal(self._state.info, job.run)
        return RolloutError("InvalidRequest", error.message, "request") if error else None

    def _publish(self) -> None:
        """Tells clients what is served: once this host's workers have loaded it all, or as other hosts bring it."""
        state, generation = self._state, self._open[self._state.generation]
        loaded = {name: generation.tasksets[name] for name in generation.names if name in generation.tasksets}
        loaded |= generation.tasksets
        is_whole = len(loaded) >= len(generation.names)
        if generation.endpoint and (is_whole or not self._config.workers):
            most = self._config.broker.max_in_flight
            state.info = wire.ServerInfo(wire.VERSION, loaded, generation.endpoint, most, features.OFFERED)
            state.unloaded = [] if is_whole else [name for name in generation.names if name not in loaded]


def _difference(name: str, ours: TasksetInfo, theirs: TasksetInfo) -> str | None:
    if ours.code != theirs.code:
        return (
            f"this worker's taskset code differs from the pool's, for {name}; "
            "after an edit, send the server SIGHUP, and after an upgrade, restart it"
        )
    if ours != theirs:
        return (
            f"this worker's tasks for {name} differ from the pool's ({theirs.size} against {ours.size}); "
            "every worker needs the same data, and load_tasks must give the same tasks each time"
        )
    return None
