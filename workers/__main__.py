"""A worker process, as a pool starts it: `PARENT_FD NAME BROKER_ADDRESS [KEY_FILE] [OPTIONS]`."""

import argparse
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
from envserver.workers.process import interpreter, open_files
from envserver.workers.process.broker_link import BrokerLink
from envserver.workers.process.parent_link import ParentLink
from envserver.workers.running.environment import Environment
from envserver.workers.running.services import Services
from envserver.workers.scoring.grader_pool import Graders
from envserver.workers.user_code import explain

log = structlog.get_logger()

_COMPLAIN_EVERY = 5


async def _fetch_welcome(address: str, key: KeyFile | None, hello: wire.Hello) -> wire.Welcome:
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

    dialer: Dialer[wire.ToWorker] = Dialer(address, key, wire.ToWorker, receive, lambda: dialer.send(hello), fail)
    with contextlib.closing(dialer):
        while not (await asyncio.wait([welcome], timeout=_COMPLAIN_EVERY))[0]:
            if isinstance(error := dialer.explain_silence(_COMPLAIN_EVERY), AuthenticationError):
                raise error
            log.warning("waiting for the broker", address=address)
            dialer.send(hello)
        return welcome.result()


def _run(parent: ParentLink, given: argparse.Namespace) -> None:
    key = KeyFile.read(given.key_file) if given.key_file else None
    welcome = uvloop.run(_fetch_welcome(given.address, key, wire.Hello(given.generation)))
    config = RolloutConfig.model_validate_json(welcome.config)
    labels = given.taskset or list(config.tasksets)
    if not given.in_own_python:
        labels, python = interpreter.choose(config, given.taskset)
        if python:
            parent.pass_on()
            os.execv(python, [python, "-P", "-m", "envserver.workers", *sys.argv[1:], "--in-own-python"])
    environments = {label: Environment(label, config.tasksets[label], config) for label in labels}
    # A model call's default time-out has to suit the taskset with the most time.
    longest = max((environment.timeout for environment in environments.values()), key=lambda each: each.rollout)
    config = config.model_copy(update={"timeout": config.timeout.model_copy(update={"model": longest.model_call})})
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
            link = BrokerLink(environments, services, wire.digest(welcome.config), given.generation, parent)
            await link.serve(given.name, given.address, key)

    uvloop.run(serve())


def _read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("descriptor", type=int)
    parser.add_argument("name")
    parser.add_argument("address")
    parser.add_argument("key_file", nargs="?")
    parser.add_argument("--taskset", action="append", default=[])
    parser.add_argument("--generation", type=int)
    parser.add_argument("--in-own-python", action="store_true")
    return parser.parse_args()


def main() -> int:
    given = _read_arguments()
    logs.configure()
    structlog.contextvars.bind_contextvars(worker=given.name)
    parent = ParentLink(given.descriptor, given.address)
    parent.watch()
    sys.path.append(str(Path.cwd()))  # a taskset may be a module there
    open_files.raise_limit()
    try:
        _run(parent, given)
    except Exception as error:
        parent.report_failure(str(error) if isinstance(error, ConfigError | EnvServerError) else explain(error))
        return 1
    return 0


if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    os._exit(code)  # without waiting for threads that a taskset left running
