"""`envserver worker`: a pool on another host, which takes everything else from the broker."""

import asyncio
import math
from pathlib import Path

import structlog
from pydantic import PositiveInt

from envserver._broker.config import Address
from envserver._server.pool import Pool
from envserver._server.signals import Signals
from envserver.workers.options import Options

log = structlog.get_logger()


class WorkerHostConfig(Options):
    connect: Address
    """The broker's --worker-bind address."""
    key: Path | None = None
    """A worker's key file, from `envserver keys`."""
    workers: PositiveInt = 1
    """Worker processes on this host."""
    tasksets: tuple[str, ...] = ()
    """The server's tasksets that these workers serve, as a,b. By default, all that have no Python of their own."""


async def run_workers(config: WorkerHostConfig) -> None:
    pool = Pool(config.connect, config.key, config.tasksets)
    with Signals() as signals:
        starting = asyncio.create_task(pool.start(config.workers))
        signalled = asyncio.create_task(signals.first())
        try:
            await asyncio.wait([starting, signalled], return_when=asyncio.FIRST_COMPLETED)
            if starting.done():
                starting.result()
                log.info("ready", broker=config.connect, workers=config.workers)
                await signalled
                pool.dismiss()
                await signals.drain(lambda: pool.empty, math.inf)  # every rollout has its own time-outs
        finally:
            starting.cancel()
            signalled.cancel()
            await pool.close()
