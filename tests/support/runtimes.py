"""The runtimes that the conformance suite runs on. A new runtime is one more entry in CASES."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import pytest

from envserver.workers.errors import ConfigError
from envserver.workers.retries import RetryPolicy
from envserver.workers.runtimes.base import Sandbox
from envserver.workers.runtimes.pool import RuntimePool
from tests.support.docker_image import docker_options
from tests.support.modal_fake import modal_options
from tests.support.prime_service import prime_options


@dataclass(frozen=True)
class RuntimeCase:
    name: str
    options: Callable[[], contextlib.AbstractContextManager[dict]] = lambda: contextlib.nullcontext({})
    """Sets up what the runtime needs (an image with bash and python3, a stand-in), or skips; yields its options."""
    confines: bool = False
    """Whether limits and isolation are real here, so that hostile programs may be run in it."""


CASES = [
    RuntimeCase("subprocess"),
    RuntimeCase("sandbox", confines=True),
    RuntimeCase("docker", docker_options, confines=True),
    RuntimeCase("modal", modal_options),
    RuntimeCase("prime", prime_options),
]

every_runtime = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
# It needs an ordinary user, so deploy/checks/apptainer.py runs its tests.
APPTAINER = RuntimeCase("apptainer", lambda: contextlib.nullcontext({"image": os.environ["TEST_APPTAINER_IMAGE"]}))
apptainer_case = pytest.param(APPTAINER, marks=pytest.mark.apptainer)
confining_runtimes = pytest.mark.parametrize(
    "case", [*(case for case in CASES if case.confines), apptainer_case], ids=lambda case: case.name
)


@contextlib.asynccontextmanager
async def open_pool(case, **options):
    with case.options() as needed:
        pool = RuntimePool(case.name, needed | options, RetryPolicy(max_retries=0))
        try:
            await asyncio.to_thread(pool.check, Sandbox())
        except ConfigError as error:
            pytest.skip(str(error))
        try:
            yield pool
        finally:
            await pool.close()


async def eventually(condition, seconds=60):
    """Waits until the async function `condition` gives something true."""
    async with asyncio.timeout(seconds):
        while not (value := await condition()):
            await asyncio.sleep(0.05)
    return value


async def sleeper_and_supervisor(runtime):
    """Starts a long command in a `sandbox`, and finds the sandbox's first process by it."""
    argv = ["sleep", f"300.{int(runtime.label.serial, 16)}"]
    process = await runtime.background(argv)

    async def parent():
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.cmdline() == argv:
                    return child.parent()
        return None

    return process, await eventually(parent)
