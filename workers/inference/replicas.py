"""The inference servers: which one takes a call, which are sick, and holding calls while all of them are down."""

import asyncio
import contextlib
import hashlib
import math
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field

import structlog

from envserver.workers.inference.connections import without_login
from envserver.workers.inference.http import HttpFailure
from envserver.workers.inference.versions import Labels

log = structlog.get_logger()

_PROBE_INTERVAL = 0.5
_FAILURES_IN_A_ROW = 3
_TRIAL_INTERVAL = 5.0
"""Seconds after which a replica that is avoided gets one real call, to show whether it is better."""
_SLOW = 4.0
"""A replica whose tokens take this many times as long as the quickest one's is slow. Less than that is noise."""
_NEVER_SLOW = 0.02
"""Seconds for a token. Below this, a hiccup of a few milliseconds in a short call would count as slowness."""
_REMEMBERED_SESSIONS = 2**14


@dataclass(eq=False)
class Replica:
    url: str
    down: bool = False
    """It does not answer a probe."""
    watch: asyncio.Task[None] | None = None
    """Probes it from a failed call until it answers again."""
    trouble: str = ""
    """What real calls have met, whatever a probe says: "failing" or "stalled". An answer clears it."""
    labels: Labels = field(default_factory=Labels)
    calls: dict[asyncio.Timeout, tuple[float, str]] = field(default_factory=dict)
    """When each open call began, and its session, oldest first. A lone replica keeps none."""
    needs_call: bool = False
    """It has been silent, so it gets the next new call whatever its load, to show whether it still answers."""
    failures: int = 0
    answered_at: float = -math.inf
    left_at: float = -math.inf
    """When a call last ended, in any way."""
    per_token: float = math.inf
    """The seconds that a token has taken here lately."""

    @property
    def root(self) -> str:
        return self.url.removesuffix("/v1")

    @property
    def name(self) -> str:
        return without_login(self.url)

    def is_due_a_trial(self, now: float) -> bool:
        return not self.calls and now >= self.left_at + _TRIAL_INTERVAL

    async def carry(self, sending: Awaitable[bytes], session_id: str) -> bytes:
        """Await a call's response, counting it as this replica's load, unless `drop_calls` comes first."""
        call = asyncio.timeout(None)
        try:
            async with call:
                self.calls[call], self.needs_call = (time.monotonic(), session_id), False
                return await sending
        except TimeoutError:
            raise HttpFailure(f"{self.name} stopped making progress") from None
        finally:
            self.calls.pop(call, None)
            self.left_at = time.monotonic()

    def drop_calls(self) -> None:
        while self.calls:
            self.calls.popitem()[0].reschedule(0)


