"""`envserver serve`: the broker, its pool of workers and, if need be, the embedded model."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Self

import structlog

from envserver._broker.config import ServeConfig
from envserver._broker.shell import Shell
from envserver._embedded import DEFAULT_MODEL, embedded_model
from envserver._evaluation.redaction import redact
from envserver._recording.feed import RecorderFeed
from envserver._recording.parcels import Order
from envserver._server.autoscale import Autoscaler
from envserver._server.pool import Pool
from envserver._server.pool_folder import pool_address
from envserver._server.signals import Signals
from envserver.protocol.messages import HEARTBEAT
from envserver.workers.inference.cautions import path_taken, training_cautions
from envserver.workers.process import open_files
from envserver.workers.serializable import to_serializable

log = structlog.get_logger()


class Server:
    """Runs a broker and its local workers. Entering waits until they are ready, and leaving stops them at once."""

    def __init__(self, config: ServeConfig, *, is_for_training: bool = True) -> None:
        self._is_for_training = is_for_training
        self._config = config

    @property
    def address(self) -> str:
        return self._shell.address

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await self._start(stack)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def run_until_signalled(self) -> None:
        scheduler = self._shell.scheduler
        with Signals() as signals:
            await signals.first()
            scheduler.drain()
            await signals.drain(lambda: scheduler.drained, self._config.broker.drain_wait)

    async def _start(self, stack: AsyncExitStack) -> None:
        config = self._config
        recorder = (
            await stack.enter_async_context(RecorderFeed(_order(config, config.record))) if config.record else None
        )
        if config.inference_url is None:
            model = config.model or DEFAULT_MODEL
            log.warning("no --inference-url, so a small, slow embedded model runs on the CPU", model=model)
            config = config.model_copy(update={"inference_url": await stack.enter_async_context(embedded_model(model))})
        open_files.raise_limit()  # each client and each worker takes some
        address = stack.enter_context(pool_address())
        self._pool = Pool(address, None, lambda name, reason: self._shell.worker_exited(name, reason))
        self._shell = Shell(config, address, self._pool.kill)
        stack.callback(self._shell.close)
        if recorder:
            self._shell.on_ended, self._shell.scheduler.recording = recorder.add, recorder.status
            recorder.server_info = lambda: self._shell.scheduler.state.info
        stack.push_async_callback(self._pool.close)
        metrics_address = None
        if config.metrics_bind:
            from envserver._broker.metrics import serve_metrics  # aiohttp, which the broker otherwise does without

            metrics = serve_metrics(config.metrics_bind, self._shell.scheduler.status)
            metrics_address = await stack.enter_async_context(metrics)
        await self._pool.start(config.workers)
        if config.max_workers:
            stack.callback(asyncio.create_task(self._autoscale(config.max_workers)).cancel)
        stack.callback(asyncio.create_task(self._announce_endpoint()).cancel)
        await asyncio.sleep(0)  # a warning about the endpoint comes before "ready"
        log.info("ready", address=self.address, worker_address=self._shell.worker_address, metrics=metrics_address)

    async def _announce_endpoint(self) -> None:
        while (info := self._shell.scheduler.state.info) is None:  # with --workers 0, until one connects
            await asyncio.sleep(HEARTBEAT)
        sizes = {name: taskset.size for name, taskset in info.tasksets.items()}
        log.info("serving", tasksets=sizes, model=info.endpoint.model, logprobs=info.endpoint.logprobs_mode or None)
        if path := path_taken(info.endpoint):
            log.info(path)
        for warning in [*info.endpoint.warnings, *(training_cautions(info.endpoint) if self._is_for_training else ())]:
            log.warning(warning)
        if not info.endpoint.token_ids:
            log.warning("THE INFERENCE SERVER GIVES NO TOKEN IDS: rollouts have no branches and cannot be trained on")

    async def _autoscale(self, most: int) -> None:
        pool, autoscaler = self._pool, Autoscaler(self._config.workers, most, self._config.broker.idle_worker_wait)
        while True:
            await asyncio.sleep(HEARTBEAT)
            if pool.all_ready and (change := autoscaler.change(self._shell.scheduler.state, pool.size, HEARTBEAT)):
                log.info("resizing the pool", workers=pool.size + change)
                pool.grow() if change > 0 else pool.shrink()


def _order(config: ServeConfig, folder: Path) -> Order:
    settings = redact(to_serializable(config.model_dump(mode="json")))
    return Order(str(folder.absolute()), config.record_share, int(config.record_max_mb * 2**20), settings)
