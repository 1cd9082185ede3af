"""Runs one environment in this process, with no broker and no policy, as `validate` and `rescore` do."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable
from typing import TypeVar

import uvloop

from envserver.workers.config import RolloutConfig
from envserver.workers.running.environment import Environment
from envserver.workers.running.services import Services
from envserver.workers.running.validation import connect_for_validation
from envserver.workers.scoring.grader_pool import Graders

T = TypeVar("T")


def run_in_process(environment: Environment, config: RolloutConfig, work: Callable[[Services], Awaitable[T]]) -> T:
    """Start the environment, and return what `work` gives. SIGTERM removes the sandboxes, and then exits."""
    graders = Graders(environment.rubric.plain_methods, config.worker.graders)  # forks, so it precedes the loop

    async def main() -> T:
        this_task = asyncio.current_task()
        assert this_task
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, this_task.cancel)
        services = Services(config, graders)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(services.close)
            stack.push_async_callback(environment.close)
            await connect_for_validation(services)
            await environment.start()
            return await work(services)

    try:
        return uvloop.run(main())
    except asyncio.CancelledError:
        raise SystemExit(128 + signal.SIGTERM) from None