class Replicas:
    def __init__(self, urls: list[str], is_up: Callable[[Replica], Awaitable[bool]], outage_wait: float) -> None:
        self.all = [Replica(url) for url in urls]
        self.on_change: Callable[[], None] = lambda: None
        self._is_up = is_up
        self._outage_wait = outage_wait
        self._all_down_since: float | None = None
        self._changed = asyncio.Event()
        self._homes: dict[str, Replica] = {}
        self._chores: list[asyncio.Task[None]] = []

    @property
    def holding(self) -> bool:
        """True while all replicas are down and `outage_wait` has not passed."""
        return self._wait_left() > 0

    def sick(self) -> dict[str, str]:
        """Say which replicas are down, stalled, failing or slow, by URL."""
        states = {
            replica: "down" if replica.down else replica.trouble or ("slow" if self._slowness(replica) > 1 else "")
            for replica in self.all
        }
        return {replica.name: state for replica, state in states.items() if state}

    def choose(self, session_id: str, tried: Collection[Replica] = ()) -> Replica:
        """Pick the replica for a call: among the healthiest, its session's own, unless that has far more to do."""
        if len(self.all) == 1:
            return self.all[0]
        now = time.monotonic()
        ranks = {
            each: (
                each.down,
                bool(each.trouble) and (bool(tried) or not each.is_due_a_trial(now)),
                each in tried,
                each.watch is not None,
            )
            for each in self.all
        }
        best = min(ranks.values())
        loads = {each: self._load(each, now) for each, rank in ranks.items() if rank == best}
        least, home = min(loads.values()), self._homes.get(session_id)
        # Moving a session loses its prefix cache, so it takes more than placing a new one.
        if home in loads and loads[home] <= 2 * least + 32 and self._slowness(home) == 1:
            return home
        # Rendezvous hashing: workers agree on a group's replica for as long as the loads are about even.
        chosen = max(
            [each for each in loads if each.needs_call and self._slowness(each) == 1]
            or [each for each, load in loads.items() if load <= 1.25 * least + 4],
            key=lambda each: hashlib.blake2b(f"{session_id} {each.url}".encode()).digest(),
        )
        self._homes[session_id] = chosen
        if len(self._homes) > 2 * _REMEMBERED_SESSIONS:
            self._homes = dict([*self._homes.items()][_REMEMBERED_SESSIONS:])
        return chosen

    async def settled(self, session_id: str, tried: Collection[Replica] = ()) -> Replica:
        """Return the session's replica once it is known to be up, or once `outage_wait` has passed."""
        while (replica := self.choose(session_id, tried)).watch and (self.holding or not replica.down):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._wait_left() if replica.down else None):
                    await self._changed.wait()
        return replica

    def record_answer(self, replica: Replica, per_token: float, now: float) -> None:
        replica.failures, replica.answered_at = 0, now
        known = replica.per_token
        replica.per_token = per_token if not 0 < known < math.inf else known**0.75 * per_token**0.25
        if replica.trouble:
            self.set_trouble(replica, "")

    def record_failure(self, replica: Replica) -> None:
        replica.failures += 1
        if replica.failures >= _FAILURES_IN_A_ROW and not replica.trouble and not replica.down:
            self.set_trouble(replica, "failing")

    def set_trouble(self, replica: Replica, trouble: str) -> None:
        if trouble == replica.trouble:
            return
        if trouble:
            log.warning(f"an inference server is {trouble}", url=replica.name)
        else:
            log.info("an inference server answers calls again", url=replica.name)
        replica.trouble = trouble
        self.on_change()

    def suspect(self, replica: Replica) -> None:
        """Start probing a replica, since one failed call may be chance."""
        replica.watch = replica.watch or asyncio.create_task(self._watch(replica))

    def give_up_on(self, replica: Replica) -> None:
        """Count a replica as down until it answers a probe."""
        self.suspect(replica)
        self._mark(replica, down=True)

    async def turns_out_down(self, replica: Replica) -> bool:
        while replica.watch and not replica.down:
            await self._changed.wait()
        return replica.down

    def watch_each(self, watch: Callable[[Replica], Awaitable[None]]) -> None:
        """Run `watch` for each replica, until `close`."""
        self._chores = [asyncio.ensure_future(watch(replica)) for replica in self.all]

    def close(self) -> None:
        for task in filter(None, [*self._chores, *(replica.watch for replica in self.all)]):
            task.cancel()

    def _load(self, replica: Replica, now: float) -> float:
        return 1 if replica.is_due_a_trial(now) else (len(replica.calls) + 1) * self._slowness(replica)

    def _slowness(self, replica: Replica) -> float:
        quickest = min((each.per_token for each in self.all if not each.down and not each.trouble), default=0)
        is_slow = quickest > 0 and max(_SLOW * quickest, _NEVER_SLOW) < replica.per_token < math.inf
        return replica.per_token / quickest if is_slow else 1

    def _wait_left(self) -> float:
        return 0.0 if self._all_down_since is None else self._all_down_since + self._outage_wait - time.monotonic()

    async def _watch(self, replica: Replica) -> None:
        try:
            while not await self._is_up(replica):
                self._mark(replica, down=True)
                await asyncio.sleep(_PROBE_INTERVAL)
            self._mark(replica, down=False)
        finally:
            replica.watch = None

    def _mark(self, replica: Replica, *, down: bool) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
        if down == replica.down:
            return
        if down:
            log.warning("an inference server is down", url=replica.name, rollouts_wait_up_to=self._outage_wait)
        else:
            log.info("an inference server is back", url=replica.name)
        replica.down, replica.trouble, replica.failures = down, "", 0
        self._all_down_since = time.monotonic() if all(each.down for each in self.all) else None
        self.on_change()
