"""`envserver serve`: the broker, its pool of workers and, if need be, the embedded model."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Self

import structlog

from envserver._broker.config import ServeConfig
from envserver._embedded import DEFAULT_MODEL, embedded_model
from envserver._evaluation.redaction import redact
from envserver._recording.feed import RecorderFeed
from envserver._recording.parcels import Order
from envserver._server.local_workers import LocalWorkers
from envserver._server.pool_folder import pool_address
from envserver._server.signals import Signals
from envserver.protocol.messages import HEARTBEAT
from envserver.workers.errors import ConfigError
from envserver.workers.inference.cautions import path_taken, training_cautions
from envserver.workers.process import open_files
from envserver.workers.serializable import to_serializable

log = structlog.get_logger()


class Server:
    """Runs a broker and its local workers. Entering waits until they are ready, and leaving stops them at once."""

    def __init__(self, config: ServeConfig, *, is_for_training: bool = True) -> None:
        self._is_for_training = is_for_training
        self._config = config
        self._embedded_url: str | None = None
        self._reloading: asyncio.Task[None] | None = None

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

    async def run_until_signalled(self, read_config: Callable[[], ServeConfig]) -> None:
        """Serves until SIGTERM or SIGINT, and then drains. At each SIGHUP, it reloads what `read_config` gives."""
        scheduler = self._shell.scheduler

        def reload() -> None:
            self._cancel_reload()  # which may be stuck on the edit that this one mends
            if not scheduler.state.draining:
                self._reloading = asyncio.create_task(self._reload(read_config))

        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload)
        with Signals() as signals:
            await signals.first()
            self._cancel_reload()
            scheduler.drain()
            await signals.drain(lambda: scheduler.drained, self._config.broker.drain_wait)

    def _cancel_reload(self) -> None:
        if self._reloading:
            self._reloading.cancel()

    async def _reload(self, read_config: Callable[[], ServeConfig]) -> None:
        if await self._workers.reload(lambda: self._with_engine(read_config())):
            await self._announce_endpoint()

    def _with_engine(self, config: ServeConfig) -> ServeConfig:
        if config.inference_url:
            return config
        if not self._embedded_url or config.model != self._config.model:
            raise ConfigError("starting another embedded model needs a restart")
        return config.model_copy(update={"inference_url": self._embedded_url})

    async def _start(self, stack: AsyncExitStack) -> None:
        config = self._config
        recorder = (
            await stack.enter_async_context(RecorderFeed(_order(config, config.record))) if config.record else None
        )
        if config.inference_url is None:
            model = config.model or DEFAULT_MODEL
            log.warning("no --inference-url, so a small, slow embedded model runs on the CPU", model=model)
            self._embedded_url = await stack.enter_async_context(embedded_model(model))
            config = self._with_engine(config)
        open_files.raise_limit()  # each client and each worker takes some
        address = stack.enter_context(pool_address())
        self._workers = LocalWorkers(config, address)
        self._shell = self._workers.shell
        stack.callback(self._shell.close)
        if recorder:
            self._shell.on_ended, self._shell.scheduler.recording = recorder.add, recorder.status
            recorder.server_info = lambda: self._shell.scheduler.state.info
        stack.push_async_callback(self._workers.close)
        metrics_address = None
        if config.metrics_bind:
            from envserver._broker.metrics import serve_metrics  # aiohttp, which the broker otherwise does without

            metrics = serve_metrics(config.metrics_bind, self._shell.scheduler.status)
            metrics_address = await stack.enter_async_context(metrics)
        await self._workers.start()
        stack.callback(asyncio.create_task(self._workers.autoscale()).cancel)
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


def _order(config: ServeConfig, folder: Path) -> Order:
    settings = redact(to_serializable(config.model_dump(mode="json")))
    return Order(str(folder.absolute()), config.record_share, int(config.record_max_mb * 2**20), settings)
