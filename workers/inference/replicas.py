"""The inference servers: which one takes a call, which are down, and holding calls while all of them are."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import structlog
from yarl import URL

from envserver.workers.inference.http import HttpFailure
from envserver.workers.inference.versions import Labels

log = structlog.get_logger()

_PROBE_INTERVAL = 0.5
_HEALTH_INTERVAL = 2.0


@dataclass(eq=False)
class Replica:
    url: str
    down: bool = False
    watch: asyncio.Task[None] | None = None
    """Probes it from a failed call until it answers again."""
    labels: Labels = field(default_factory=Labels)
    calls: set[asyncio.Timeout] = field(default_factory=set)

    @property
    def root(self) -> str:
        return self.url.removesuffix("/v1")

    async def unless_frozen(self, sending: Awaitable[bytes]) -> bytes:
        call = asyncio.timeout(None)
        try:
            async with call:
                self.calls.add(call)
                return await sending
        except TimeoutError:
            raise HttpFailure("the inference server stopped answering its health checks") from None
        finally:
            self.calls.discard(call)


class Replicas:
    def __init__(self, urls: list[str], is_up: Callable[[Replica], Awaitable[bool]], outage_wait: float) -> None:
        self.all = [Replica(url) for url in urls]
        self.on_change: Callable[[], None] = lambda: None
        self._is_up = is_up
        self._outage_wait = outage_wait
        self._all_down_since: float | None = None
        self._changed = asyncio.Event()
        self._health_checks: list[asyncio.Task[None]] = []

    @property
    def holding(self) -> bool:
        """True while all replicas are down and `outage_wait` has not passed."""
        return self._wait_left() > 0

    def choose(self, session_id: str) -> Replica:
        """Pick a session's replica by rendezvous hashing, so all workers agree, and it moves only if that goes down."""
        if len(self.all) == 1:
            return self.all[0]
        return max(
            self.all,
            key=lambda replica: (not replica.down, hashlib.blake2b(f"{session_id} {replica.url}".encode()).digest()),
        )

    async def settled(self, session_id: str) -> Replica:
        """Return the session's replica once it is known to be up, or once `outage_wait` has passed."""
        while (replica := self.choose(session_id)).watch and (self.holding or not replica.down):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._wait_left() if replica.down else None):
                    await self._changed.wait()
        return replica

    def suspect(self, replica: Replica) -> None:
        """Start probing a replica, since one failed call may be chance."""
        replica.watch = replica.watch or asyncio.create_task(self._watch(replica))

    async def turns_out_down(self, replica: Replica) -> bool:
        while replica.watch and not replica.down:
            await self._changed.wait()
        return replica.down

    def check_health(self, is_alive: Callable[[str], Awaitable[bool]]) -> None:
        """Start polling each replica. A frozen one fails no call until its time-out, and would take every slot."""
        self._health_checks = [asyncio.create_task(self._check(replica, is_alive)) for replica in self.all]

    def close(self) -> None:
        for task in filter(None, [*self._health_checks, *(replica.watch for replica in self.all)]):
            task.cancel()

    def _wait_left(self) -> float:
        return 0.0 if self._all_down_since is None else self._all_down_since + self._outage_wait - time.monotonic()

    async def _check(self, replica: Replica, is_alive: Callable[[str], Awaitable[bool]]) -> None:
        while True:
            await asyncio.sleep(_HEALTH_INTERVAL)
            if replica.calls and not await is_alive(replica.url):
                self.suspect(replica)
                self._mark(replica, down=True)
                while replica.calls and not self.holding:  # with nowhere else to go, they may as well wait
                    replica.calls.pop().reschedule(0)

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
        url = str(URL(replica.url).with_user(None))
        if down:
            log.warning("an inference server is down", url=url, rollouts_wait_up_to=self._outage_wait)
        else:
            log.info("an inference server is back", url=url)
        replica.down = down
        self._all_down_since = time.monotonic() if all(each.down for each in self.all) else None
        self.on_change()
