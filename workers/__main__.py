"""A worker process, as a pool starts it: `PARENT_FD NAME BROKER_ADDRESS [KEY_FILE]`."""

import asyncio
import contextlib
import gc
import os
import sys
from pathlib import Path

import structlog
import uvloop

from envserver.protocol import messages as wire
from envserver.protocol.dialer import Dialer
from envserver.protocol.errors import AuthenticationError, EnvServerError, RequestError
from envserver.protocol.keys import KeyFile
from envserver.workers import logs
from envserver.workers.config import RolloutConfig
from envserver.workers.errors import ConfigError
from envserver.workers.process import open_files
from envserver.workers.process.broker_link import BrokerLink
from envserver.workers.process.parent_link import ParentLink
from envserver.workers.running.environment import Environment
from envserver.workers.running.services import Services
from envserver.workers.scoring.grader_pool import Graders
from envserver.workers.user_code import explain

log = structlog.get_logger()

_COMPLAIN_EVERY = 5


async def _fetch_welcome(address: str, key: KeyFile | None) -> wire.Welcome:
    """Waits for as long as the broker takes to come up, unless it is there and refuses us."""
    welcome: asyncio.Future[wire.Welcome] = asyncio.get_running_loop().create_future()

    def fail(error: EnvServerError) -> None:
        if not welcome.done():
            welcome.set_exception(error)

    def receive(message: wire.ToWorker, _: bytes) -> None:
        if isinstance(message, wire.Refused):
            fail(RequestError(message.code, f"{address} refused this worker; is it --worker-bind? {message.message}"))
        elif isinstance(message, wire.Welcome) and not welcome.done():
            welcome.set_result(message)

    dialer: Dialer[wire.ToWorker] = Dialer(
        address, key, wire.ToWorker, receive, lambda: dialer.send(wire.Hello()), fail
    )
    with contextlib.closing(dialer):
        while not (await asyncio.wait([welcome], timeout=_COMPLAIN_EVERY))[0]:
            if isinstance(error := dialer.explain_silence(_COMPLAIN_EVERY), AuthenticationError):
                raise error
            log.warning("waiting for the broker", address=address)
            dialer.send(wire.Hello())
        return welcome.result()


def _run(parent: ParentLink, name: str, address: str, key_file: str | None = None) -> None:
    key = KeyFile.read(key_file) if key_file else None
    welcome = uvloop.run(_fetch_welcome(address, key))
    config = RolloutConfig.model_validate_json(welcome.config)
    environments = {label: Environment(label, choice, config) for label, choice in config.tasksets.items()}
    has_sandboxes = any(environment.needs_setup for environment in environments.values())
    open_files.warn_if_too_low(config.worker.concurrency, has_sandboxes)
    plain_methods = [method for environment in environments.values() for method in environment.rubric.plain_methods]
    graders = Graders(plain_methods, config.worker.graders)  # forks, so it comes before the loop and its sockets

    async def serve() -> None:
        async with contextlib.AsyncExitStack() as stack:
            services = Services(config, graders)
            stack.push_async_callback(services.close)
            await services.connect([environment.needs for environment in environments.values()], welcome.endpoint)
            for environment in environments.values():
                stack.push_async_callback(environment.close)
                await environment.start()
            gc.freeze()  # tasks and modules live for ever, so collections need not walk them
            gc.set_threshold(20_000)
            await BrokerLink(environments, services, wire.digest(welcome.config), parent).serve(name, address, key)

    uvloop.run(serve())


def main(descriptor: str, name: str, address: str, key_file: str | None = None) -> int:
    logs.configure()
    structlog.contextvars.bind_contextvars(worker=name)
    parent = ParentLink(int(descriptor), address)
    parent.watch()
    sys.path.append(str(Path.cwd()))  # a taskset may be a module there
    open_files.raise_limit()
    try:
        _run(parent, name, address, key_file)
    except Exception as error:
        parent.report_failure(str(error) if isinstance(error, ConfigError | EnvServerError) else explain(error))
        return 1
    return 0


if __name__ == "__main__":
    code = main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(code)  # without waiting for threads that a taskset left running
