"""The workers of `envserver serve`: a pool for each Python, and new pools at each reload."""

import asyncio
import socket
from collections import defaultdict
from collections.abc import Callable

import structlog

from envserver._broker.config import ServeConfig
from envserver._broker.shell import Shell
from envserver._server.autoscale import Autoscaler
from envserver._server.pool import Pool
from envserver.protocol.messages import HEARTBEAT
from envserver.protocol.status import Problem
from envserver.workers.errors import ConfigError
from envserver.workers.running.own_settings import named_python

log = structlog.get_logger()

_FIXED = (
    "bind",
    "worker_bind",
    "metrics_bind",
    "keys",
    "insecure",
    "record",
    "record_share",
    "record_max_mb",
    "broker",
)
"""The settings that the broker has acted on for good."""


class LocalWorkers:
    """Owns the broker's shell too, since each reports to the other."""

    def __init__(self, config: ServeConfig, address: str) -> None:
        self.shell = Shell(config, address, self._kill)
        self.shell.scheduler.pool_problems = self._problems
        self._config = config
        self._address = address
        self._pools: list[Pool] = []
        self._serving: dict[Pool, Autoscaler | None] = {}
        self._reload_failure: str | None = None

    async def start(self) -> None:
        config = self._config
        self._serve_from(await self._load(config, self.shell.scheduler.state.generation), config)

    async def reload(self, read_config: Callable[[], ServeConfig]) -> bool:
        """Puts new workers in the old ones' place, once all have loaded. Returns whether it could."""
        generations = self.shell.scheduler.generations
        log.info("reloading")
        try:
            _check_reloadable(self._config, config := read_config())
            number = generations.begin(config)
            try:
                pools = await self._load(config, number)
            except BaseException:
                generations.abandon(number)
                raise
        except (ConfigError, OSError) as error:
            self._reload_failure = str(error)
            log.error("the reload failed, and changed nothing", reason=str(error))
            return False
        generations.commit(number)
        self._serve_from(pools, config)
        self._reload_failure = None
        log.info("reloaded")
        return True

    async def autoscale(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT)
            for pool, scaler in self._serving.items():
                if (
                    scaler
                    and pool.all_ready
                    and (change := scaler.change(self.shell.scheduler.state, pool.size, HEARTBEAT))
                ):
                    log.info("resizing the pool", workers=pool.size + change)
                    pool.grow() if change > 0 else pool.shrink()

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for pool in self._pools))

    async def _load(self, config: ServeConfig, generation: int) -> list[Pool]:
        by_python = defaultdict(list)
        for name, choice in config.for_workers().tasksets.items():
            by_python[named_python(choice)].append(name)
        pools = [Pool(self._address, None, names, generation, self.shell.worker_exited) for names in by_python.values()]
        self._pools = [pool for pool in self._pools if pool in self._serving or not pool.empty] + pools
        try:
            await asyncio.gather(*(pool.start(config.workers) for pool in pools))
        except BaseException:
            for pool in pools if self._serving else ():  # at start-up, `close` follows
                pool.dismiss()
            raise
        return pools

    def _serve_from(self, pools: list[Pool], config: ServeConfig) -> None:
        for pool in self._serving:
            pool.stop_replacing()
        most, wait = config.max_workers, config.broker.idle_worker_wait
        self._serving = {
            pool: Autoscaler(config.workers, most, wait, pool.tasksets) if most else None for pool in pools
        }

    def _kill(self, name: bytes) -> None:
        for pool in self._pools:
            pool.kill(name)

    def _problems(self) -> list[Problem]:
        failures = "; ".join(pool.failure for pool in self._serving if pool.failure)
        found = [Problem("pool", socket.gethostname(), f"a worker cannot start: {failures}")] if failures else []
        if self._reload_failure:
            found.append(Problem("reload", "failed", f"the server goes on as it was: {self._reload_failure}"))
        return found


def _check_reloadable(old: ServeConfig, new: ServeConfig) -> None:
    changed = [name for name in _FIXED if getattr(old, name) != getattr(new, name)]
    changed += [
        f"worker.{n}" for n in ("dead_after", "wedged_after") if getattr(old.worker, n) != getattr(new.worker, n)
    ]
    if changed:
        raise ConfigError(f"a change to {', '.join(changed).replace('_', '-')} needs a restart")
    if not (old.workers and new.workers):
        raise ConfigError("a reload needs workers on this host, to try the new code; with --workers 0, restart")
